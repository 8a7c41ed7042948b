//! Which key the ledger's content is under, and the move from one to the next.

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use sotto_common::{
    key_file::KeyFile,
    sql::{Database, Durability, Locks, Transaction},
};

use super::{
    Ledger,
    content_key::{Column, ContentKey},
};

/// Compares the key's file with the ledger. Content that version 0.1.0 has stored is encrypted here.
pub(super) async fn unlock(database: &Database, file: &KeyFile) -> Result<ContentKey> {
    let mut transaction = database.begin(Locks::Everything, Durability::Durable).await?;
    let stored: Option<String> =
        transaction.all(sql!("SELECT key_name FROM bridge_ledger")).await?.pop().and_then(|(name,)| name);
    let read = |file: &KeyFile| file.read()?.as_ref().map(ContentKey::new).transpose();
    if read(&file.next())?.is_some_and(|next| Some(next.name) == stored) {
        file.advance()?;
    }
    let key = match (read(file)?, &stored) {
        (Some(key), Some(name)) => {
            ensure!(
                key.name == *name,
                "{file} is not the key that the ledger's content is encrypted under. Copy ledger.key from another \
                 replica, or from the time of the backup. If that key is lost, stop every replica and delete this \
                 one, which ends the jobs in flight"
            );
            transaction.commit().await?;
            return Ok(key);
        }
        (None, Some(_)) => {
            ensure!(database.is_alone(), "{file} is missing; copy ledger.key from a replica that is running");
            tracing::warn!("{file} was missing, so the jobs in flight are lost and their askers will be told");
            ContentKey::new(&file.read_or_create()?)?
        }
        (_, None) => {
            let key = ContentKey::new(&file.read_or_create()?)?;
            reencrypt(&mut transaction, None, &key).await?;
            key
        }
    };
    transaction.run(sql!("UPDATE bridge_ledger SET key_name = $1", key.name)).await?;
    transaction.commit().await?;
    let has_been_used = !database.read::<(i64,)>(sql!("SELECT 1 FROM bridge_ghosts LIMIT 1")).await?.is_empty();
    if stored.is_none() && has_been_used {
        database.rewrite(&Column::ALL.map(|column| column.table)).await?;
    }
    Ok(key)
}

impl Ledger {
    /// The old key is not kept, so nothing opens what old logs and backups hold.
    pub async fn rotate_key(self, file: &KeyFile) -> Result<()> {
        ensure!(self.is_alone(), "another sotto is using this ledger; stop every replica first");
        let next = ContentKey::new(&file.next().read_or_create()?)?;
        let mut transaction = self.database.begin(Locks::Everything, Durability::Durable).await?;
        reencrypt(&mut transaction, Some(&self.key), &next).await?;
        transaction.run(sql!("UPDATE bridge_ledger SET key_name = $1", next.name)).await?;
        transaction.commit().await?;
        sotto_common::fail_point("ledger_key_committed_pre_rename").await;
        self.close().await;
        file.advance()
    }
}

/// With no `old` key, the content is plaintext. One value at a time, since a file may be megabytes.
async fn reencrypt(transaction: &mut Transaction<'_>, old: Option<&ContentKey>, new: &ContentKey) -> Result<()> {
    for column @ Column { table, name, row: [first, second] } in Column::ALL {
        let second = format!("CAST({second} AS TEXT)");
        let rows = format!("SELECT {first}, {second} FROM {table} WHERE {name} IS NOT NULL");
        let of_row = format!("WHERE {first} = $1 AND {second} = $2");
        for (first, second) in transaction.all::<(String, String)>(sql!(rows)).await? {
            let cell = column.of(&first, &second);
            let read = sql!(format!("SELECT {name} FROM {table} {of_row}"), first, second);
            let plain = transaction.all::<(String,)>(read).await?.pop().and_then(|(stored,)| match old {
                Some(old) => old.decrypt(&cell, &stored),
                None if table == Column::FILE_CHUNK.table => BASE64_STANDARD.decode(stored).ok(),
                None => Some(stored.into()),
            });
            // What could not be read stays unreadable.
            let stored = plain.and_then(|plain| new.encrypt(&cell, plain)).unwrap_or_default();
            transaction.run(sql!(format!("UPDATE {table} SET {name} = $3 {of_row}"), first, second, stored)).await?;
        }
    }
    Ok(())
}
