//! One OpenTelemetry trace for each event. Its ID comes from the event's, so that every stage, replica and
//! later process adds to the same trace with nothing stored. Spans carry identifiers only.

use std::{cell::Cell, sync::OnceLock, time::SystemTime};

use anyhow::Result;
use opentelemetry::{
    Context, KeyValue, SpanId, TraceFlags, TraceId,
    propagation::TextMapPropagator,
    trace::{FutureExt, Span, SpanContext, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{IdGenerator, RandomIdGenerator, SdkTracer, SdkTracerProvider},
};
use reqwest::header::HeaderMap;
use sha2::{Digest, Sha256};
use url::Url;

const HEADER: &str = "traceparent";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

thread_local! {
    /// The IDs for the root span that is about to start.
    static ROOT: Cell<Option<(TraceId, SpanId)>> = const { Cell::new(None) };
}

/// Sends the last spans when it is dropped.
pub struct Exporting(SdkTracerProvider);

impl Drop for Exporting {
    fn drop(&mut self) {
        let _ = self.0.shutdown();
    }
}

/// Without an endpoint, nothing in this module does anything.
pub fn start(service: &'static str, endpoint: Option<&Url>) -> Result<Option<Exporting>> {
    let Some(endpoint) = endpoint else { return Ok(None) };
    let endpoint = format!("{}/v1/traces", endpoint.as_str().trim_end_matches('/').trim_end_matches("/v1/traces"));
    let exporter =
        SpanExporter::builder().with_http().with_protocol(Protocol::HttpJson).with_endpoint(endpoint).build()?;
    let provider = SdkTracerProvider::builder()
        .with_resource(Resource::builder().with_service_name(service).build())
        .with_id_generator(Ids::default())
        .with_batch_exporter(exporter)
        .build();
    TRACER.get_or_init(|| provider.tracer(service));
    Ok(Some(Exporting(provider)))
}

/// The ID under which a collector has the event's trace.
pub fn id_of(event: &str) -> String {
    root_of(event).0.to_string()
}

/// Records the root of each event's trace, from `began` until now.
pub fn roots<'a>(name: &'static str, began: SystemTime, events: impl Iterator<Item = &'a str>) {
    let Some(tracer) = TRACER.get() else { return };
    for event in events {
        let span = tracer
            .span_builder(name)
            .with_start_time(began)
            .with_attributes([KeyValue::new("matrix.event_id", event.to_owned())]);
        ROOT.set(Some(root_of(event)));
        span.start_with_context(tracer, &Context::new()).end();
        ROOT.set(None);
    }
}

/// What a span is part of.
pub enum Parent<'a> {
    /// The trace of this event, if there is one.
    Event(Option<&'a str>),
    /// The caller's span, if these headers name one.
    Caller(&'a HeaderMap),
}

/// Runs `work` in a span, which is marked if it fails.
pub fn span<T, E, F: Future<Output = Result<T, E>>>(
    name: &'static str,
    parent: Parent,
    work: F,
) -> impl Future<Output = Result<T, E>> + use<T, E, F> {
    let context = TRACER.get().and_then(|tracer| {
        let parent = match parent {
            Parent::Event(event) => {
                let (trace, root) = root_of(event?);
                Context::new().with_remote_span_context(SpanContext::new(
                    trace,
                    root,
                    TraceFlags::SAMPLED,
                    true,
                    Default::default(),
                ))
            }
            Parent::Caller(headers) => {
                let carrier = [(HEADER.to_owned(), headers.get(HEADER)?.to_str().ok()?.to_owned())];
                TraceContextPropagator::new().extract(&std::collections::HashMap::from(carrier))
            }
        };
        Some(parent.with_span(tracer.start_with_context(name, &parent)))
    });
    // Boxed, because the two ways to await it would each hold a copy.
    let work = Box::pin(work);
    async move {
        let Some(context) = context else { return work.await };
        work.with_context(context.clone()).await.inspect_err(|_| context.span().set_status(Status::error("")))
    }
}

/// Keeps `work` in the current span, though it runs in a task of its own.
pub fn in_current_span<F: Future>(work: F) -> impl Future<Output = F::Output> {
    work.with_current_context()
}

/// The headers that make a request part of the current span.
pub fn headers() -> HeaderMap {
    let mut carrier = std::collections::HashMap::new();
    if TRACER.get().is_some() {
        TraceContextPropagator::new().inject(&mut carrier);
    }
    carrier.get(HEADER).and_then(|parent| Some((HEADER.parse().ok()?, parent.parse().ok()?))).into_iter().collect()
}

fn root_of(event: &str) -> (TraceId, SpanId) {
    let hash = Sha256::digest(event);
    (
        TraceId::from_bytes(std::array::from_fn(|byte| hash[byte])),
        SpanId::from_bytes(std::array::from_fn(|byte| hash[16 + byte])),
    )
}

#[derive(Debug, Default)]
struct Ids(RandomIdGenerator);

impl IdGenerator for Ids {
    fn new_trace_id(&self) -> TraceId {
        ROOT.get().map_or_else(|| self.0.new_trace_id(), |(trace, _)| trace)
    }

    fn new_span_id(&self) -> SpanId {
        ROOT.get().map_or_else(|| self.0.new_span_id(), |(_, span)| span)
    }
}
