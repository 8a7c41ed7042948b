//! The work queues, and the leases that fence their workers.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use sotto_common::sql::{Durability, Row};

use super::{
    ContentKey, Error, Ledger, Query, Result, Transaction,
    columns::{Json, parsed},
    history, outbox,
};
use crate::{
    model::{
        Timestamp,
        retries::{Cause, Retries},
    },
    policy::fairness::{Class, Share},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Queue {
    Memberships,
    CancelRequests,
    HistoryRequests,
    Jobs,
    Outbox,
}

impl Queue {
    pub const ALL: [Self; 5] =
        [Self::Memberships, Self::CancelRequests, Self::HistoryRequests, Self::Jobs, Self::Outbox];

    pub fn table(self) -> &'static str {
        match self {
            Self::Memberships => "bridge_memberships",
            Self::CancelRequests => "bridge_cancel_requests",
            Self::HistoryRequests => "bridge_history_requests",
            Self::Jobs => "bridge_delegations",
            Self::Outbox => "bridge_outbox",
        }
    }

    /// What must hold of a due row `q` for it to be claimed.
    fn is_next(self) -> &'static str {
        match self {
            Self::Outbox => outbox::IS_NEXT,
            Self::HistoryRequests => history::IS_NEXT,
            _ => "TRUE",
        }
    }

    /// The columns that say whose work a row `q` is.
    fn share(self) -> &'static str {
        match self {
            Self::Memberships => "ghost_mxid AS ghost, 'ordinary' AS class",
            Self::CancelRequests | Self::HistoryRequests => "sender_mxid AS ghost, 'ordinary' AS class",
            Self::Jobs => {
                "ghost_mxid AS ghost, CASE WHEN EXISTS (SELECT 1 FROM bridge_delegation_controls
                    WHERE job_id = q.id AND kind = 'cancel' AND state = 'pending') THEN 'cancel' ELSE 'ordinary' END AS class"
            }
            // A ghost's sealed messages have a share of their own, so that a frozen sidecar stops none of its others.
            Self::Outbox => {
                "ghost_mxid || COALESCE((SELECT ' sealed' FROM bridge_rooms WHERE room_id = q.room_id AND encrypted_since IS NOT NULL), '') AS ghost,
                 COALESCE((SELECT 'sealed' FROM bridge_rooms WHERE room_id = q.room_id AND encrypted_since IS NOT NULL), 'ordinary') AS class"
            }
        }
    }
}

/// The right to advance one row. Every write checks it, so a worker that was replaced can change nothing.
#[derive(Clone, Debug)]
pub struct Lease {
    queue: Queue,
    pub id: i64,
    pub(super) token: i64,
    pub retries: Retries,
}

impl Lease {
    /// With one more failure counted.
    pub fn after(&self, cause: Cause) -> Self {
        Self { retries: self.retries.with_one_more(cause), ..self.clone() }
    }
}

#[derive(Debug)]
pub struct Leased<W> {
    pub lease: Lease,
    pub work: W,
}

/// What the rows of a queue are read as.
pub trait Work: Sized + Send + 'static {
    type Row: Row + Send;

    const QUEUE: Queue;
    /// Of the claim.
    const DURABILITY: Durability = Durability::Lazy;
    const ALSO_SET: &str = "";
    const ALSO_RETURN: &str = "";

    fn from_row(row: Self::Row, key: &ContentKey) -> Option<Self>;
}

/// A row that has no lease.
pub struct Waiting {
    pub id: i64,
    pub due_at: Timestamp,
    pub share: Share,
}

#[derive(Deserialize)]
struct LeaseRow {
    id: i64,
    retries: Option<String>,
}

