//! The second stage: envelopes are opened and become jobs. Rooms run side by side, each in order.

mod keys;
mod lane;

use std::{
    collections::{HashMap, HashSet},
    num::NonZeroUsize,
    panic::AssertUnwindSafe,
    sync::Arc,
};

use futures_util::FutureExt;
use keys::News;
use lane::Lane;
use lru::LruCache;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    clock,
    context::{Context, Setback},
    model::{RoomId, Timestamp, UserId},
};

const MAX_LANES: usize = 64;
/// Forgetting a room's opener costs at most one more try.
const MAX_OPENERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// Past this, all of a room's envelopes are woken.
const MAX_WOKEN_SESSIONS: usize = 1_024;
const MAX_QUEUED_NEWS: usize = 1_024;

/// Which envelopes a landed key has made worth another try.
#[derive(Clone)]
enum Woken {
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
struct Room {
    due_at: Option<Timestamp>,
    /// Applied by the room's next run, so that a wake cannot be overwritten by the run that is under way.
    woken: Woken,
    is_running: bool,
    failures: u32,
}

/// A run's room, the opener to try first next time, and when the room is due again.
type Ran = (RoomId, Option<UserId>, Result<Option<Timestamp>, (Setback, Woken)>);

struct Scheduler {
    context: Arc<Context>,
    rooms: HashMap<RoomId, Room>,
    openers: LruCache<RoomId, UserId>,
    lanes: JoinSet<Ran>,
}

/// Until the service drains.
pub async fn run(context: Arc<Context>) {
    let (tell, mut news) = mpsc::channel(MAX_QUEUED_NEWS);
    let watcher = keys::watch(&context, tell);
    let mut scheduler = Scheduler {
        context: context.clone(),
        rooms: HashMap::new(),
        openers: LruCache::sparse(MAX_OPENERS),
        lanes: JoinSet::new(),
    };
    let schedule = async {
        loop {
            let next_due = scheduler.start_due_rooms();
            tokio::select! {
                rooms = context.ledger.signals.rooms() => rooms.into_iter().for_each(|room| scheduler.nudge(room)),
                Some(News { room, woken }) = news.recv() => scheduler.wake(room, woken),
                Some(Ok(ran)) = scheduler.lanes.join_next() => scheduler.finish(ran),
                () = clock::sleep_until(next_due) => {}
                () = context.draining.cancelled() => return,
            }
        }
    };
    tokio::select! {
        () = watcher => {}
        () = schedule => {}
    }
}

impl Scheduler {
    /// A new envelope does not cut short a room's backoff.
    fn nudge(&mut self, room: RoomId) {
        let room = self.rooms.entry(room).or_default();
        if room.failures == 0 || room.is_running {
            room.due_at = Some(clock::now());
        }
    }

    fn wake(&mut self, room: RoomId, woken: Woken) {
        let room = self.rooms.entry(room).or_default();
        room.due_at = Some(clock::now());
        room.woken.add(woken);
    }

    /// Starts the rooms that have waited longest, and returns when the next one is due.
    fn start_due_rooms(&mut self) -> Option<Timestamp> {
        while self.lanes.len() < MAX_LANES {
            let idle = self.rooms.iter_mut().filter(|(_, room)| !room.is_running);
            let (id, room) = idle.min_by_key(|(_, room)| room.due_at)?;
            if room.due_at > Some(clock::now()) {
                return room.due_at;
            }
            (room.is_running, room.due_at) = (true, None);
            let woken = std::mem::take(&mut room.woken);
            let mut lane = Lane::new(self.context.clone(), id.clone(), self.openers.get(id).cloned());
            self.lanes.spawn(async move {
                let ran = AssertUnwindSafe(lane.run(&woken)).catch_unwind().await;
                let ran = ran.unwrap_or_else(|_| Err(Setback::Waiting("the attempt panicked".into())));
                (lane.room, lane.opener, ran.map_err(|setback| (setback, woken)))
            });
        }
        None
    }

    fn finish(&mut self, (id, opener, ran): Ran) {
        let mut room = self.rooms.remove(&id).unwrap_or_default();
        room.is_running = false;
        let due_at = match ran {
            Ok(due_at) => {
                room.failures = 0;
                due_at
            }
            Err((setback, woken)) => {
                tracing::warn!(room = %id, failures = room.failures, "envelopes are waiting: {setback}");
                room.woken.add(woken);
                room.failures = room.failures.saturating_add(1);
                Some(clock::now() + setback.delay(room.failures - 1))
            }
        };
        room.due_at = room.due_at.into_iter().chain(due_at).min();
        if let Some(opener) = opener {
            self.openers.put(id.clone(), opener);
        }
        if room.due_at.is_some() {
            self.rooms.insert(id, room);
        }
    }
}
