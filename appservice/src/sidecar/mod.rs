//! The gRPC link to the crypto sidecar.

mod links;

use std::{error::Error as _, fmt, path::Path, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::join_all};
use links::Links;
pub use links::{Address, Link};
use serde_json::Value;
use sotto_common::trace;
use sotto_proto::{self as proto, RETRY_AFTER_MS, opening};
pub use sotto_proto::{MAX_EVENTS_PER_PEEK, StatusResponse as Status, Unopened};
use tonic::Code;

use crate::clock;
use crate::model::{
    EventId, Private, RoomId, Timestamp, UserId, event::session_hash, history::HistoryMode, outgoing::EventType,
    room::RoomGhost,
};

#[derive(Debug, thiserror::Error)]
pub struct Error(Box<tonic::Status>);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match std::iter::successors(self.0.source(), |cause| (*cause).source()).last() {
            Some(cause) => write!(f, "cannot reach the sidecar: {cause}"),
            None => write!(f, "the sidecar: {}", self.0.message()),
        }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self(Box::new(status))
    }
}

impl Error {
    /// This one ghost cannot work, though the others may.
    pub fn ghost_is_stopped(&self) -> bool {
        matches!(self.0.code(), Code::FailedPrecondition | Code::DataLoss)
    }

    pub fn is_final(&self) -> bool {
        matches!(self.0.code(), Code::PermissionDenied | Code::InvalidArgument)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.0.metadata().get(RETRY_AFTER_MS)?.to_str().ok()?.parse().ok().map(Duration::from_millis)
    }

    fn malformed() -> Self {
        tonic::Status::internal("its response is malformed; run the same version of both programs").into()
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// How a call looks for keys and judges senders.
#[derive(Clone, Copy)]
pub struct OpenOptions<'a> {
    /// With `synced_since`, it names that moment in every call that means it.
    pub trigger: &'a EventId,
    pub synced_since: Timestamp,
    /// Zero for a last look.
    pub watch_for: Duration,
}

impl OpenOptions<'_> {
    fn for_events(self, ghost: &UserId, room: &RoomId, events: &[&Private<String>]) -> proto::PeekRequest {
        proto::PeekRequest {
            opener: self.of(ghost, room),
            events: events.iter().map(|event| event.0.clone()).collect(),
        }
    }

    fn of(self, ghost: &UserId, room: &RoomId) -> Option<proto::Opener> {
        Some(proto::Opener {
            ghost: ghost.to_string(),
            room_id: room.to_string(),
            synced_within_ms: age_ms(self.synced_since),
            trigger: name_of(Some(self.trigger), self.synced_since),
            watch_for_ms: self.watch_for.as_millis() as u64,
        })
    }
}

/// Nothing vouches for its sender.
#[derive(Clone, PartialEq, Eq)]
pub struct Plaintext {
    pub event_type: String,
    pub content: Private<Value>,
    pub message_index: u32,
}

/// Plaintext that one ghost has tied to a current, trusted device of its sender. Only this module can make one.
pub struct Authenticated {
    ghost: UserId,
    plaintext: Plaintext,
}

impl Authenticated {
    pub fn ghost(&self) -> &UserId {
        &self.ghost
    }

    pub fn plaintext(&self) -> &Plaintext {
        &self.plaintext
    }

    #[cfg(test)]
    pub fn assumed(ghost: UserId) -> Self {
        Self {
            ghost,
            plaintext: Plaintext { event_type: String::new(), content: Private::default(), message_index: 0 },
        }
    }
}

pub type Opening<T = Plaintext> = std::result::Result<T, Unopened>;

pub struct Audience<'a> {
    pub ghost: &'a UserId,
    pub room: &'a RoomId,
    pub triggered_at: Timestamp,
    pub trigger: Option<&'a EventId>,
    pub settings_version: &'a str,
}

impl From<Audience<'_>> for proto::Audience {
    fn from(audience: Audience) -> Self {
        Self {
            ghost: audience.ghost.to_string(),
            room_id: audience.room.to_string(),
            trigger_age_ms: age_ms(audience.triggered_at),
            settings_version: audience.settings_version.into(),
            trigger: name_of(audience.trigger, audience.triggered_at),
        }
    }
}

