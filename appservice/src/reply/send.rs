//! The one path by which anything is said in a room: once, and never in the clear unless the
//! homeserver has just said that the room is not encrypted.

use std::time::Duration;

use crate::{
    clock,
    context::{Context, Setback},
    homeserver::{Event, Room},
    ledger::{Delivery, Outgoing},
    model::{
        EventId, Private, Timestamp,
        job::Arrival,
        outgoing::{Content, Kind, MARKER_KEY},
    },
    sidecar::{Audience, Sidecar},
};

/// The homeserver remembers a transaction ID for 24 hours.
const DEDUPLICATION_LASTS: Duration = Duration::from_hours(23);
/// How far apart the homeserver's clock and this one may be.
const CLOCK_SKEW: Duration = Duration::from_hours(1);
/// Pages of 100 of the ghost's own messages. Past this, a message is given up rather than risked twice.
const MAX_PAGES_SEARCHED: usize = 1_000;

pub async fn send(context: &Context, outgoing: &Outgoing) -> Result<Delivery, Setback> {
    let Outgoing { room_id, ghost_mxid: ghost, marker, device_id, .. } = outgoing;
    let room = context.homeserver.room(room_id, ghost);
    if let Some(first_attempt_at) = outgoing.first_attempt_at {
        let same_device = device_id.is_some() && *device_id == outgoing.pinned_device_id;
        let is_deduplicated =
            same_device && (first_attempt_at..first_attempt_at + DEDUPLICATION_LASTS).contains(&clock::now());
        if !is_deduplicated && let Some(event) = search(room, marker, first_attempt_at).await? {
            return Ok(Delivery::Sent(event));
        }
    }
    let mut content = outgoing.content(context.agent(ghost).is_some_and(|agent| agent.notifies));
    if let Some(bytes) = outgoing.file() {
        content = upload(context, outgoing, content, bytes).await?;
    }
    let (event_type, mut content) = match sealer(context, outgoing).await? {
        None => ("m.room.message", content.0.0),
        Some(sidecar) => {
            let settings_version = outgoing.settings_version.as_deref().unwrap_or_default();
            let (triggered_at, trigger) = (outgoing.triggered_at, outgoing.prompt_id.as_ref());
            let audience = Audience { ghost, room: room_id, triggered_at, trigger, settings_version };
            let (sealed, device) = sidecar.seal(audience, &content.0).await?;
            if Some(&device) != device_id.as_ref() {
                context.ledger.record_device(ghost, Some(&device)).await?;
                return Err(Setback::waiting_for("a new attempt under the ghost's new device"));
            }
            ("m.room.encrypted", sealed)
        }
    };
    content[MARKER_KEY] = marker.as_str().into();
    let event = Event { event_type, content, transaction: marker, device: device_id.as_deref() };
    Ok(match (outgoing.kind, context.config.conduct.outage_notice_after) {
        (Kind::Arm, Some(delay)) => Delivery::Armed(room.send_later(&event, delay).await?),
        (Kind::Arm, None) => Delivery::Done,
        _ => Delivery::Sent(room.send(&event).await?),
    })
}

/// A repeat uploads the file again, but the event that points to it is still sent once.
async fn upload(
    context: &Context,
    outgoing: &Outgoing,
    content: Content,
    bytes: Private<Vec<u8>>,
) -> Result<Content, Setback> {
    let (homeserver, ghost) = (&context.homeserver, &outgoing.ghost_mxid);
    let Some(sidecar) = sealer(context, outgoing).await? else {
        let url =
            homeserver.upload(ghost, content.0.0["info"]["mimetype"].as_str().unwrap_or_default(), bytes.0).await?;
        return Ok(content.with("url", url));
    };
    let (sealed, Private(mut file)) = sidecar.seal_attachment(bytes).await?;
    file["url"] = homeserver.upload(ghost, "application/octet-stream", sealed).await?.into();
    Ok(content.with("file", file))
}

/// `None` is the only licence to send or upload in the clear, and it is good for one request.
async fn sealer<'a>(context: &'a Context, outgoing: &Outgoing) -> Result<Option<&'a Sidecar>, Setback> {
    if outgoing.kind == Kind::Refusal && context.sidecar.is_none() {
        return Ok(None);
    }
    let came_sealed = outgoing.arrived_as == Some(Arrival::Encrypted);
    if !came_sealed && outgoing.encrypted_since.is_none() {
        if !context.homeserver.room(&outgoing.room_id, &outgoing.ghost_mxid).is_encrypted().await? {
            return Ok(None);
        }
        context.ledger.remember_encrypted(&outgoing.room_id, clock::now()).await?;
    }
    match &context.sidecar {
        Some(sidecar) => Ok(Some(sidecar)),
        None if came_sealed => Err(Setback::waiting_for("a sidecar")),
        None => Err(Setback::Impossible("the room is encrypted and no sidecar is configured")),
    }
}

/// Looks for an earlier attempt's event.
async fn search(room: Room<'_>, marker: &str, first_attempt_at: Timestamp) -> Result<Option<EventId>, Setback> {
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
    Err(Setback::Impossible("it may have been sent already, too far back to find"))
}
