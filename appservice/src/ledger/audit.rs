//! Audit records. Each is stored by the commit that it describes, so a crash can repeat one but never lose it.

use super::{Ledger, Result, columns::Json, commit::Commit};
use crate::model::audit::Record;

const BATCH: i64 = 512;

impl Commit<'_> {
    pub async fn audit(&mut self, record: Record) -> Result<()> {
        self.wakes.audit = true;
        self.run(sql!("INSERT INTO bridge_audit (record) VALUES ($1)", Json(record))).await.map(drop)
    }
}

impl Ledger {
    /// The oldest records that have not been written out, as JSON, each with its number.
    pub async fn unwritten_audit(&self) -> Result<Vec<(i64, String)>> {
        self.read(sql!("SELECT id, record FROM bridge_audit ORDER BY id LIMIT $1", BATCH)).await
    }

    pub async fn audit_written(&self, up_to: i64) -> Result<()> {
        self.write(sql!("DELETE FROM bridge_audit WHERE id <= $1", up_to)).await.map(drop)
    }
}