impl Link {
    /// The room and the session's hash of each awaited key that lands.
    pub async fn watch_keys(&self) -> Result<impl Stream<Item = (RoomId, String)> + use<>> {
        let landed = self.client().watch_keys(proto::WatchKeysRequest {}).await?.into_inner();
        let read = |key: proto::KeyLanded| Some((key.room_id.parse().ok()?, session_hash(&key.session_id)));
        Ok(landed.scan((), move |(), key| std::future::ready(key.ok().and_then(read))))
    }

    /// The sidecar's settings that have been changed since it started.
    pub async fn needing_restart(&self) -> Result<Vec<String>> {
        Ok(self.client().changed_settings(proto::ChangedSettingsRequest {}).await?.into_inner().keys)
    }

    pub async fn status(&self) -> Result<Status> {
        Ok(self.client().status(proto::StatusRequest {}).await?.into_inner())
    }
}

/// All of the sidecars, as one.
#[derive(Clone)]
pub struct Sidecar(Arc<Links>);

impl Sidecar {
    /// `None` if there are no addresses. Paths are relative to `folder`.
    pub fn new(addresses: &[Address], folder: &Path) -> anyhow::Result<Option<Self>> {
        Ok(Some(Self(Arc::new(Links::new(addresses, folder)?))).filter(|_| !addresses.is_empty()))
    }

    pub fn links(&self) -> &[Link] {
        &self.0.all
    }

    pub fn is_away(&self) -> bool {
        !self.links().iter().any(Link::is_up)
    }

    /// Returns the ghost's device ID.
    pub async fn provision(&self, ghost: &UserId) -> Result<String> {
        let request = proto::ProvisionRequest { ghost: ghost.to_string() };
        Ok(self.0.call(ghost, request, async |mut client, request| client.provision(request).await).await?.device_id)
    }

    /// Deletes the ghost's device and its keys.
    pub async fn retire(&self, ghost: &UserId) -> Result<()> {
        let request = proto::RetireRequest { ghost: ghost.to_string() };
        self.0.call(ghost, request, async |mut client, request| client.retire(request).await).await?;
        Ok(())
    }

    /// Of those that answer, unless none does.
    pub async fn status(&self) -> Result<Status> {
        let statuses = join_all(self.0.usable().into_iter().map(Link::status)).await.into_iter();
        let merged = statuses.reduce(|all, one| match (all, one) {
            (Ok(mut all), Ok(one)) => {
                all.published.extend(one.published);
                all.stopped.extend(one.stopped);
                one.findings
                    .into_iter()
                    .for_each(|(finding, count)| *all.findings.entry(finding).or_default() += count);
                Ok(all)
            }
            (all, one) => all.or(one),
        });
        merged.unwrap_or_else(|| Err(Error::malformed()))
    }

    /// Decrypts the events, to see whom they address. One opening for each, in order.
    pub async fn peek(
        &self,
        ghost: &UserId,
        room: &RoomId,
        events: &[&Private<String>],
        options: OpenOptions<'_>,
    ) -> Result<Vec<Opening>> {
        let request = options.for_events(ghost, room, events);
        read_openings(
            self.0.call(ghost, request, async |mut client, request| client.peek(request).await).await?,
            events,
        )
    }

    pub async fn authenticate(
        &self,
        ghost: &UserId,
        room: &RoomId,
        event: &Private<String>,
        options: OpenOptions<'_>,
    ) -> Result<Opening<Authenticated>> {
        let request = proto::OpenRequest { opener: options.of(ghost, room), event: event.0.clone() };
        let opening =
            self.0.call(ghost, request, async |mut client, request| client.authenticate(request).await).await?;
        let opening = read_opening(opening).ok_or_else(Error::malformed)?;
        Ok(opening.map(|plaintext| Authenticated { ghost: ghost.clone(), plaintext }))
    }

    /// Each sender is checked as for a prompt, but a key from the backup or from an inviter will do.
    pub async fn open_quotes(
        &self,
        ghost: &UserId,
        room: &RoomId,
        events: &[&Private<String>],
        options: OpenOptions<'_>,
    ) -> Result<Vec<Opening>> {
        let request = options.for_events(ghost, room, events);
        read_openings(
            self.0.call(ghost, request, async |mut client, request| client.open_quotes(request).await).await?,
            events,
        )
    }

