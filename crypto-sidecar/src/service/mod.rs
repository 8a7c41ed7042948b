//! The gRPC service: checks a request, hands it to its ghost's owner, and maps the result.

pub mod admin;
mod attachments;
mod metrics;
mod registry;
mod triggers;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{HeaderMap, header::CONTENT_TYPE},
    routing::get,
};
use futures_util::{StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use metrics::Metrics;
use registry::Registry;
use ruma::{OwnedRoomId, RoomId, serde::Raw};
use sotto_common::{
    link, process,
    trace::{self, Parent},
};
use sotto_proto::{
    self as proto, MAX_EVENTS_PER_OPEN, MAX_MESSAGE_BYTES, RETRY_AFTER_MS,
    crypto_server::{Crypto, CryptoServer},
    opening,
};
use tokio::{
    net::{TcpListener, UnixListener},
    time::Instant,
};
use tokio_stream::wrappers::{BroadcastStream, UnixListenerStream};
use tonic::{
    Code, Request, Response, Status, Streaming,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};
use triggers::Triggers;

use crate::{
    fault::Fault,
    ghost::{Audience, Handle, OpenEvents, SealEvent, Surroundings},
};

const LONGEST_WATCH: Duration = Duration::from_secs(600);

pub enum Listener {
    Socket(UnixListener),
    Tls(TcpListener, Box<ServerTlsConfig>),
}

/// Serves until `stop`, then lets each ghost finish what it is doing.
pub async fn serve(
    listener: Listener,
    admin: admin::Door,
    metrics_listener: Option<TcpListener>,
    surroundings: Arc<Surroundings>,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let registry = Arc::new(Registry::new(surroundings));
    let service =
        Service { registry: registry.clone(), metrics: Metrics::new().into(), triggers: Triggers::new().into() };
    if let Some(listener) = metrics_listener {
        let service = service.clone();
        let metrics =
            async move || ([(CONTENT_TYPE, process::OPENMETRICS)], service.metrics.render(service.registry.status()));
        tokio::spawn(axum::serve(listener, Router::new().route("/metrics", get(metrics))).into_future());
    }
    let service = CryptoServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let serve = async {
        match listener {
            Listener::Socket(listener) => {
                Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)).await
            }
            Listener::Tls(listener, tls) => {
                let server = Server::builder().tls_config(*tls)?.http2_keepalive_interval(Some(link::PING_INTERVAL));
                server.serve_with_incoming(service, TcpIncoming::from(listener).with_nodelay(Some(true))).await
            }
        }
    };
    tokio::select! {
        ended = serve => ended?,
        ended = admin.serve(registry.clone()) => ended?,
        () = stop => {}
    }
    registry.close().await;
    Ok(())
}

#[derive(Clone)]
struct Service {
    registry: Arc<Registry>,
    metrics: Arc<Metrics>,
    triggers: Arc<Triggers>,
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl Crypto for Service {
    type OpenStream = Replies<proto::OpenResponse>;
    type SealStream = Replies<proto::SealResponse>;
    type WatchKeysStream = Replies<proto::KeyLanded>;

    async fn provision(&self, request: Request<proto::ProvisionRequest>) -> Reply<proto::ProvisionResponse> {
        let device = self
            .on("provision", request.metadata().as_ref(), self.registry.ghost(&request.get_ref().ghost)?.device())
            .await?;
        Ok(Response::new(proto::ProvisionResponse { device_id: device.into() }))
    }

    async fn open(&self, requests: Request<Streaming<proto::OpenRequest>>) -> Reply<Self::OpenStream> {
        Ok(self.answer_each(requests, Self::open_events))
    }

    async fn watch_keys(&self, _: Request<proto::WatchKeysRequest>) -> Reply<Self::WatchKeysStream> {
        let landed = BroadcastStream::new(self.registry.surroundings.landed.subscribe());
        let landed = landed.scan((), |(), key| ready(key.ok().flatten().map(Ok))).take_until(self.registry.absence());
        self.registry.while_present(async { Ok(Response::new(landed.boxed())) }).await
    }

    async fn prepare_room(&self, request: Request<proto::Audience>) -> Reply<proto::PrepareRoomResponse> {
        let (metadata, _, audience) = request.into_parts();
        let (ghost, audience) = self.audience(audience)?;
        self.on("prepare", metadata.as_ref(), ghost.prepare(audience)).await?;
        Ok(Response::new(proto::PrepareRoomResponse {}))
    }

    async fn seal(&self, requests: Request<Streaming<proto::SealRequest>>) -> Reply<Self::SealStream> {
        Ok(self.answer_each(requests, Self::seal_event))
    }

    async fn seal_attachment(&self, request: Request<proto::Attachment>) -> Reply<proto::SealedAttachment> {
        off_thread(|| attachments::seal(request.into_inner())).await
    }

    async fn open_attachment(&self, request: Request<proto::SealedAttachment>) -> Reply<proto::Attachment> {
        off_thread(|| attachments::open(request.into_inner())).await
    }

    async fn status(&self, _: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        Ok(Response::new(self.registry.status()))
    }
}

impl Service {
    fn answer_each<Q: 'static, A, F: Future<Output = Result<A, Status>> + Send + 'static>(
        &self,
        requests: Request<Streaming<Q>>,
        answer: fn(Self, Arc<HeaderMap>, Q) -> F,
    ) -> Response<Replies<A>> {
        let (metadata, _, requests) = requests.into_parts();
        let (service, headers) = (self.clone(), Arc::new(metadata.into_headers()));
        Response::new(requests.and_then(move |request| answer(service.clone(), headers.clone(), request)).boxed())
    }

