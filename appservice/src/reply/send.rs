//! The one path by which anything is said in a room: once, and never in the clear unless the
//! homeserver has just said that the room is not encrypted.

use std::time::Duration;

use super::Replies;
use crate::{
    clock,
    homeserver::{Event, Room},
    intake::rooms::note_encrypted,
    ledger::{files, ghosts, outbox::ClaimedMessage},
    model::{
        EventId, Private, Timestamp, UserId,
        job::Arrival,
        outbox::{Delivery, Outgoing},
        outgoing::{CLAIMED_AT_KEY, Content, EventType, Kind, MARKER_KEY},
        retries::Cause,
    },
    retry::RetryReason,
    sidecar::{Audience, Sidecar},
};

/// The homeserver remembers a transaction ID for 24 hours.
const DEDUPLICATION_LASTS: Duration = Duration::from_hours(23);
/// How far apart the homeserver's clock and this one may be.
const CLOCK_SKEW: Duration = Duration::from_hours(1);
/// Pages of 100 of the ghost's own messages. Past this, a message is given up rather than risked twice.
const MAX_PAGES_SEARCHED: usize = 1_000;

impl Replies {
    pub(super) async fn send(
        &self,
        ClaimedMessage { message, content, claim }: &ClaimedMessage,
    ) -> Result<Delivery, RetryReason> {
        let Outgoing { room_id, ghost_mxid: ghost, marker, device_id, .. } = message;
        let room = self.homeserver.room(room_id, ghost);
        if let Some((first_attempt_at, pinned_device)) = message.earlier_attempt(self.ledger.connected_at(clock::now()))
        {
            let is_same_device = device_id.is_some() && device_id.as_deref() == pinned_device;
            let is_deduplicated =
                is_same_device && (first_attempt_at..first_attempt_at + DEDUPLICATION_LASTS).contains(&clock::now());
            if !is_deduplicated && let Some(event) = search(room, marker, first_attempt_at).await? {
                return Ok(Delivery::Sent(event));
            }
        }
        let delay = self.rules.conduct.outage_notice_after.filter(|_| message.kind == Kind::Arm);
        if message.kind == Kind::Arm && (delay.is_none() || !self.homeserver.has_delayed_events().await?) {
            return Ok(Delivery::Done);
        }
        let notifies = self.rules.agent(ghost).is_some_and(|agent| agent.notifies);
        let Some(content) = content.clone() else { return Ok(Delivery::Unreadable) };
        let mut content = message.as_sent(content, notifies);
        if let Some(bytes) = message.file_bytes {
            content = self.with_file(message, content, bytes).await?;
        }
        let (event_type, mut content) = match self.sealer(message).await? {
            None => (message.event_type.to_string(), content.0.0),
            Some(sidecar) => {
                let settings_version = message.settings_version.as_deref().unwrap_or_default();
                let (triggered_at, trigger) = (message.triggered_at, message.prompt_id.as_ref());
                let audience = Audience { ghost, room: room_id, triggered_at, trigger, settings_version };
                let (sealed, device) = sidecar.seal(audience, message.event_type, &content.0).await?;
                if Some(&device) != device_id.as_ref() {
                    ghosts::save_device(&self.ledger, ghost, Some(&device)).await?;
                    return Err(RetryReason::waiting_for("a new attempt under the ghost's new device"));
                }
                ("m.room.encrypted".into(), sealed)
            }
        };
        content[MARKER_KEY] = marker.as_str().into();
        content[CLAIMED_AT_KEY] = message.first_attempt_at.0.into();
        let event = Event { event_type: &event_type, content, transaction: marker, device: device_id.as_deref() };
        let sent = match delay {
            Some(delay) => room.send_later(&event, delay, *claim).await.map(Delivery::Armed),
            None => room.send(&event, *claim).await.map(Delivery::Sent),
        };
        match (sent, event.device) {
            (Err(error), Some(device)) if error.is_final() || error.is("M_UNKNOWN_DEVICE") => {
                self.follow_device(ghost, device).await?;
                Err(error.into())
            }
            (sent, _) => Ok(sent?),
        }
    }

