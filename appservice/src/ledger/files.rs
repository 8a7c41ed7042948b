//! The files of unsent messages. Each piece is a commit of its own, so a large file holds no lock and fits a slow link.

use sotto_common::sql::Durability;

use super::{Error, Lease, Ledger, Query, Result, Transaction, content_key::Column};
use crate::model::Private;

const CHUNK_BYTES: usize = 192 << 10;

/// Stores it for the message that will have `marker`, under the lease of its job.
pub async fn store(ledger: &Ledger, job: &Lease, marker: &str, bytes: &Private<Vec<u8>>) -> Result<()> {
    let store = "INSERT INTO bridge_file_chunks SELECT $1, $2, id, $3 FROM bridge_delegations
        WHERE id = $4 AND lease_owner = $5 AND lease_token = $6
        ON CONFLICT (marker, place) DO UPDATE SET content = excluded.content RETURNING place";
    for (place, chunk) in (0..).zip(bytes.0.chunks(CHUNK_BYTES)) {
        let store = sql!(
            store,
            marker,
            place as i64,
            ledger.key.encrypt(&Column::FILE_CHUNK.of(marker, place), chunk.into()),
            job.id,
            ledger.database.process,
            job.token
        );
        if ledger.write(store, Durability::Lazy).await? == 0 {
            return Err(Error::LeaseLost);
        }
    }
    Ok(())
}

/// `None` if it is not whole.
pub async fn load(ledger: &Ledger, marker: &str, size: usize) -> Result<Option<Private<Vec<u8>>>> {
    let mut bytes = Vec::with_capacity(size);
    let mut place = 0_i64;
    while bytes.len() < size {
        let chunk = sql!("SELECT content FROM bridge_file_chunks WHERE marker = $1 AND place = $2", marker, place);
        let chunk: Option<(String,)> = ledger.read(Query::optional(chunk)).await?;
        match chunk.and_then(|(chunk,)| ledger.key.decrypt(&Column::FILE_CHUNK.of(marker, place), &chunk)) {
            Some(chunk) => bytes.extend(chunk),
            None => return Ok(None),
        }
        place += 1;
    }
    Ok((bytes.len() == size).then_some(Private(bytes)))
}

pub(super) fn delete_of_job(transaction: &mut Transaction, job: i64) {
    transaction.write(sql!("DELETE FROM bridge_file_chunks WHERE job_id = $1", job));
    transaction.wakes.scrub = true;
}
