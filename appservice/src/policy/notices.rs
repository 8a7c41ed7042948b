//! All that Sotto says outside an admitted job. Notices have their own limits, and are dropped when those are spent.

use super::Rules;
use crate::model::{
    RoomId, Timestamp, UserId, catalogue,
    effect::Effect,
    event::Origin,
    job::Mention,
    limits::{Bucket, Buckets, Rate},
    outbox::Draft,
    outgoing::{Content, EventType, Kind},
    room::RoomFacts,
};

// A sender's limits keep one person from spending a whole room's.
const REFUSALS_PER_SENDER: Rate = Rate { per_minute: 2, burst: 3 };
const RESPONSES_PER_SENDER: Rate = Rate { per_minute: 4, burst: 8 };
const PER_ROOM: Rate = Rate { per_minute: 10, burst: 15 };
const IN_ALL: Rate = Rate { per_minute: 120, burst: 200 };
// People who may use no agent in the room share limits of their own, however many they are.
const TO_STRANGERS_PER_ROOM: Rate = Rate { per_minute: 2, burst: 3 };
const TO_STRANGERS_IN_ALL: Rate = Rate { per_minute: 30, burst: 50 };

#[derive(Clone, Copy)]
pub enum Purpose {
    Refusal,
    /// To a command.
    Response,
    /// The start of an episode of lost envelopes.
    Episode,
}

/// Every bucket that a notice about the event could draw on.
pub fn bucket_names(origin: &Origin) -> impl Iterator<Item = String> {
    let kinds = [(Purpose::Refusal, true), (Purpose::Refusal, false), (Purpose::Response, false)];
    kinds.into_iter().flat_map(|(purpose, is_stranger)| buckets(origin, purpose, is_stranger)).map(|bucket| bucket.name)
}

/// Spends one notice about the event, if there is one left.
pub fn may_tell(
    origin: &Origin,
    purpose: Purpose,
    room: &RoomFacts,
    levels: &mut Buckets,
    rules: &Rules,
    now: Timestamp,
) -> bool {
    let mut agents = room.ghosts.iter().filter_map(|ghost| rules.agent(&ghost.ghost_mxid));
    let is_stranger = !agents.any(|agent| agent.policy.admits(&origin.sender, &room.id).is_ok());
    levels.spend(&buckets(origin, purpose, is_stranger), now, now).is_ok()
}

fn buckets(Origin { room, sender, .. }: &Origin, purpose: Purpose, is_stranger: bool) -> Vec<Bucket> {
    let mut buckets = match is_stranger {
        true => vec![("strangers".into(), TO_STRANGERS_IN_ALL), (format!("strangers {room}"), TO_STRANGERS_PER_ROOM)],
        false => vec![("notices".into(), IN_ALL), (format!("notices {room}"), PER_ROOM)],
    };
    match purpose {
        Purpose::Refusal => buckets.push((format!("refusals {sender}"), REFUSALS_PER_SENDER)),
        Purpose::Response => buckets.push((format!("responses {sender}"), RESPONSES_PER_SENDER)),
        Purpose::Episode => {}
    }
    buckets.into_iter().map(|(name, rate)| Bucket { name, rate }).collect()
}

/// The ghost's reply to a message that started no job.
pub fn reply(to: &Mention, text: &str) -> Draft {
    let content = Content::words(text).replying(&to.matrix_event_id, to.thread_root.as_ref());
    Draft::announcement(&to.room_id, &to.ghost_mxid, Kind::Notice, &to.matrix_event_id, content)
}

/// A sign on the message, for a device that can decrypt nothing that the ghost says.
pub fn ask_to_verify(Origin { event, room, .. }: &Origin, ghost: &UserId) -> Draft {
    let content = Content::reaction(event, catalogue::VERIFY_THIS_DEVICE);
    let draft = Draft::announcement(room, ghost, Kind::Notice, &format!("reaction {event}"), content);
    Draft { event_type: EventType::Reaction, ..draft }
}

pub fn decline_verification(Origin { event, room, .. }: &Origin, ghost: &UserId) -> Draft {
    let content = Content::verification_cancel(event, catalogue::VERIFICATION_DECLINED);
    let draft = Draft::announcement(room, ghost, Kind::Notice, &format!("cancel {event}"), content);
    Draft { event_type: EventType::VerificationCancel, ..draft }
}

/// Its marker is the same for a whole day, so a person is told once.
pub fn key_withheld(Origin { event, room, sender, received_at, .. }: &Origin, ghost: &UserId) -> Draft {
    let content = Content::words(catalogue::KEY_WITHHELD).replying(event, None).notifying(sender);
    Draft::announcement(room, ghost, Kind::Notice, &format!("withheld {room} {sender} {}", received_at.day()), content)
}

/// Tells an encrypted room, once and for all, that there is no sidecar.
pub fn refuse_room(room: &RoomFacts) -> Vec<Effect> {
    let Some(ghost) = room.spokesman().filter(|_| room.refused_at.is_none()) else { return Vec::new() };
    let refusal = announce(&room.id, ghost, Kind::Refusal, &room.id, catalogue::NO_ENCRYPTION);
    vec![Effect::SetRefused(room.id.clone()), refusal]
}

pub fn announce(room: &RoomId, ghost: &UserId, kind: Kind, about: &str, text: &str) -> Effect {
    Draft::announcement(room, ghost, kind, about, Content::words(text)).into()
}
