//! The fourth stage, and the one path by which anything is said in a room: once, and never in the
//! clear unless the homeserver has just said that the room is not encrypted.

use std::{sync::Arc, time::Duration};

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    homeserver::Room,
    ledger::{Leased, Outgoing},
    model::{
        EventId, Timestamp,
        job::Arrival,
        outgoing::{Kind, MARKER_KEY},
    },
    sidecar::Audience,
};

/// The homeserver remembers a transaction ID for 24 hours.
const DEDUPLICATION_LASTS: Duration = Duration::from_hours(23);
/// How far apart the homeserver's clock and this one may be.
const CLOCK_SKEW: Duration = Duration::from_hours(1);
/// Pages of 100 of the ghost's own messages. Past this, a message is given up rather than risked twice.
const MAX_PAGES_SEARCHED: usize = 1_000;
const NOTICES_LAST: Duration = Duration::from_hours(1);

enum Delivery {
    Sent(EventId),
    Impossible(&'static str),
}

pub async fn deliver(context: Arc<Context>, message: Leased<Outgoing>) -> Result<(), Setback> {
    let outgoing = &message.work;
    let lasts = if outgoing.kind == Kind::Notice { NOTICES_LAST } else { context.config.limits.retention };
    let cause = match send(&context, outgoing).await {
        Ok(Delivery::Sent(event)) => return Ok(insist(|| context.ledger.sent(&message, &event, clock::now())).await?),
        Ok(Delivery::Impossible(cause)) => cause.to_owned(),
        Err(setback) if setback.is_final() || outgoing.created_at + lasts < clock::now() => setback.to_string(),
        Err(setback) => return Err(setback),
    };
    tracing::warn!(room = %outgoing.room_id, ghost = %outgoing.ghost_mxid, "a message cannot be sent: {cause}");
    Ok(context.ledger.undeliverable(&message, clock::now()).await?)
}

async fn send(context: &Context, outgoing: &Outgoing) -> Result<Delivery, Setback> {
    let Outgoing { room_id, ghost_mxid: ghost, marker, device_id, .. } = outgoing;
    let room = context.homeserver.room(room_id, ghost);
    if let Some(first_attempt_at) = outgoing.first_attempt_at {
        let same_device = device_id.is_some() && *device_id == outgoing.pinned_device_id;
        let is_deduplicated =
            same_device && (first_attempt_at..first_attempt_at + DEDUPLICATION_LASTS).contains(&clock::now());
        if !is_deduplicated && let Some(found) = search(room, marker, first_attempt_at).await? {
            return Ok(found);
        }
    }
    let (event_type, mut content) = match (must_seal(context, outgoing).await?, &context.sidecar) {
        (false, _) => ("m.room.message", outgoing.content().0.clone()),
        (true, Some(sidecar)) => {
            let settings_version = outgoing.settings_version.as_deref().unwrap_or_default();
            let audience = Audience { ghost, room: room_id, triggered_at: outgoing.triggered_at, settings_version };
            let (sealed, device) = sidecar.seal(audience, outgoing.content()).await?;
            if Some(&device) != device_id.as_ref() {
                context.ledger.record_device(ghost, Some(&device)).await?;
                return Err(Setback::waiting_for("a new attempt under the ghost's new device"));
            }
            ("m.room.encrypted", sealed)
        }
        (true, None) if outgoing.arrived_as == Some(Arrival::Encrypted) => {
            return Err(Setback::waiting_for("a sidecar"));
        }
        (true, None) => return Ok(Delivery::Impossible("the room is encrypted and no sidecar is configured")),
    };
    content[MARKER_KEY] = marker.as_str().into();
    Ok(Delivery::Sent(room.send(event_type, marker, device_id.as_deref(), &content).await?))
}

async fn must_seal(context: &Context, outgoing: &Outgoing) -> Result<bool, Setback> {
    if outgoing.kind == Kind::Refusal && context.sidecar.is_none() {
        return Ok(false);
    }
    if outgoing.arrived_as == Some(Arrival::Encrypted) || outgoing.encrypted_since.is_some() {
        return Ok(true);
    }
    let is_encrypted = context.homeserver.room(&outgoing.room_id, &outgoing.ghost_mxid).is_encrypted().await?;
    if is_encrypted {
        context.ledger.remember_encrypted(&outgoing.room_id, clock::now()).await?;
    }
    Ok(is_encrypted)
}

/// Looks for an earlier attempt's event. `None` means that there is none.
async fn search(room: Room<'_>, marker: &str, first_attempt_at: Timestamp) -> Result<Option<Delivery>, Setback> {
    let mut cursor = None;
    for _ in 0..MAX_PAGES_SEARCHED {
        let page = room.own_messages_before(cursor.as_deref()).await?;
        if let Some(event) = page.marked(marker) {
            return Ok(Some(Delivery::Sent(event)));
        }
        if page.end.is_none() || page.events().iter().any(|event| event.sent_at + CLOCK_SKEW < first_attempt_at) {
            return Ok(None);
        }
        cursor = page.end;
    }
    Ok(Some(Delivery::Impossible("it may have been sent already, too far back to find")))
}
