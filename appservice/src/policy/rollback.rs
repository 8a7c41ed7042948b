//! Decides whether the ledger has gone back in time.
//!
//! Each event that a ghost sends carries a stamp, which is committed before the send. So a stamp in a room that the
//! ledger does not know comes from a past that it has lost.

use std::{collections::HashMap, time::Duration};

use crate::model::{Timestamp, event::Stamp};

/// How far ahead the homeserver's clock may be.
const CLOCK_SKEW: Duration = Duration::from_secs(2);
/// Less than it takes to resume a machine's snapshot, which no connection would show.
const FRESH_FOR: Duration = Duration::from_secs(10);

/// What the ledger knows of some stamps.
#[derive(Default)]
pub struct Claims {
    /// By marker.
    pub first_claimed_at: HashMap<String, Timestamp>,
    /// Claims up to this time have been deleted, or belong to a rollback that is known.
    pub forgotten_at: Timestamp,
}

/// Whether a prompt is too new to have run in a lost past. `connected_at` is when this process last reached its ledger.
pub fn is_too_new_to_have_run(sent_at: Timestamp, connected_at: Timestamp, now: Timestamp) -> bool {
    sent_at > connected_at + CLOCK_SKEW && (now - FRESH_FOR..now + FRESH_FOR).contains(&sent_at)
}

/// If the stamps show a rollback: the time before which anything may have run already.
pub fn floor(stamps: &[&Stamp], claims: &Claims, connected_at: Timestamp, now: Timestamp) -> Option<Timestamp> {
    let is_lost = |stamp: &&&Stamp| {
        stamp.claimed_at > claims.forgotten_at && claims.first_claimed_at.get(&stamp.marker) != Some(&stamp.claimed_at)
    };
    let latest = stamps.iter().filter(is_lost).max_by_key(|stamp| stamp.claimed_at)?;
    Some(if latest.claimed_at < connected_at {
        // What has been asked since this process connected is safe.
        connected_at.max(latest.sent_at.min(now))
    } else {
        now.max(latest.claimed_at)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stamp_that_the_ledger_should_know_and_does_not_is_a_rollback() {
        let claims =
            Claims { first_claimed_at: [("known".into(), Timestamp(200))].into(), forgotten_at: Timestamp(100) };
        for (case, marker, claimed_at, sent_at, expected) in [
            ("sent by any replica", "known", 200, 201, None),
            ("a delayed notice", "known", 200, 900, None),
            ("deleted after retention", "gone", 100, 101, None),
            ("lost before the start", "lost", 300, 301, Some(500)),
            ("claimed again since", "known", 150, 151, Some(500)),
            ("by a homeserver that is ahead", "lost", 300, 600, Some(600)),
            ("lost while running", "lost", 700, 701, Some(1_000)),
            ("with the clock rolled back too", "lost", 2_000, 2_001, Some(2_000)),
        ] {
            let stamp = Stamp { marker: marker.into(), claimed_at: Timestamp(claimed_at), sent_at: Timestamp(sent_at) };
            assert_eq!(floor(&[&stamp], &claims, Timestamp(500), Timestamp(1_000)), expected.map(Timestamp), "{case}");
        }
    }

    #[test]
    fn only_a_fresh_prompt_from_after_the_connection_needs_no_look() {
        let at = |seconds: i64| Timestamp(seconds * 1_000);
        let is_too_new = |sent, connected| is_too_new_to_have_run(at(sent), at(connected), at(100));
        assert!(is_too_new(99, 0) && is_too_new(101, 0));
        assert!(!is_too_new(80, 0) && !is_too_new(120, 0) && !is_too_new(99, 98));
    }
}
