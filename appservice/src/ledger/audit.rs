//! Audit records. Each is stored by the commit that it describes, so a crash can repeat one but never lose it.

use sotto_common::sql::Durability;

use super::{Ledger, Query, Result, Transaction, columns::Json};
use crate::model::audit::Record;

const BATCH: i64 = 512;

pub(super) fn insert(transaction: &mut Transaction, record: Record) {
    transaction.wakes.audit = true;
    transaction.write(sql!("INSERT INTO bridge_audit (record) VALUES ($1)", Json(record)));
}

/// The oldest records that have not been written out, as JSON, each with its number.
pub fn unwritten() -> Query<Vec<(i64, String)>> {
    Query::all(sql!("SELECT id, record FROM bridge_audit ORDER BY id LIMIT $1", BATCH))
}

/// By their numbers, not up to one: a record with a lower number may have been committed since they were read.
pub async fn delete(ledger: &Ledger, ids: &[i64]) -> Result<()> {
    let delete = "DELETE FROM bridge_audit WHERE id IN (SELECT CAST(value AS BIGINT) FROM json_each($1))";
    ledger.write(sql!(delete, Json(ids)), Durability::Lazy).await?;
    Ok(())
}
