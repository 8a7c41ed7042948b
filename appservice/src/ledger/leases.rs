//! The work queues, and the leases that fence their workers.

use std::{collections::HashSet, sync::atomic::Ordering, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Error, Ledger, Result, commit::Commit};
use crate::model::Timestamp;

const AFTER_A_LOCKED_ROW: Duration = Duration::from_millis(10);
const LONGEST_WAIT_WITH_A_CONTROL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Queue {
    Memberships,
    CancelRequests,
    Jobs,
    Outbox,
}

impl Queue {
    pub const ALL: [Self; 4] = [Self::Memberships, Self::CancelRequests, Self::Jobs, Self::Outbox];

    pub fn table(self) -> &'static str {
        match self {
            Self::Memberships => "bridge_memberships",
            Self::CancelRequests => "bridge_cancel_requests",
            Self::Jobs => "bridge_delegations",
            Self::Outbox => "bridge_outbox",
        }
    }

    /// What else must hold for a due row `q` to be claimed.
    fn is_next(self) -> &'static str {
        match self {
            Self::Memberships | Self::CancelRequests | Self::Jobs => "TRUE",
            Self::Outbox => super::outbox::IS_NEXT,
        }
    }
}

/// The right to advance one row. Every write checks it, so a worker that was replaced can change nothing.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub(super) queue: Queue,
    pub id: i64,
    pub(super) generation: i64,
    /// Attempts in a row that ended in a postponement.
    pub failures: u32,
}

#[derive(Debug)]
pub struct Leased<W> {
    pub lease: Lease,
    pub work: W,
}

pub struct Claimed<W> {
    pub leased: Vec<Leased<W>>,
    pub next_due: Option<Timestamp>,
}

/// What a row of a queue is read as.
pub trait Work: Sized + Send + 'static {
    const QUEUE: Queue;

    /// Reads the row, inside the commit that leases it.
    fn load(commit: &mut Commit<'_>, lease: Lease) -> impl Future<Output = Result<Self>> + Send;
}

impl Ledger {
    /// Leases up to `most` due rows, oldest first.
    pub async fn claim<W: Work>(&self, most: usize, now: Timestamp) -> Result<Claimed<W>> {
        let (table, is_next) = (W::QUEUE.table(), W::QUEUE.is_next());
        let mut commit = self.commit_in(self.database.begin().await?, now);
        let waiting = format!(
            "SELECT id, due_at FROM {table} q
            WHERE due_at IS NOT NULL AND lease_owner IS NULL AND {is_next} ORDER BY due_at, id LIMIT $1"
        );
        let waiting: Vec<(i64, Timestamp)> = commit.all(sql!(waiting, most as i64 + 1)).await?;
        let lock = if self.database.is_shared() { "FOR UPDATE SKIP LOCKED" } else { "" };
        let mut claimed = Claimed { leased: Vec::new(), next_due: None };
        for (id, due_at) in waiting {
            if due_at > now || claimed.leased.len() == most {
                claimed.next_due = claimed.next_due.into_iter().chain([due_at]).min();
                break;
            }
            let generation = self.generations.fetch_add(1, Ordering::Relaxed);
            let take = format!(
                "UPDATE {table} SET lease_owner = $1, lease_generation = $2
                WHERE id = (SELECT id FROM {table} WHERE id = $3 AND lease_owner IS NULL AND due_at <= $4 {lock})
                RETURNING failures"
            );
            let Some((failures,)) = commit.optional(sql!(take, self.database.process, generation, id, now)).await?
            else {
                // Another replica is at the row, and may leave it waiting.
                claimed.next_due = Some(now + AFTER_A_LOCKED_ROW);
                continue;
            };
            let lease = Lease { queue: W::QUEUE, id, generation, failures };
            claimed.leased.push(Leased { work: W::load(&mut commit, lease).await?, lease });
        }
        // A message is sent on the strength of its claim. Every other worker commits again before it acts.
        let is_final_word = W::QUEUE == Queue::Outbox && !claimed.leased.is_empty();
        if is_final_word { commit.finish().await } else { commit.finish_tentatively().await }.map(|()| claimed)
    }

    /// Gives a row back after a failed attempt, to be claimed again at `until`, or by [`Self::retry_now`].
    pub async fn postpone(
        &self,
        lease: Lease,
        until: Timestamp,
        may_be_hurried: bool,
        setback: &str,
        now: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(now).await?;
        // A cancel must not wait out the backoff of the polls that failed before it.
        let is_overtaken = lease.queue == Queue::Jobs && commit.has_pending_control(lease.id).await?;
        let until = if is_overtaken { until.min(now + LONGEST_WAIT_WITH_A_CONTROL) } else { until };
        commit.release(lease, Some(until), lease.failures.saturating_add(1)).await?;
        let mark = format!("UPDATE {} SET may_be_hurried = $2, setback = $3 WHERE id = $1", lease.queue.table());
        commit.run(sql!(mark, lease.id, may_be_hurried, setback.replace(char::is_control, " "))).await?;
        commit.finish().await
    }

    /// Gives back this process's leases that no `running` worker holds, after a commit whose result is unknown.
    pub async fn release_abandoned(&self, queue: Queue, running: &HashSet<i64>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        let table = queue.table();
        let held = format!("SELECT id FROM {table} WHERE due_at IS NOT NULL AND lease_owner = $1");
        for (id,) in commit.all::<(i64,)>(sql!(held, self.database.process)).await? {
            if !running.contains(&id) {
                commit.run(sql!(format!("UPDATE {table} SET lease_owner = NULL WHERE id = $1"), id)).await?;
            }
        }
        commit.finish().await
    }

    /// Makes postponed work due, because what it waited for is back.
    pub async fn retry_now(&self, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        for queue in Queue::ALL {
            let hurry = format!(
                "UPDATE {} SET due_at = $1 WHERE due_at > $1 AND failures > 0 AND may_be_hurried = 1",
                queue.table()
            );
            commit.run(sql!(hurry, now)).await?;
            commit.wakes.queue(queue);
        }
        commit.finish().await
    }
}

impl Commit<'_> {
    /// Fails unless `lease` still holds. Commits run alone, so it then holds until this one ends.
    pub fn fence(&mut self, lease: Lease) -> impl Future<Output = Result<()>> {
        let table = lease.queue.table();
        let holds = format!("SELECT id FROM {table} WHERE id = $1 AND lease_owner = $2 AND lease_generation = $3");
        let holds = sql!(holds, lease.id, self.ledger.database.process, lease.generation);
        async { self.optional::<(i64,)>(holds).await?.map(drop).ok_or(Error::Fenced) }
    }

    /// Ends `lease`, failing unless it still holds. With no `due_at` the row leaves its queue.
    pub async fn release(&mut self, lease: Lease, due_at: Option<Timestamp>, failures: u32) -> Result<()> {
        let release = format!(
            "UPDATE {} SET lease_owner = NULL, due_at = $4, failures = $5
             WHERE id = $1 AND lease_owner = $2 AND lease_generation = $3",
            lease.queue.table()
        );
        let (owner, failures) = (self.ledger.database.process, i64::from(failures));
        let changed = self.run(sql!(release, lease.id, owner, lease.generation, due_at, failures)).await?;
        if let Some(due_at) = due_at {
            self.wakes.queue_at(lease.queue, due_at);
        }
        if changed == 1 { Ok(()) } else { Err(Error::Fenced) }
    }
}
