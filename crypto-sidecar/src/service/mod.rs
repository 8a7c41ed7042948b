//! The gRPC service: checks a request, hands it to its ghost's owner, and maps the result.

pub mod admin;
mod attachments;
mod metrics;
mod registry;
mod shared_history;
mod triggers;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{HeaderMap, header::CONTENT_TYPE},
    routing::get,
};
use futures_util::{StreamExt, future::ready, stream::BoxStream};
use metrics::Metrics;
use registry::Registry;
use ruma::{OwnedRoomId, RoomId, serde::Raw};
use sotto_common::{
    link, listen, process,
    trace::{self, Parent},
};
use sotto_proto::{
    self as proto, MAX_EVENTS_PER_PEEK, MAX_MESSAGE_BYTES, RETRY_AFTER_MS,
    crypto_server::{Crypto, CryptoServer},
    opening,
};
use tokio::{
    net::{TcpListener, UnixListener},
    sync::Semaphore,
    time::Instant,
};
use tokio_stream::wrappers::{BroadcastStream, UnixListenerStream};
use tokio_util::sync::CancellationToken;
use tonic::{
    Code, Request, Response, Status,
    transport::{Server, ServerTlsConfig, server::TcpIncoming},
};
use triggers::Triggers;

use crate::{
    fault::Fault,
    ghost::{self, Audience, Handle, Invite, OpenOptions, Opening, SealEvent, Surroundings},
};

