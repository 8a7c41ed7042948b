//! Notices a ledger that was put back to an earlier state, before anything runs a second time.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lru::LruCache;
use uuid::Uuid;

use crate::{
    clock,
    homeserver::Homeserver,
    ledger::{Ledger, jobs, outbox, upkeep},
    model::{Timestamp, UserId, event::Event, limits::Conduct, room::RoomFacts},
    policy::{Rules, job::JobPlan, rollback},
    retry::RetryReason,
};

/// Far more calls than a failover loses the commits of.
const MAX_REMEMBERED_CALLS: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();

pub struct RollbackGuard {
    ledger: Arc<Ledger>,
    rules: Arc<Rules>,
    homeserver: Homeserver,
    /// The message IDs that this process has sent to agents. They show a lost commit before any room can.
    calls: Mutex<LruCache<Uuid, ()>>,
}

impl RollbackGuard {
    pub fn new(ledger: Arc<Ledger>, rules: Arc<Rules>, homeserver: Homeserver) -> Self {
        Self { ledger, rules, homeserver, calls: Mutex::new(LruCache::sparse(MAX_REMEMBERED_CALLS)) }
    }

    /// Fails if the message may have reached its agent in a lost past. With no `sent_at`, the room is always read.
    pub async fn check_call(
        &self,
        message: Uuid,
        sent_at: Option<Timestamp>,
        ghost: &UserId,
        room: &RoomFacts,
    ) -> Result<(), RetryReason> {
        let now = clock::now();
        let is_rolled_back = if self.calls().contains(&message) {
            self.declare(now).await?;
            true
        } else if sent_at.is_some_and(|at| rollback::is_too_new_to_have_run(at, self.ledger.connected_at(now), now)) {
            false
        } else {
            let ghosts = Vec::from_iter(room.ghosts.iter().map(|ghost| &ghost.ghost_mxid));
            self.check_events(&self.homeserver.room(&room.id, ghost).latest_from(&ghosts).await?.events()).await?
        };
        if is_rolled_back { Err(RetryReason::waiting_for("another look, after the ledger's rollback")) } else { Ok(()) }
    }

    /// Returns whether these events of a room have shown a rollback.
    pub async fn check_events(&self, events: &[Event]) -> Result<bool, RetryReason> {
        let own = events.iter().filter(|event| self.rules.namespace.contains(&event.sender));
        let stamps = Vec::from_iter(own.filter_map(|event| event.stamp.as_ref()));
        let claims = self.ledger.read(outbox::claims(&stamps).only_if(!stamps.is_empty())).await?;
        let now = clock::now();
        let Some(floor) = rollback::floor(&stamps, &claims, self.ledger.connected_at(now), now) else {
            return Ok(false);
        };
        self.declare(floor).await?;
        Ok(true)
    }

    pub fn note_call(&self, message: Uuid) {
        self.calls().put(message, ());
    }

    pub fn note_call_never_left(&self, message: Uuid) {
        self.calls().pop(&message);
    }

    async fn declare(&self, floor: Timestamp) -> Result<(), RetryReason> {
        let uncertain = set_floor(&self.ledger, &self.rules.conduct, floor, clock::now()).await?;
        tracing::error!(uncertain, "the ledger has been rolled back; nothing that was sent before now will start");
        Ok(())
    }

    fn calls(&self) -> MutexGuard<'_, LruCache<Uuid, ()>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Nothing sent up to `floor` starts any more. Returns how many jobs may have run without the ledger knowing.
pub async fn set_floor(
    ledger: &Ledger,
    conduct: &Conduct,
    floor: Timestamp,
    now: Timestamp,
) -> Result<usize, RetryReason> {
    let mut transaction = ledger.begin_exclusive(now).await?;
    let mut open = transaction.read(jobs::all_open(&ledger.key)).await?;
    open.retain(|snapshot| snapshot.job.mention.written_at() <= floor);
    let uncertain = open.iter().filter(|snapshot| snapshot.job.state.task().is_none()).count();
    upkeep::set_floor(&mut transaction, floor);
    transaction.apply(JobPlan::for_each(open, conduct, now, JobPlan::doubt_since_backup)?);
    transaction.commit().await?;
    Ok(uncertain)
}
