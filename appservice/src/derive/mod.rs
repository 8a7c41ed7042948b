//! The second stage: envelopes are opened and become jobs. Rooms run side by side, each in order.

pub mod commit;
mod keys;
mod room_worker;
mod schedule;

use std::{collections::HashMap, num::NonZeroUsize, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use keys::News;
use lru::LruCache;
use room_worker::RoomWorker;
use schedule::{Ended, Schedule, Woken};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    homeserver::Homeserver,
    intake::Ciphertexts,
    ledger::Ledger,
    model::{RoomId, Timestamp, UserId},
    policy::Rules,
    readiness::Readiness,
    retry::RetryReason,
    sidecar::Sidecar,
};

const MAX_ROOMS_AT_ONCE: usize = 64;
/// Forgetting a room's opener costs at most one more try.
const MAX_OPENERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
const MAX_QUEUED_NEWS: usize = 1_024;

/// A run's room, the opener to try first next time, and how it ended.
type Ran = (RoomId, Option<UserId>, Ended);

pub struct Derivation {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub ciphertexts: Arc<Ciphertexts>,
    pub readiness: Arc<Readiness>,
}

struct Scheduler {
    stage: Arc<Derivation>,
    rooms: HashMap<RoomId, Schedule>,
    openers: LruCache<RoomId, UserId>,
    workers: JoinSet<Ran>,
}

/// Until `stop`.
pub async fn run(stage: Derivation, stop: CancellationToken) {
    let stage = Arc::new(stage);
    let (tell, mut news) = mpsc::channel(MAX_QUEUED_NEWS);
    let watcher = keys::watch(&stage, tell);
    let mut scheduler = Scheduler {
        stage: stage.clone(),
        rooms: HashMap::new(),
        openers: LruCache::sparse(MAX_OPENERS),
        workers: JoinSet::new(),
    };
    let schedule = async {
        loop {
            let next_due = scheduler.start_due_rooms();
            tokio::select! {
                rooms = stage.ledger.signals.rooms() => rooms.into_iter().for_each(|room| scheduler.room(room).nudge(clock::now())),
                Some(News { room, woken }) = news.recv() => scheduler.room(room).wake(woken, clock::now()),
                Some(Ok(ran)) = scheduler.workers.join_next() => scheduler.finish(ran),
                () = clock::sleep_until(next_due) => {}
                () = stop.cancelled() => return,
            }
        }
    };
    tokio::select! {
        () = watcher => {}
        () = schedule => {}
    }
}

impl Scheduler {
    fn room(&mut self, id: RoomId) -> &mut Schedule {
        self.rooms.entry(id).or_default()
    }

    /// Starts the rooms that have waited longest, and returns when the next one is due.
    fn start_due_rooms(&mut self) -> Option<Timestamp> {
        while self.workers.len() < MAX_ROOMS_AT_ONCE {
            let idle = self.rooms.iter_mut().filter(|(_, room)| !room.is_running);
            let (id, room) = idle.min_by_key(|(_, room)| room.due_at)?;
            if room.due_at > Some(clock::now()) {
                return room.due_at;
            }
            let woken = room.start();
            let mut worker = RoomWorker::new(self.stage.clone(), id.clone(), self.openers.get(id).cloned());
            self.workers.spawn(async move {
                let ran = AssertUnwindSafe(worker.run(&woken)).catch_unwind().await;
                let ran = ran.unwrap_or_else(|_| Err(RetryReason::panicked()));
                (worker.room, worker.opener, ran.map_err(|reason| (reason, woken)))
            });
        }
        None
    }

    fn finish(&mut self, (id, opener, ran): Ran) {
        let mut room = self.rooms.remove(&id).unwrap_or_default();
        if let Err((reason, _)) = &ran {
            tracing::warn!(room = %id, failures = room.failures, "envelopes are waiting: {reason}");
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