    /// Takes the keys that came with the ghost's invite, or drops them if its agent is shown no history. A failure
    /// only leaves older messages out, and the next recap tries again.
    pub async fn take_shared_history(&self, membership: &RoomGhost, mode: HistoryMode, synced_since: Timestamp) {
        let RoomGhost { room_id: room, ghost_mxid: ghost, inviter_mxid, .. } = membership;
        let request = proto::SharedHistoryRequest {
            ghost: ghost.to_string(),
            room_id: room.to_string(),
            inviter: inviter_mxid.as_ref().filter(|_| mode != HistoryMode::Off).map(UserId::to_string),
            synced_within_ms: age_ms(synced_since),
        };
        let taken =
            self.0.call(ghost, request, async |mut client, request| client.take_shared_history(request).await).await;
        taken
            .err()
            .inspect(|error| tracing::warn!(%room, %ghost, "the keys to the room's history were not taken: {error}"));
    }

    /// The encrypted bytes, and the `file` object that opens them, without its `url`.
    pub async fn seal_attachment(&self, bytes: Private<Vec<u8>>) -> Result<(Vec<u8>, Private<Value>)> {
        let request = proto::Attachment { data: bytes.0 };
        let sealed =
            self.0.call("", request, async |mut client, request| client.seal_attachment(request).await).await?;
        let file = serde_json::from_str(&sealed.file).map_err(|_| Error::malformed())?;
        Ok((sealed.data, Private(Value::Object(file))))
    }

    /// The error is final if the bytes do not match the hash.
    pub async fn open_attachment(&self, data: Vec<u8>, file: &Private<Value>) -> Result<Private<Vec<u8>>> {
        let sealed = proto::SealedAttachment { data, file: file.0.to_string() };
        Ok(Private(
            self.0.call("", sealed, async |mut client, request| client.open_attachment(request).await).await?.data,
        ))
    }

    /// Starts the reads that a seal will need. A failure here is met again by the seal.
    pub fn prepare_room(&self, audience: Audience) {
        let (links, ghost, audience) = (self.0.clone(), audience.ghost.clone(), proto::Audience::from(audience));
        tokio::spawn(trace::in_current_span(async move {
            let _ = links.call(&ghost, audience, async |mut client, request| client.prepare_room(request).await).await;
        }));
    }

    /// The content of the encrypted event, and the device that sealed it.
    pub async fn seal(
        &self,
        audience: Audience<'_>,
        event_type: EventType,
        message: &Private<Value>,
    ) -> Result<(Value, String)> {
        let (ghost, event_type, content) = (audience.ghost, event_type.to_string(), message.0.to_string());
        let request = proto::SealRequest { audience: Some(audience.into()), event_type, content };
        let sealed = self.0.call(ghost, request, async |mut client, request| client.seal(request).await).await?;
        let content = serde_json::from_str(&sealed.content).map_err(|_| Error::malformed())?;
        Ok((Value::Object(content), sealed.device_id))
    }
}

fn read_openings(response: proto::PeekResponse, events: &[&Private<String>]) -> Result<Vec<Opening>> {
    let openings = Vec::from_iter(response.openings.into_iter().map_while(read_opening));
    if openings.len() == events.len() { Ok(openings) } else { Err(Error::malformed()) }
}

fn read_opening(opening: proto::Opening) -> Option<Opening> {
    Some(match opening.result? {
        opening::Result::Unopened(reason) => Err(reason.try_into().ok()?),
        opening::Result::Plaintext(proto::Plaintext { event_type, content, message_index }) => {
            let content = Private(serde_json::from_str(&content).unwrap_or_default());
            Ok(Plaintext { event_type, content, message_index })
        }
    })
}

fn name_of(event: Option<&EventId>, moment: Timestamp) -> String {
    event.map(|event| format!("{event} {}", moment.0)).unwrap_or_default()
}

fn age_ms(moment: Timestamp) -> u64 {
    clock::now().since(moment).as_millis() as u64
}