    async fn open_events(
        self,
        headers: Arc<HeaderMap>,
        request: proto::OpenRequest,
    ) -> Result<proto::OpenResponse, Status> {
        if request.events.len() > MAX_EVENTS_PER_OPEN {
            return Err(Status::invalid_argument(format!("open at most {MAX_EVENTS_PER_OPEN} events at once")));
        }
        let purpose = request.purpose.try_into().map_err(|_| Status::invalid_argument("unknown purpose"))?;
        let (room, synced_since) =
            (room_id(&request.room_id)?, self.triggers.date(request.trigger, request.synced_within_ms));
        let watch_for = Duration::from_millis(request.watch_for_ms).min(LONGEST_WATCH);
        let events = OpenEvents { room: room.clone(), events: request.events, synced_since, purpose, watch_for };
        let ghost = self.registry.ghost(&request.ghost)?;
        let openings = self.on("open", &headers, ghost.open(events)).await?;
        if let Some(settings_version) = request.settings_version
            && openings.iter().flatten().any(|plaintext| plaintext.is_authorised)
        {
            let audience = Audience { room, triggered_at: synced_since, settings_version };
            // A failure here is met again by the seal.
            tokio::spawn(async move { self.on("prepare", &headers, ghost.expect_seal(audience)).await });
        }
        let openings = openings.into_iter().map(|opening| {
            let result = opening.map_or_else(|why| opening::Result::Unopened(why.into()), opening::Result::Plaintext);
            proto::Opening { result: Some(result) }
        });
        Ok(proto::OpenResponse { openings: openings.collect() })
    }

    async fn seal_event(
        self,
        headers: Arc<HeaderMap>,
        request: proto::SealRequest,
    ) -> Result<proto::SealResponse, Status> {
        let proto::SealRequest { audience, event_type, content } = request;
        let (ghost, audience) = self.audience(audience.unwrap_or_default())?;
        let content = serde_json::from_str::<serde_json::Map<_, _>>(&content)
            .and_then(|object| Raw::new(&object))
            .map_err(|_| Status::invalid_argument("the content is not a JSON object"))?;
        self.on("seal", &headers, ghost.seal(SealEvent { audience, event_type, content: content.cast_unchecked() }))
            .await
    }

    async fn on<T>(
        &self,
        call: &'static str,
        headers: &HeaderMap,
        ghost: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Status> {
        let (began, work) = (Instant::now(), self.registry.while_present(async { Ok(ghost.await?) }));
        let result = trace::span(call, Parent::Caller(headers), work).await;
        self.metrics.count(call, result.as_ref().err().map_or(Code::Ok, Status::code), began.elapsed());
        result
    }

    fn audience(&self, audience: proto::Audience) -> Result<(Handle, Audience), Status> {
        let proto::Audience { ghost, room_id: room, trigger_age_ms, settings_version, trigger } = audience;
        let triggered_at = self.triggers.date(trigger, trigger_age_ms);
        Ok((self.registry.ghost(&ghost)?, Audience { room: room_id(&room)?, triggered_at, settings_version }))
    }
}

/// Megabytes of cipher work would hold up every ghost.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Option<T> + Send + 'static) -> Reply<T> {
    let done = tokio::task::spawn_blocking(work).await.ok().flatten();
    done.map(Response::new).ok_or_else(|| Status::invalid_argument("the file does not match its key and hash"))
}

fn room_id(text: &str) -> Result<OwnedRoomId, Status> {
    RoomId::parse(text).map_err(|_| Status::invalid_argument("that is not a room ID"))
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let message = fault.to_string();
        match fault {
            Fault::Stopped(_) => Self::failed_precondition(message),
            Fault::NotInRoom => Self::permission_denied(message),
            Fault::Homeserver(error) => {
                let mut status = Self::unavailable(message);
                if let Some(wait) = error.retry_after() {
                    status.metadata_mut().insert(RETRY_AFTER_MS, (wait.as_millis() as u64).into());
                }
                status
            }
            Fault::Interrupted(_) | Fault::Elsewhere => Self::aborted(message),
            Fault::Store(_) => Self::data_loss(message),
            Fault::Refused(_) => Self::invalid_argument(message),
            Fault::Busy => Self::unavailable(message),
        }
    }
}
