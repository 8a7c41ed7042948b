//! `store.key`, which seals the cipher that seals the records.

use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use secrecy::ExposeSecret;
use sotto_common::{
    key_file::{Key, KeyFile},
    sql::{Database, Durability, Locks, Query, Sql, Transaction},
};

use super::{KeyStore, cipher::Cipher};

const RECORDS_PER_READ: i64 = 200;
const REMEDY: &str = "Put back the key that it was stored under; a rotation keeps the old one as store.key.old-*. \
    If that is lost, move the key store away and run `sotto-crypto recover`";

pub fn store_key(folder: &Path) -> KeyFile {
    KeyFile(folder.join("store.key"))
}

/// The two columns that hold a [`Cipher`].
pub(super) type StoredCipher = (Bytes, Option<Bytes>);

pub(super) fn stored_cipher() -> Query<Option<StoredCipher>> {
    Query::optional(sql!("SELECT cipher, earlier_ciphers FROM sotto_key_store WHERE cipher IS NOT NULL"))
}

pub(super) async fn unlock(database: &Database, file: &KeyFile) -> Result<Cipher> {
    let mut transaction = database.begin(Locks::Everything, Durability::Durable).await?;
    let Some(stored) = transaction.fetch(stored_cipher()).await? else {
        let cipher = Cipher::new()?;
        transaction.defer(save(&cipher, &file.read_or_create()?)?);
        transaction.commit().await?;
        return Ok(cipher);
    };
    transaction.commit().await?;
    if let Ok(cipher) = open(&stored, &file.next()) {
        file.advance()?;
        return Ok(cipher);
    }
    open(&stored, file)
}

pub(super) fn open((present, earlier): &StoredCipher, file: &KeyFile) -> Result<Cipher> {
    let key = file.read()?.with_context(|| format!("the store key {file} is missing. {REMEDY}"))?;
    let cipher = Cipher::import(key.expose_secret(), present, earlier.as_deref());
    cipher.with_context(|| format!("the store key {file} does not open this key store. {REMEDY}"))
}

impl KeyStore {
    /// After a crash anywhere in this, one of the two files opens the store.
    pub async fn rotate_key(self, file: &KeyFile) -> Result<()> {
        file.keep_as_old()?;
        reseal(&self.vault.database, &self.vault.cipher, &file.next().read_or_create()?).await?;
        sotto_common::fail_point("store_key_committed_pre_rename").await;
        self.vault.database.rewrite(&["sotto_key_store", "sotto_records"]).await?;
        self.close().await;
        file.advance()
    }
}

/// Seals every record under a new cipher, and that under `key`, in one commit.
pub(super) async fn reseal(database: &Database, old: &Cipher, key: &Key) -> Result<()> {
    let new = old.successor()?;
    let mut transaction = database.begin(Locks::Everything, Durability::Durable).await?;
    let devices: Vec<(i64, String, i64)> =
        transaction.all(sql!("SELECT device, ghost_mxid, set_aside FROM sotto_devices")).await?;
    for (from, ghost, set_aside) in devices {
        // The names are part of each record's key, so the records move to a new number.
        let to = rand::random_range(1..i64::MAX);
        transaction.defer(sql!("UPDATE sotto_devices SET set_aside = -device WHERE device = $1", from));
        transaction.defer(sql!(
            "INSERT INTO sotto_devices VALUES ($1, $2, $3, NULL, 1)",
            to,
            ghost,
            if set_aside == 0 { 0 } else { to }
        ));
        copy_records(&mut transaction, (from, old), (to, &new)).await?;
        transaction.defer(sql!("DELETE FROM sotto_devices WHERE device = $1", from));
    }
    transaction.defer(save(&new, key)?);
    Ok(transaction.commit().await?)
}

async fn copy_records(
    transaction: &mut Transaction<'_>,
    (from, old): (i64, &Cipher),
    (to, new): (i64, &Cipher),
) -> Result<()> {
    type Record = (String, Bytes, Bytes, Option<Bytes>, Option<i64>, Bytes);
    let page = "SELECT kind, parent, name, origin, backed_up, sealed FROM sotto_records
        WHERE device = $1 AND (kind, parent, name) > ($2, $3, $4) ORDER BY kind, parent, name LIMIT $5";
    let mut after = (String::new(), Vec::new(), Vec::new());
    loop {
        let records: Vec<Record> =
            transaction.all(sql!(page, from, after.0, after.1, after.2, RECORDS_PER_READ)).await?;
        let Some((kind, parent, name, ..)) = records.last() else { return Ok(()) };
        after = (kind.clone(), parent.to_vec(), name.to_vec());
        let mut rows = Vec::new();
        for (kind, parent, name, origin, backed_up, sealed) in records {
            let hash = |hash: Bytes| new.hash_again(&kind, &hash);
            // A damaged record stays as it is.
            let sealed = old.open(&sealed).map_or(Ok(sealed.into()), |plain| new.seal(plain.to_vec()))?;
            rows.push(values![to, kind, hash(parent), hash(name), origin.map(hash), backed_up, sealed]);
        }
        Sql::batches("INSERT INTO sotto_records VALUES {rows}", rows).for_each(|insert| transaction.defer(insert));
    }
}

fn save(cipher: &Cipher, key: &Key) -> Result<Sql> {
    let (present, earlier) = cipher.export(key.expose_secret())?;
    Ok(sql!("UPDATE sotto_key_store SET cipher = $1, earlier_ciphers = $2", present, earlier))
}
