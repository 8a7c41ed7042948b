//! The sidecar's own Prometheus metrics. Every label comes from a fixed set.

use std::time::Duration;

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use sotto_proto::StatusResponse;
use tonic::Code;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    calls: Family<Labels, Counter>,
    call_seconds: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let call_seconds =
            Family::new_with_constructor((|| Histogram::new(exponential_buckets(0.001, 4.0, 8))) as fn() -> _);
        Self { calls: Family::default(), call_seconds }
    }

    pub fn count(&self, call: &str, code: Code, took: Duration) {
        self.calls.get_or_create(&vec![("call", call.into()), ("code", format!("{code:?}"))]).inc();
        self.call_seconds.get_or_create(&vec![("call", call.into())]).observe(took.as_secs_f64());
    }

    pub fn render(&self, status: StatusResponse) -> String {
        let (ghosts, findings) = <(Family<Labels, Gauge>, Family<Labels, Counter>)>::default();
        for (condition, count) in [("published", status.published.len()), ("stopped", status.stopped.len())] {
            ghosts.get_or_create(&vec![("condition", condition.into())]).set(count as i64);
        }
        for (finding, count) in status.findings {
            findings.get_or_create(&vec![("finding", finding)]).inc_by(count);
        }
        let (mut registry, mut text) = (Registry::with_prefix("sotto_crypto"), String::new());
        registry.register("calls", "Calls for a ghost, by their gRPC code", self.calls.clone());
        registry.register("call_seconds", "How long they took", self.call_seconds.clone());
        registry.register("ghosts", "The ghosts that this sidecar has checked", ghosts);
        registry.register("findings", "What was found wrong with devices and identities", findings);
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        text
    }
}