impl Ledger {
    /// The first `most` rows by their time, leaving out the classes and the groups that are `saturated`.
    pub async fn waiting(&self, queue: Queue, saturated: &[&str], most: usize) -> Result<Vec<Waiting>> {
        let (table, share, is_next) = (queue.table(), queue.share(), queue.is_next());
        let full = "(SELECT value FROM json_each($1))";
        let waiting = format!(
            "SELECT * FROM (SELECT id, due_at, room_id, {share} FROM {table} q
                WHERE due_at IS NOT NULL AND lease_owner IS NULL AND {is_next}) AS waiting
             WHERE class NOT IN {full}
             AND (ghost NOT IN {full} AND room_id NOT IN {full} AND ghost || ' ' || room_id NOT IN {full} OR class = 'cancel')
             ORDER BY due_at, id LIMIT $2"
        );
        let rows: Vec<(i64, Timestamp, String, String, Class)> =
            self.read(Query::readable(sql!(waiting, Json(saturated), most as i64))).await?;
        let waiting = |(id, due_at, room, ghost, class)| Waiting { id, due_at, share: Share { ghost, room, class } };
        Ok(rows.into_iter().map(waiting).collect())
    }

    /// Leases those of the rows that are still due and free. One that cannot be read comes with no work.
    pub async fn claim<W: Work>(&self, ids: &[i64], now: Timestamp) -> Result<Vec<Leased<Option<W>>>> {
        let (table, is_next) = (W::QUEUE.table(), W::QUEUE.is_next());
        // It finds its own leases again, in case it is run twice.
        let claim = format!(
            "UPDATE {table} SET lease_owner = $1, lease_token = $2{} WHERE id IN (
                 SELECT id FROM {table} q WHERE id IN (SELECT CAST(value AS BIGINT) FROM json_each($3)) AND due_at <= $4
                 AND (lease_owner IS NULL OR lease_owner = $1 AND lease_token = $2) AND {is_next} FOR UPDATE SKIP LOCKED
             ) RETURNING *{}",
            W::ALSO_SET,
            W::ALSO_RETURN,
        );
        let token = self.lease_tokens.fetch_add(1, Ordering::Relaxed);
        let rows =
            self.database.execute(sql!(claim, self.database.process, token, Json(ids), now), W::DURABILITY).await?;
        let leased = |(LeaseRow { id, retries }, row): (LeaseRow, Option<W::Row>)| Leased {
            lease: Lease { queue: W::QUEUE, id, token, retries: parsed(retries).unwrap_or_default() },
            work: row.and_then(|row| W::from_row(row, &self.key)),
        };
        let mut claimed = Vec::from_iter(rows.read_with_keys()?.into_iter().map(leased));
        claimed.sort_by_key(|claimed| ids.iter().position(|id| *id == claimed.lease.id));
        Ok(claimed)
    }

    /// Gives a row back after a failed attempt. If it `may_be_hurried`, [`Self::retry_now`] makes it due sooner.
    pub async fn postpone(&self, lease: &Lease, until: Timestamp, may_be_hurried: bool, reason: &str) -> Result<()> {
        let postpone = format!(
            "UPDATE {} SET lease_owner = NULL, due_at = $4, failures = $5, retries = $6, may_be_hurried = $7, retry_reason = $8
             WHERE id = $1 AND lease_owner = $2 AND lease_token = $3",
            lease.queue.table()
        );
        let mut transaction = self.begin(&[], until).await?;
        transaction.write(sql!(
            postpone,
            lease.id,
            self.database.process,
            lease.token,
            until,
            i64::from(lease.retries.total()),
            Json(&lease.retries),
            may_be_hurried,
            reason.replace(char::is_control, " "),
        ));
        transaction.wakes.queue_at(lease.queue, until);
        transaction.commit().await
    }

    /// Makes these rows due, and gives back this process's leases of them.
    pub async fn release(&self, queue: Queue, ids: &[i64], now: Timestamp) -> Result<()> {
        let release = format!(
            "UPDATE {} SET lease_owner = NULL, due_at = CASE WHEN due_at < $3 THEN due_at ELSE $3 END
             WHERE id IN (SELECT CAST(value AS BIGINT) FROM json_each($2)) AND due_at IS NOT NULL
             AND COALESCE(lease_owner, $1) = $1",
            queue.table()
        );
        self.write(sql!(release, self.database.process, Json(ids), now), Durability::Lazy).await?;
        Ok(())
    }

    /// The rows that this process has leased, for after a commit whose result is unknown.
    pub async fn leased(&self, queue: Queue) -> Result<Vec<i64>> {
        let leased = format!("SELECT id FROM {} WHERE due_at IS NOT NULL AND lease_owner = $1", queue.table());
        let leased = self.read(Query::all(sql!(leased, self.database.process))).await?;
        Ok(leased.into_iter().map(|(id,)| id).collect())
    }

    /// Makes postponed work due, because what it waited for is back.
    pub async fn retry_now(&self, now: Timestamp) -> Result<()> {
        let mut transaction = self.begin_exclusive(now).await?;
        for queue in Queue::ALL {
            let hurry = "SET due_at = $1 WHERE due_at > $1 AND failures > 0 AND may_be_hurried = 1";
            transaction.write(sql!(format!("UPDATE {} {hurry}", queue.table()), now));
            transaction.wakes.queue(queue);
        }
        transaction.commit().await?;
        Ok(())
    }
}

impl Transaction<'_> {
    /// Reads `query`, and fails unless `lease` still holds. It then holds until this transaction ends.
    pub async fn read_under<T: 'static>(&mut self, lease: &Lease, query: Query<T>) -> Result<T> {
        let holds = "WHERE id = $1 AND lease_owner = $2 AND lease_token = $3 FOR UPDATE";
        let holds = format!("SELECT id FROM {} {holds}", lease.queue.table());
        let holds = Query::<Option<(i64,)>>::optional(sql!(holds, lease.id, self.ledger.database.process, lease.token));
        let (held, read) = self.read((holds, query)).await?;
        held.map(|_| read).ok_or(Error::LeaseLost)
    }
}
