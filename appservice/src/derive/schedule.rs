//! When one room's envelopes are next tried.

use std::collections::HashSet;

use crate::{model::Timestamp, retry::RetryReason};

/// Past this, all of a room's envelopes are woken.
const MAX_WOKEN_SESSIONS: usize = 1_024;

/// When a run's room is due again, or what got in the way and the wakes that it may not have applied.
pub type Ended = Result<Option<Timestamp>, (RetryReason, Woken)>;

/// Which envelopes a landed key has made worth another try.
#[derive(Clone)]
pub enum Woken {
    Sessions(HashSet<String>),
    All,
}

impl Default for Woken {
    fn default() -> Self {
        Self::Sessions(HashSet::new())
    }
}

impl Woken {
    fn add(&mut self, more: Self) {
        match (&mut *self, more) {
            (Self::Sessions(sessions), Self::Sessions(more)) if sessions.len() < MAX_WOKEN_SESSIONS => {
                sessions.extend(more)
            }
            _ => *self = Self::All,
        }
    }
}

/// A room that has live envelopes, so the global capacity bounds how many there are.
#[derive(Default)]
pub struct Schedule {
    pub due_at: Option<Timestamp>,
    /// Applied by the room's next run, so that a wake cannot be overwritten by the run that is under way.
    woken: Woken,
    pub is_running: bool,
    /// An envelope has come since the latest run began.
    has_more: bool,
    pub failures: u32,
}

impl Schedule {
    /// A new envelope does not cut short a backoff, even that of a run which has yet to fail.
    pub fn nudge(&mut self, now: Timestamp) {
        self.has_more = true;
        if self.failures == 0 && !self.is_running {
            self.due_at = Some(now);
        }
    }

    /// What the room waited for may be there now, so its backoff starts again.
    pub fn wake(&mut self, woken: Woken, now: Timestamp) {
        (self.due_at, self.failures) = (Some(now), 0);
        self.woken.add(woken);
    }

    pub fn start(&mut self) -> Woken {
        (self.is_running, self.has_more, self.due_at) = (true, false, None);
        std::mem::take(&mut self.woken)
    }

    pub fn finish(&mut self, ended: Ended, now: Timestamp) {
        self.is_running = false;
        let due_at = match ended {
            Ok(due_at) => {
                self.failures = 0;
                if self.has_more { Some(now) } else { due_at }
            }
            Err((reason, woken)) => {
                self.woken.add(woken);
                self.failures = self.failures.saturating_add(1);
                Some(now + reason.delay(self.failures - 1))
            }
        };
        self.due_at = self.due_at.into_iter().chain(due_at).min();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(0);

    fn fail(room: &mut Schedule, meanwhile: impl FnOnce(&mut Schedule)) -> Option<i64> {
        let woken = room.start();
        meanwhile(room);
        room.finish(Err((RetryReason::waiting_for("a test"), woken)), NOW);
        room.due_at.map(|due_at| due_at.0)
    }

    #[test]
    fn new_envelopes_never_hurry_a_room_that_is_failing() {
        let mut room = Schedule::default();
        assert_eq!([(); 3].map(|()| fail(&mut room, |room| room.nudge(NOW))), [100, 200, 400].map(Some));
        room.nudge(NOW);
        assert_eq!(room.due_at, Some(Timestamp(400)));
    }

    #[test]
    fn a_wake_ends_the_backoff_even_during_a_run() {
        let mut room = Schedule { failures: 20, ..Schedule::default() };
        assert_eq!(fail(&mut room, |room| room.wake(Woken::All, NOW)), Some(0));
        assert_eq!(fail(&mut room, |_| ()), Some(200));
    }

    #[test]
    fn an_envelope_that_comes_during_a_run_gets_the_next() {
        let mut room = Schedule::default();
        for (has_come, due_at) in [(true, Some(NOW)), (false, None)] {
            room.start();
            if has_come {
                room.nudge(NOW);
            }
            room.finish(Ok(None), NOW);
            assert_eq!(room.due_at, due_at);
        }
    }
}
