//! Audit records. Each is stored by the commit that it describes, so a crash can repeat one but never lose it.

use super::{Ledger, Result, columns::Json, commit::Commit};
use crate::model::{Timestamp, audit::Record};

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
        let records = self.read(sql!("SELECT id, record FROM bridge_audit ORDER BY id LIMIT $1", BATCH)).await?;
        if !records.is_empty() {
            // No record may tell of a commit that a power cut could undo.
            self.database.sync().await;
        }
        Ok(records)
    }

    pub async fn audit_written(&self, up_to: i64) -> Result<()> {
        let mut commit = self.begin(Timestamp(0)).await?;
        commit.run(sql!("DELETE FROM bridge_audit WHERE id <= $1", up_to)).await?;
        commit.finish_lazily().await
    }
}
