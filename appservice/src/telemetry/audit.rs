//! Writes the ledger's audit records to standard output.

use std::io::{Write, stdout};

use tokio::task::spawn_blocking;

use super::Metrics;
use crate::ledger::{Durable, Ledger, audit, upkeep};

/// One replica writes for all. A record is deleted only after it has been written.
pub async fn write_out(ledger: &Ledger, metrics: &Metrics) -> anyhow::Result<()> {
    while ledger.leads() {
        let (ids, records): (Vec<_>, Vec<_>) = ledger.read(audit::unwritten()).await?.into_iter().unzip();
        if records.is_empty() {
            break;
        }
        print(&records, upkeep::probe(ledger).await?).await?;
        audit::delete(ledger, &ids).await?;
        records.iter().for_each(|record| metrics.count_audited(record));
    }
    Ok(())
}

/// No record may tell of a commit that a power cut could undo.
async fn print(records: &[String], _committed: Durable) -> anyhow::Result<()> {
    let lines = String::from_iter(records.iter().flat_map(|record| [record, "\n"]));
    // Whole lines are not held in a buffer.
    Ok(spawn_blocking(move || stdout().write_all(lines.as_bytes())).await??)
}
