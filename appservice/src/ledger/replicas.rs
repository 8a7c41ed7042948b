//! Replicas on one PostgreSQL ledger wake one another, and free the leases of the dead.

use std::time::Duration;

use sotto_common::sql::{ALIVE, Liveness, Sql};
use tokio::time::{Instant, sleep_until};

use super::{Ledger, Query, Queue, Result, envelopes, signals::Wakes};
use crate::model::Timestamp;

/// Catches a replica that came and went between two roll calls. It is also how long the others get to come
/// back after a restart of the server.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3);
/// A commit whose connection broke may land after its wake, which leaves its envelopes and audit records unnoticed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(20);

impl Ledger {
    /// Whether this is the one replica that does what only one should.
    pub fn leads(&self) -> bool {
        let is_first = |liveness: &Liveness| liveness.roll().borrow().alive.first() == Some(&self.database.process);
        self.database.liveness().is_none_or(is_first)
    }

    pub fn is_alone(&self) -> bool {
        self.database.is_alone()
    }

    /// Since when this process has had its ledger without a break.
    pub fn connected_at(&self, now: Timestamp) -> Timestamp {
        now - self.database.connected_for()
    }

    /// Resolves the next time that this process loses its ledger.
    pub async fn disconnection(&self) {
        match self.database.liveness() {
            Some(liveness) => liveness.next_absence().await,
            None => std::future::pending().await,
        }
    }

    /// Passes on the others' wakes, and takes over from the dead. Never returns.
    pub async fn attend(&self) {
        let Some(liveness) = self.database.liveness() else { return std::future::pending().await };
        let (mut roll, mut announcements) = (liveness.roll(), liveness.announcements());
        let (mut before, mut sweep_at) = (roll.borrow_and_update().clone(), Instant::now() + SWEEP_INTERVAL);
        let mut may_have_missed_wakes = true;
        let mut recheck_at = Instant::now() + RECHECK_INTERVAL;
        loop {
            if may_have_missed_wakes && let Ok(rooms) = self.read(envelopes::rooms_with_live()).await {
                // The dead have also left envelopes and audit records behind.
                self.signals.raise(Wakes::everything(rooms));
                may_have_missed_wakes = false;
            }
            tokio::select! {
                heard = announcements.recv() => match heard.map(|news| serde_json::from_str::<(i64, Wakes)>(&news)) {
                    Ok(Ok((sender, _))) if sender == self.database.process => {}
                    Ok(Ok((_, wakes))) => self.signals.raise(wakes),
                    _ => may_have_missed_wakes = true,
                },
                _ = roll.changed() => {
                    let now = roll.borrow().clone();
                    if now.absences > before.absences || before.alive.is_empty() {
                        sweep_at = Instant::now() + SWEEP_INTERVAL;
                    } else if !before.alive.is_subset(&now.alive) {
                        sweep_at = Instant::now();
                    }
                    (may_have_missed_wakes, before) = (!now.alive.is_empty(), now);
                }
                () = sleep_until(recheck_at) => {
                    recheck_at = Instant::now() + RECHECK_INTERVAL;
                    if let Ok(rooms) = self.read(envelopes::rooms_with_live()).await {
                        self.signals.raise(Wakes::rooms_and_audit(rooms));
                    }
                }
                () = sleep_until(sweep_at), if !before.alive.is_empty() => {
                    sweep_at = Instant::now() + SWEEP_INTERVAL;
                    if let Err(error) = self.free_orphaned_leases().await {
                        tracing::error!("{error}");
                    }
                }
            }
        }
    }

    /// Frees the work of every owner that is not alive. On SQLite that is every other owner.
    pub(super) async fn free_orphaned_leases(&self) -> Result<()> {
        let alive = if self.database.is_shared() { ALIVE } else { "SELECT 0" };
        let is_orphan = format!(
            "due_at IS NOT NULL AND lease_owner IS NOT NULL AND lease_owner <> $1 AND lease_owner NOT IN ({alive})"
        );
        let orphans = Queue::ALL.map(|queue| format!("SELECT 1 FROM {} WHERE {is_orphan}", queue.table()));
        let any = sql!(orphans.join(" UNION ALL ") + " LIMIT 1", self.database.process);
        if self.read(Query::<Option<(i64,)>>::optional(any)).await?.is_none() {
            return Ok(());
        }
        let mut transaction = self.begin_exclusive(Timestamp(0)).await?;
        for queue in Queue::ALL {
            let free = format!("UPDATE {} SET lease_owner = NULL WHERE {is_orphan}", queue.table());
            transaction.write(sql!(free, self.database.process));
            transaction.wakes.queue(queue);
        }
        transaction.commit().await?;
        Ok(())
    }

    /// What a commit tells the other replicas, if it has woken anything.
    pub(super) fn announcement(&self, wakes: &Wakes) -> Option<Sql> {
        self.database.liveness().filter(|_| wakes.concerns_others())?;
        serde_json::to_string(&(self.database.process, wakes)).ok().map(Liveness::announce)
    }
}
