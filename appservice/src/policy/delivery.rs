//! Decides when a message is given up, and whether it may follow its room's upgrade.

use std::{collections::HashSet, time::Duration};

use super::Rules;
use crate::model::{
    RoomId, Timestamp, UserId, catalogue,
    effect::Effect,
    job::Arrival,
    limits::Limits,
    outbox::{Delivery, Draft, Outgoing},
    outgoing::{Content, Kind},
    retries::{Cause, Retries},
};

const NOTICES_LAST: Duration = Duration::from_hours(1);
const MAX_RETRIES_OF_AN_EXTRA: u32 = 3;
/// About 25 seconds of backoff.
const MAX_FAILED_UPLOADS: u32 = 8;
/// About ten minutes of backoff.
const MAX_REFUSALS: u32 = 28;
pub const MAX_BUGS: u32 = 3;

/// Whether a message that has just failed is tried no more. `retries` count that failure.
pub fn is_hopeless(
    (kind, created_at): (Kind, Timestamp),
    retries: &Retries,
    is_homeserver_up: bool,
    limits: &Limits,
    now: Timestamp,
) -> bool {
    let is_too_late = match kind {
        Kind::Pin | Kind::Arm => retries.total() > MAX_RETRIES_OF_AN_EXTRA,
        Kind::Notice => created_at + NOTICES_LAST < now,
        // A homeserver that is away says nothing about this message, however long that lasts.
        _ => created_at + limits.retention < now && is_homeserver_up,
    };
    is_too_late || retries.count(Cause::Upload) > MAX_FAILED_UPLOADS || retries.count(Cause::Refusal) > MAX_REFUSALS
}

/// What follows from the delivery of a message that belongs to no job's turn.
pub fn settle_announcement(message: &Outgoing, delivery: Delivery) -> Vec<Effect> {
    let is_owed = message.kind == Kind::Welcome && matches!(delivery, Delivery::Unreadable | Delivery::Impossible);
    let mut effects = vec![Effect::Settle { id: message.id, delivery }];
    effects.extend(is_owed.then(|| Effect::SetWelcomed(message.room_id.clone(), false)));
    effects
}

/// Whether the asker would miss it, so that it goes to the room's successor when the room refuses it.
pub fn follows_upgrade(message: &Outgoing) -> bool {
    matches!(message.kind, Kind::Outcome | Kind::Sequel | Kind::Question) && message.moved_from().is_none()
}

/// The two rooms of an upgrade, as the homeserver has just described them.
pub struct Upgrade {
    pub old: RoomId,
    pub new: RoomId,
    /// The room that the new one says that it replaces.
    pub predecessor: Option<RoomId>,
    pub was_encrypted: bool,
    pub is_encrypted: bool,
    /// Those who have joined the old room.
    pub old_readers: HashSet<String>,
    /// The new room's members and invitees.
    pub new_readers: Vec<String>,
}

/// Anyone with power in a room can name any other as its successor, so nothing is taken on trust.
pub fn may_show_in_successor(upgrade: &Upgrade, ghost: &UserId, asker: &UserId, rules: &Rules) -> bool {
    let arrival = if upgrade.is_encrypted { Arrival::Encrypted } else { Arrival::Clear };
    let is_known = |reader: &String| upgrade.old_readers.contains(reader) || rules.namespace.contains(reader);
    upgrade.predecessor.as_ref() == Some(&upgrade.old)
        && (upgrade.is_encrypted || !upgrade.was_encrypted)
        && upgrade.new_readers.iter().all(is_known)
        && rules.agent(ghost).is_some_and(|agent| agent.policy.takes(asker, &upgrade.new, arrival).is_ok())
}

/// Tells the asker, once for the job and with none of its content, that something was withheld.
pub fn withheld_notice(message: &Outgoing) -> Option<Draft> {
    let content = Content::words(catalogue::LEFT_IN_OLD_ROOM).notifying(message.asker.as_ref()?);
    let about = format!("upgrade {}", message.prompt_id.as_ref()?);
    Some(Draft::announcement(&message.room_id, &message.ghost_mxid, Kind::Notice, &about, content))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    #[test]
    fn an_answer_follows_only_a_true_upgrade_with_no_new_reader() {
        type Change = fn(&mut Upgrade);
        let cases: [(Change, &str, bool); 7] = [
            (|_| {}, ASKER, true),
            (|upgrade| upgrade.new_readers.push(B.into()), ASKER, true),
            (|upgrade| upgrade.new_readers.push(OTHER.into()), ASKER, false),
            (|upgrade| upgrade.predecessor = Some(id("!third:x")), ASKER, false),
            (|upgrade| upgrade.predecessor = None, ASKER, false),
            (|upgrade| upgrade.is_encrypted = false, ASKER, false),
            (|_| {}, "@stranger:y", false),
        ];
        for (place, (change, asker, expected)) in cases.into_iter().enumerate() {
            let mut upgrade = Upgrade {
                old: id("!old:x"),
                new: id("!new:x"),
                predecessor: Some(id("!old:x")),
                was_encrypted: true,
                is_encrypted: true,
                old_readers: [ASKER.into(), A.into()].into(),
                new_readers: vec![ASKER.into(), A.into()],
            };
            change(&mut upgrade);
            assert_eq!(may_show_in_successor(&upgrade, &id(A), &id(asker), &rules()), expected, "{place}");
        }
    }

    #[test]
    fn an_outage_never_uses_up_the_tries_of_an_answer() {
        for (kind, cause, failures, expected) in [
            (Kind::Outcome, Cause::Homeserver, 1_000, false),
            (Kind::Outcome, Cause::Sidecar, 1_000, false),
            (Kind::Outcome, Cause::Refusal, 28, false),
            (Kind::Outcome, Cause::Refusal, 29, true),
            (Kind::Sequel, Cause::Upload, 9, true),
            (Kind::Pin, Cause::Homeserver, 4, true),
        ] {
            let retries = (0..failures).fold(Retries::default(), |retries, _| retries.with_one_more(cause));
            assert_eq!(is_hopeless((kind, NOW), &retries, true, &Limits::default(), NOW), expected, "{kind} {cause:?}");
        }
    }
}
