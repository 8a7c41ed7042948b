//! The second stage: envelopes are opened and become jobs. Rooms run side by side, each in order.

mod keys;
mod lane;
mod room;

use std::{collections::HashMap, num::NonZeroUsize, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use keys::News;
use lane::Lane;
use lru::LruCache;
use room::{Ended, Room, Woken};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    clock,
    context::{Context, Setback},
    model::{RoomId, Timestamp, UserId},
};

const MAX_LANES: usize = 64;
/// Forgetting a room's opener costs at most one more try.
const MAX_OPENERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const MAX_QUEUED_NEWS: usize = 1_024;

/// A run's room, the opener to try first next time, and how it ended.
type Ran = (RoomId, Option<UserId>, Ended);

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
                rooms = context.ledger.signals.rooms() => rooms.into_iter().for_each(|room| scheduler.room(room).nudge(clock::now())),
                Some(News { room, woken }) = news.recv() => scheduler.room(room).wake(woken, clock::now()),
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
    fn room(&mut self, id: RoomId) -> &mut Room {
        self.rooms.entry(id).or_default()
    }

    /// Starts the rooms that have waited longest, and returns when the next one is due.
    fn start_due_rooms(&mut self) -> Option<Timestamp> {
        while self.lanes.len() < MAX_LANES {
            let idle = self.rooms.iter_mut().filter(|(_, room)| !room.is_running);
            let (id, room) = idle.min_by_key(|(_, room)| room.due_at)?;
            if room.due_at > Some(clock::now()) {
                return room.due_at;
            }
            let woken = room.start();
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
        if let Err((setback, _)) = &ran {
            tracing::warn!(room = %id, failures = room.failures, "envelopes are waiting: {setback}");
        }
        room.finish(ran, clock::now());
        if let Some(opener) = opener {
            self.openers.put(id.clone(), opener);
        }
        if room.due_at.is_some() {
            self.rooms.insert(id, room);
        }
    }
}
