//! Writes the ledger's audit records to standard output.

use std::io::{Write, stdout};

use tokio::task::spawn_blocking;

use super::Metrics;
use crate::ledger::Ledger;

/// One replica writes for all. A record is deleted only after it has been written.
pub async fn write_out(ledger: &Ledger, metrics: &Metrics) -> anyhow::Result<()> {
    while ledger.leads() {
        let records = ledger.unwritten_audit().await?;
        let Some((last, _)) = records.last() else { return Ok(()) };
        let lines: String = records.iter().flat_map(|(_, record)| [record, "\n"]).collect();
        // Whole lines are not held in a buffer.
        spawn_blocking(move || stdout().write_all(lines.as_bytes())).await??;
        ledger.audit_written(*last).await?;
        records.iter().for_each(|(_, record)| metrics.count_audited(record));
    }
    Ok(())
}
