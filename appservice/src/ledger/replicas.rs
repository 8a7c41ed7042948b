//! Replicas on one PostgreSQL ledger wake one another, and free the leases of the dead.

use std::time::Duration;

use sotto_common::sql::{ALIVE, Presence, Sql};
use tokio::time::{Instant, sleep_until};

use super::{Ledger, Queue, Result, signals::Wakes};
use crate::model::Timestamp;

/// Catches a replica that came and went between two roll calls. It is also how long the others get to come
/// back after a restart of the server.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3);

impl Ledger {
    /// Whether this is the one replica that does what only one should.
    pub fn leads(&self) -> bool {
        let is_first = |presence: &Presence| presence.roll().borrow().alive.first() == Some(&self.database.process);
        self.database.presence().is_none_or(is_first)
    }

    pub fn is_alone(&self) -> bool {
        self.database.is_alone()
    }

    /// Passes on the others' wakes, and takes over from the dead. Never returns.
    pub async fn attend(&self) {
        let Some(presence) = self.database.presence() else { return std::future::pending().await };
        let (mut roll, mut announcements) = (presence.roll(), presence.announcements());
        let (mut before, mut sweep_at) = (roll.borrow_and_update().clone(), Instant::now() + SWEEP_INTERVAL);
        let mut may_have_missed_wakes = true;
        loop {
            if may_have_missed_wakes && let Ok(rooms) = self.rooms_with_envelopes().await {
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
        let mut commit = self.begin(Timestamp(0)).await?;
        for queue in Queue::ALL {
            let free = format!(
                "UPDATE {} SET lease_owner = NULL WHERE due_at IS NOT NULL AND lease_owner IS NOT NULL
                    AND lease_owner <> $1 AND lease_owner NOT IN ({alive})",
                queue.table()
            );
            if commit.run(sql!(free, self.database.process)).await? > 0 {
                commit.wakes.queue(queue);
            }
        }
        commit.finish().await
    }

    /// What a commit tells the other replicas, if it has woken anything.
    pub(super) fn announcement(&self, wakes: &Wakes) -> Option<Sql> {
        self.database.presence().filter(|_| wakes.concerns_others())?;
        serde_json::to_string(&(self.database.process, wakes)).ok().map(Presence::announce)
    }
}
