//! The room keys that a ghost is waiting for, and when it may ask for them.

use std::{collections::HashMap, time::Duration};

use ruma::{OwnedRoomId, RoomId};
use tokio::time::Instant;

/// Past this, a key is still taken in, but its envelopes wait for their timer.
const MAX_SESSIONS: usize = 4_096;
/// How long after a key is first missed each request for it is due. Most keys are just late.
const REQUEST_AFTER: [Duration; 3] = [Duration::from_secs(10), Duration::from_secs(40), Duration::from_secs(160)];
const REQUESTS_PER_WINDOW: u32 = 30;
const BUDGET_WINDOW: Duration = Duration::from_secs(3600);

struct Wait {
    since: Instant,
    until: Instant,
}

#[derive(Default)]
pub struct Awaited {
    sessions: HashMap<(OwnedRoomId, String), Wait>,
    /// When the current window of the request budget began, and what it has spent.
    budget: Option<(Instant, u32)>,
}

impl Awaited {
    /// Waits for a session for `watch_for` from `now`, and returns how many requests for it are due by now.
    pub fn missed(&mut self, room: &RoomId, session: &str, now: Instant, watch_for: Duration) -> usize {
        let key = (room.to_owned(), session.to_owned());
        if self.sessions.len() >= MAX_SESSIONS && !self.sessions.contains_key(&key) {
            return 0;
        }
        let wait = self.sessions.entry(key).or_insert(Wait { since: now, until: now });
        wait.until = wait.until.max(now + watch_for);
        REQUEST_AFTER.iter().filter(|after| wait.since + **after <= now).count()
    }

    /// Whether that session was awaited.
    pub fn arrived(&mut self, room: &RoomId, session: &str) -> bool {
        self.sessions.remove(&(room.to_owned(), session.to_owned())).is_some()
    }

    pub fn any(&mut self, now: Instant) -> bool {
        self.sessions.retain(|_, wait| wait.until > now);
        !self.sessions.is_empty()
    }

    /// Takes one key request from the ghost's budget, if any is left.
    pub fn spend_request(&mut self, now: Instant) -> bool {
        let (began, spent) = self.budget.filter(|(began, _)| *began + BUDGET_WINDOW > now).unwrap_or((now, 0));
        self.budget = Some((began, REQUESTS_PER_WINDOW.min(spent + 1)));
        spent < REQUESTS_PER_WINDOW
    }
}

#[cfg(test)]
mod tests {
    use ruma::room_id;

    use super::*;

    #[test]
    fn a_session_is_due_at_most_three_requests_ever_further_apart() {
        let (mut awaited, start) = (Awaited::default(), Instant::now());
        let due = [0, 9, 10, 39, 40, 160, 9_000].map(|seconds| {
            awaited.missed(room_id!("!r"), "s", start + Duration::from_secs(seconds), Duration::from_secs(60))
        });
        assert_eq!(due, [0, 0, 1, 1, 2, 3, 3]);
    }

    #[test]
    fn a_ghost_has_a_fixed_budget_of_requests_each_hour() {
        let (mut awaited, start) = (Awaited::default(), Instant::now());
        assert_eq!((0..100).filter(|_| awaited.spend_request(start)).count(), 30);
        assert!(awaited.spend_request(start + BUDGET_WINDOW));
    }

    #[test]
    fn a_wait_ends_when_its_key_arrives_or_its_time_is_up() {
        let (mut awaited, start, minute) = (Awaited::default(), Instant::now(), Duration::from_secs(60));
        awaited.missed(room_id!("!r"), "a", start, minute);
        awaited.missed(room_id!("!r"), "b", start, minute);
        assert!(awaited.arrived(room_id!("!r"), "a") && !awaited.arrived(room_id!("!other"), "b"));
        assert!(awaited.any(start) && !awaited.any(start + minute));
    }
}