    /// Fails if a send was refused for its device, so that the message is tried again under the ghost's present one.
    async fn follow_device(&self, ghost: &UserId, device: &str) -> Result<(), RetryReason> {
        if self.homeserver.knows_device(ghost, device).await? {
            return Ok(());
        }
        // Provisioning would bring a retired ghost back.
        let present = match self.sidecar.as_ref().filter(|_| self.rules.agent(ghost).is_some()) {
            Some(sidecar) => Some(sidecar.provision(ghost).await?),
            None => None,
        };
        ghosts::save_device(&self.ledger, ghost, present.as_deref()).await?;
        Err(RetryReason::waiting_for("a device that the homeserver knows"))
    }

    /// A repeat uploads the file again, but the event that points to it is still sent once.
    async fn with_file(&self, message: &Outgoing, content: Content, size: usize) -> Result<Content, RetryReason> {
        let _reserved = self.budget.reserve(&message.ghost_mxid, size).await;
        let bytes = files::load(&self.ledger, &message.marker, size).await?;
        let bytes = bytes.ok_or(RetryReason::Impossible("its stored file is damaged"))?;
        let Some(sidecar) = self.sealer(message).await? else {
            let media_type = content.0.0["info"]["mimetype"].as_str().unwrap_or_default();
            let url = self.upload(message, media_type, bytes.0).await?;
            return Ok(content.with("url", url));
        };
        let (sealed, Private(mut file)) = sidecar.seal_attachment(bytes).await?;
        file["url"] = self.upload(message, "application/octet-stream", sealed).await?.into();
        Ok(content.with("file", file))
    }

    /// Media can be refused or broken while the rest of the homeserver works, and must not hold up the conversation.
    async fn upload(&self, message: &Outgoing, media_type: &str, bytes: Vec<u8>) -> Result<String, RetryReason> {
        let uploaded = self.homeserver.upload(&message.ghost_mxid, media_type, bytes).await;
        uploaded.map_err(|error| match error.retry_after() {
            _ if error.is_refusal() || error.is_final() => {
                tracing::warn!(room = %message.room_id, "an upload was refused: {error}");
                RetryReason::Impossible("the homeserver refused its file")
            }
            None if *self.readiness.homeserver_is_up.borrow() => RetryReason::Other(Cause::Upload, error.to_string()),
            _ => error.into(),
        })
    }

    /// `None` is the only licence to send or upload in the clear, and it is good for one request.
    async fn sealer(&self, message: &Outgoing) -> Result<Option<&Sidecar>, RetryReason> {
        if message.event_type == EventType::Reaction || message.kind == Kind::Refusal && self.sidecar.is_none() {
            return Ok(None);
        }
        let came_sealed = message.arrived_as == Some(Arrival::Encrypted);
        if !came_sealed && message.encrypted_since.is_none() {
            if !self.homeserver.room(&message.room_id, &message.ghost_mxid).is_encrypted().await? {
                return Ok(None);
            }
            note_encrypted(&self.ledger, &self.rules, &message.room_id, clock::now()).await?;
        }
        match &self.sidecar {
            Some(sidecar) => Ok(Some(sidecar)),
            None if came_sealed => Err(RetryReason::waiting_for("a sidecar")),
            None => Err(RetryReason::Impossible("the room is encrypted and no sidecar is configured")),
        }
    }
}

/// Looks for an earlier attempt's event.
async fn search(room: Room<'_>, marker: &str, first_attempt_at: Timestamp) -> Result<Option<EventId>, RetryReason> {
    let mut cursor = None;
    for _ in 0..MAX_PAGES_SEARCHED {
        let page = room.own_messages_before(cursor.as_deref()).await?;
        let is_far_enough =
            page.end.is_none() || page.events().iter().any(|event| event.sent_at + CLOCK_SKEW < first_attempt_at);
        match page.marked(marker) {
            None if !is_far_enough => cursor = page.end,
            found => return Ok(found),
        }
    }
    Err(RetryReason::Impossible("it may have been sent already, too far back to find"))
}
