//! What is used of the global bound, of the budgets and of the rates.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use sotto_common::sql::Sql;
use tokio::time::Instant;

use super::{Ledger, Query, Result, Transaction, columns::Json};
use crate::model::{Timestamp, UserId, budget::Spent, event::Origin};

/// The global bound can be passed by what other replicas admit in this time, and by transactions that are under way.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// The live envelopes and jobs as this process last counted them, with its own changes since.
#[derive(Default)]
pub(super) struct SlotCount(Mutex<(i64, Option<Instant>)>);

impl SlotCount {
    pub fn add(&self, slots: i64) {
        self.lock().0 += slots;
    }

    fn lock(&self) -> MutexGuard<'_, (i64, Option<Instant>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Call it before a transaction that may admit something. It seldom has to read.
pub async fn refresh_count(ledger: &Ledger) -> Result<()> {
    if ledger.slots.lock().1.is_some_and(|counted_at| counted_at.elapsed() < RECOUNT_AFTER) {
        return Ok(());
    }
    let count = "SELECT (SELECT COUNT(*) FROM bridge_encrypted_intake WHERE terminal_reason IS NULL)
        + (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL)";
    let (used,) = ledger.read(Query::one(sql!(count))).await?;
    *ledger.slots.lock() = (used, Some(Instant::now()));
    Ok(())
}

pub fn used_in_all(transaction: &Transaction) -> i64 {
    transaction.ledger.slots.lock().0 + transaction.slots
}

/// What the event's room and its sender have used today.
pub fn budgets(Origin { room, sender, .. }: &Origin, now: Timestamp) -> Query<Vec<Spent>> {
    Query::all(sql!("SELECT * FROM bridge_budgets WHERE holder IN ($1, $2) AND day = $3", room, sender, now.day()))
}

pub(super) fn spend_budget(transaction: &mut Transaction, holder: &str, ghost: &UserId) {
    let spend = "INSERT INTO bridge_budgets VALUES ($1, $2, $3, 1)
        ON CONFLICT (holder, ghost_mxid, day) DO UPDATE SET used = bridge_budgets.used + 1";
    transaction.write(sql!(spend, holder, ghost, transaction.now.day()));
}

/// For [`Transaction::buckets`] to learn.
pub fn buckets(names: impl IntoIterator<Item = String>) -> Query<Vec<(String, i64)>> {
    let levels = "SELECT bucket, full_at FROM bridge_rate_limits WHERE bucket IN (SELECT value FROM json_each($1))";
    Query::all(sql!(levels, Json(Vec::from_iter(names))))
}

/// Another room may have drawn on a bucket since it was read, so what was spent is added to whatever it holds now.
pub(super) fn save_buckets(transaction: &mut Transaction) {
    let save = "INSERT INTO bridge_rate_limits SELECT column1, column2 FROM (VALUES {rows}) AS spent WHERE TRUE
        ON CONFLICT (bucket) DO UPDATE SET full_at = (
            SELECT CASE WHEN bridge_rate_limits.full_at + column3 > column2 THEN bridge_rate_limits.full_at + column3 ELSE column2 END
            FROM (VALUES {rows}) AS spent WHERE column1 = excluded.bucket)";
    let spent = std::mem::take(&mut transaction.buckets).into_spent();
    for save in Sql::batches(save, spent.map(|(name, level)| values![name, level.full_at, level.spent]).collect()) {
        transaction.write(save);
    }
}
