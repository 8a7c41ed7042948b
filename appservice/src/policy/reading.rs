//! Decides which ghosts read a room, and tells the room when that starts or stops.

use super::{Rules, consent, notices::announce};
use crate::model::{
    Timestamp, UserId, catalogue,
    effect::Effect,
    outgoing::Kind,
    room::{MembershipState, RoomFacts, RoomGhost},
};

/// The ghosts whose agents work in the room. No other decrypts anything there.
pub fn readers(room: &RoomFacts, rules: &Rules) -> Vec<RoomGhost> {
    room.ghosts.iter().filter(|ghost| works_in(room, &ghost.ghost_mxid, rules)).cloned().collect()
}

/// Once for as long as any ghost reads the room. People must learn who reads them, so no rate applies.
pub fn welcome(room: &RoomFacts, ghost: &UserId, rules: &Rules, now: Timestamp) -> Vec<Effect> {
    let is_due = room.welcomed_at.is_none() && works_in(room, ghost, rules);
    let Some(agent) = rules.agent(ghost).filter(|_| is_due) else { return Vec::new() };
    let is_direct = room.ghost(ghost).is_some_and(RoomGhost::is_direct_chat);
    let welcome = tell(room, ghost, &catalogue::welcome(&agent, is_direct), now);
    vec![Effect::SetWelcomed(room.id.clone(), true), consent::promised_by_welcome(room, &agent, now), welcome]
}

/// A welcome that the room refused is owed until a ghost may speak there.
pub fn owed_welcome(room: &RoomFacts, rules: &Rules, now: Timestamp) -> Vec<Effect> {
    let speaker = readers(room, rules).into_iter().find(|ghost| ghost.state == MembershipState::Joined);
    speaker.map(|ghost| welcome(room, &ghost.ghost_mxid, rules, now)).unwrap_or_default()
}

/// Tells an encrypted room once that no agent works in it, and welcomes it anew when one does again.
pub fn review(room: &RoomFacts, rules: &Rules, now: Timestamp) -> Vec<Effect> {
    let Some(ghost) = room.reader().filter(|_| room.encrypted_since.is_some()) else { return Vec::new() };
    match (readers(room, rules).is_empty(), room.paused_at) {
        (true, None) => vec![Effect::SetPaused(room.id.clone()), tell(room, ghost, catalogue::NO_LONGER_READ, now)],
        (false, Some(_)) => owed_welcome(room, rules, now),
        _ => Vec::new(),
    }
}

fn works_in(room: &RoomFacts, ghost: &UserId, rules: &Rules) -> bool {
    rules.agent(ghost).is_some_and(|agent| agent.policy.works_in(&room.id, room.encrypted_since.is_some()))
}

/// What a room is told of who reads it. It goes before all else, and no rate applies.
pub fn tell(room: &RoomFacts, ghost: &UserId, text: &str, now: Timestamp) -> Effect {
    announce(&room.id, ghost, Kind::Welcome, &format!("{} {} {text}", room.id, now.0), text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{A, NOW, room, rules, said};

    #[test]
    fn a_room_is_told_once_when_reading_stops_and_again_when_it_starts() {
        const REMOVED: &str = "@agent-removed:x";
        for (ghosts, is_paused, expected) in [
            (&[REMOVED][..], false, Some("no longer reads")),
            (&[REMOVED], true, None),
            (&[REMOVED, A], false, None),
            (&[REMOVED, A], true, Some("decrypts every message")),
        ] {
            let (paused_at, welcomed_at) = (is_paused.then_some(NOW), (!is_paused).then_some(NOW));
            let room = RoomFacts { encrypted_since: Some(NOW), paused_at, welcomed_at, ..room(ghosts) };
            let said = said(&review(&room, &rules(), NOW));
            assert_eq!(said.len(), usize::from(expected.is_some()), "{ghosts:?}");
            assert!(said.iter().zip(expected).all(|(text, expected)| text.contains(expected)), "{said:?}");
        }
    }
}