const LONGEST_WATCH: Duration = Duration::from_secs(600);
const FILES_AT_ONCE: usize = 2;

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
    let service = Service {
        registry: registry.clone(),
        metrics: Metrics::new().into(),
        triggers: Triggers::new().into(),
        file_slots: Semaphore::new(FILES_AT_ONCE).into(),
        history_slot: Semaphore::new(1).into(),
    };
    if let Some(listener) = metrics_listener {
        let service = service.clone();
        let metrics =
            async move || ([(CONTENT_TYPE, process::OPENMETRICS)], service.metrics.render(service.registry.status()));
        tokio::spawn(listen::serve(listener, Router::new().route("/metrics", get(metrics)), CancellationToken::new()));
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
    file_slots: Arc<Semaphore>,
    /// A bundle of keys is held whole, so one is read at a time.
    history_slot: Arc<Semaphore>,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Crypto for Service {
    type WatchKeysStream = BoxStream<'static, Result<proto::KeyLanded, Status>>;

    async fn provision(&self, request: Request<proto::ProvisionRequest>) -> Reply<proto::ProvisionResponse> {
        let device = self
            .on("provision", request.metadata().as_ref(), self.registry.ghost(&request.get_ref().ghost)?.device())
            .await?;
        Ok(Response::new(proto::ProvisionResponse { device_id: device.into() }))
    }

    async fn retire(&self, request: Request<proto::RetireRequest>) -> Reply<proto::RetireResponse> {
        let user = self.registry.unload(&request.get_ref().ghost).await?;
        self.on("retire", request.metadata().as_ref(), ghost::retire(&self.registry.surroundings, &user)).await?;
        Ok(Response::new(proto::RetireResponse {}))
    }

    async fn peek(&self, request: Request<proto::PeekRequest>) -> Reply<proto::PeekResponse> {
        self.open_each(request, async |ghost, options, events| ghost.peek(options, events).await).await
    }

    async fn authenticate(&self, request: Request<proto::OpenRequest>) -> Reply<proto::Opening> {
        let (metadata, _, proto::OpenRequest { opener, event }) = request.into_parts();
        let (ghost, options) = self.opener(opener.unwrap_or_default())?;
        Ok(Response::new(on_the_wire(self.on("open", metadata.as_ref(), ghost.authenticate(options, event)).await?)))
    }

    async fn open_quotes(&self, request: Request<proto::PeekRequest>) -> Reply<proto::PeekResponse> {
        self.open_each(request, async |ghost, options, events| ghost.open_quotes(options, events).await).await
    }

    async fn take_shared_history(
        &self,
        request: Request<proto::SharedHistoryRequest>,
    ) -> Reply<proto::SharedHistoryResponse> {
        let (metadata, _, request) = request.into_parts();
        let invite = Invite {
            room: room_id(&request.room_id)?,
            inviter: request.inviter.and_then(|inviter| inviter.try_into().ok()),
            synced_since: ghost::ago(Duration::from_millis(request.synced_within_ms)),
        };
        let take = shared_history::take(self.registry.ghost(&request.ghost)?, invite, &self.history_slot);
        self.on("history", metadata.as_ref(), take).await?;
        Ok(Response::new(proto::SharedHistoryResponse {}))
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

    async fn seal(&self, request: Request<proto::SealRequest>) -> Reply<proto::SealResponse> {
        let (metadata, _, proto::SealRequest { audience, event_type, content }) = request.into_parts();
        let (ghost, audience) = self.audience(audience.unwrap_or_default())?;
        let content = serde_json::from_str::<serde_json::Map<_, _>>(&content)
            .and_then(|object| Raw::new(&object))
            .map_err(|_| Status::invalid_argument("the content is not a JSON object"))?;
        let event = SealEvent { audience, event_type, content: content.cast_unchecked() };
        Ok(Response::new(self.on("seal", metadata.as_ref(), ghost.seal(event)).await?))
    }

    async fn seal_attachment(&self, request: Request<proto::Attachment>) -> Reply<proto::SealedAttachment> {
        self.off_thread(|| attachments::seal(request.into_inner())).await
    }

    async fn open_attachment(&self, request: Request<proto::SealedAttachment>) -> Reply<proto::Attachment> {
        self.off_thread(|| attachments::open(request.into_inner())).await
    }

    async fn status(&self, _: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        Ok(Response::new(self.registry.status()))
    }

    async fn changed_settings(
        &self,
        _: Request<proto::ChangedSettingsRequest>,
    ) -> Reply<proto::ChangedSettingsResponse> {
        let keys = self.registry.surroundings.config.changed_keys();
        let keys = keys.map_err(|_| Status::failed_precondition("its settings file is not valid"))?;
        Ok(Response::new(proto::ChangedSettingsResponse { keys }))
    }
}

impl Service {
    async fn open_each(
        &self,
        request: Request<proto::PeekRequest>,
        open: impl AsyncFnOnce(Handle, OpenOptions, Vec<String>) -> Result<Vec<Opening>, Fault>,
    ) -> Reply<proto::PeekResponse> {
        let (metadata, _, proto::PeekRequest { opener, events }) = request.into_parts();
        if events.len() > MAX_EVENTS_PER_PEEK {
            return Err(Status::invalid_argument(format!("open {MAX_EVENTS_PER_PEEK} events at most")));
        }
        let (ghost, options) = self.opener(opener.unwrap_or_default())?;
        let openings = self.on("open", metadata.as_ref(), open(ghost, options, events)).await?;
        Ok(Response::new(proto::PeekResponse { openings: openings.into_iter().map(on_the_wire).collect() }))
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

    /// Megabytes of cipher work would hold up every ghost. The work copies its file, so few run at once.
    async fn off_thread<T: Send + 'static>(&self, work: impl FnOnce() -> Option<T> + Send + 'static) -> Reply<T> {
        let _turn = self.file_slots.acquire().await;
        let done = tokio::task::spawn_blocking(work).await.ok().flatten();
        done.map(Response::new).ok_or_else(|| Status::invalid_argument("the file does not match its key and hash"))
    }

    fn opener(&self, opener: proto::Opener) -> Result<(Handle, OpenOptions), Status> {
        let options = OpenOptions {
            room: room_id(&opener.room_id)?,
            synced_since: self.triggers.date(opener.trigger, opener.synced_within_ms),
            watch_for: Duration::from_millis(opener.watch_for_ms).min(LONGEST_WATCH),
        };
        Ok((self.registry.ghost(&opener.ghost)?, options))
    }

    fn audience(&self, audience: proto::Audience) -> Result<(Handle, Audience), Status> {
        let proto::Audience { ghost, room_id: room, trigger_age_ms, settings_version, trigger } = audience;
        let triggered_at = self.triggers.date(trigger, trigger_age_ms);
        Ok((self.registry.ghost(&ghost)?, Audience { room: room_id(&room)?, triggered_at, settings_version }))
    }
}

fn on_the_wire(opening: Opening) -> proto::Opening {
    let result = opening.map_or_else(|why| opening::Result::Unopened(why.into()), opening::Result::Plaintext);
    proto::Opening { result: Some(result) }
}

fn room_id(text: &str) -> Result<OwnedRoomId, Status> {
    RoomId::parse(text).map_err(|_| Status::invalid_argument("that is not a room ID"))
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let message = fault.to_string();
        match fault {
            Fault::Stopped(_) => Self::failed_precondition(message),
            Fault::NotInRoom | Fault::Retired => Self::permission_denied(message),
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
            Fault::Busy | Fault::Outdated(_) => Self::unavailable(message),
        }
    }
}
