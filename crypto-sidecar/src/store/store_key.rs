//! `store.key`, which seals the cipher that seals the records.

use std::{fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use matrix_sdk_store_encryption::StoreCipher;
use secrecy::{ExposeSecret, ExposeSecretMut, SecretBox, zeroize::Zeroizing};
use sotto_common::{
    files,
    sql::{Database, Durability, Locks},
};

use super::KeyStore;

const KEY_FILE: &str = "store.key";
/// The new key, from before a rotation commits until after.
const NEXT_KEY_FILE: &str = "store.key.next";
const REMEDY: &str = "Put back the key that it was stored under; a rotation keeps the old one as store.key.old-*. \
    If that is lost, move the key store away and run `sotto-crypto recover`";

type StoreKey = SecretBox<[u8; 32]>;

pub(super) async fn unlock(database: &Database, folder: &Path) -> Result<StoreCipher> {
    let (path, next) = (folder.join(KEY_FILE), folder.join(NEXT_KEY_FILE));
    let mut transaction = database.begin(Locks::Everything, Durability::Durable).await?;
    let stored: Vec<(Bytes,)> =
        transaction.all(sql!("SELECT cipher FROM sotto_key_store WHERE cipher IS NOT NULL")).await?;
    let Some((sealed,)) = stored.first() else {
        let (key, cipher) = (read_or_create(&path)?, StoreCipher::new()?);
        transaction
            .run(sql!("UPDATE sotto_key_store SET cipher = $1", cipher.export_with_key(key.expose_secret())?))
            .await?;
        return Ok(transaction.commit().await.map(|()| cipher)?);
    };
    transaction.commit().await?;
    let open = |key: StoreKey| StoreCipher::import_with_key(key.expose_secret(), sealed).ok();
    if let Some(cipher) = read(&next)?.and_then(open) {
        return Ok(fs::rename(next, path).map(|()| cipher)?);
    }
    let key = read(&path)?.with_context(|| format!("the store key {} is missing. {REMEDY}", path.display()))?;
    open(key).with_context(|| format!("the store key {} does not open this key store. {REMEDY}", path.display()))
}

/// Does nothing if there is one.
pub fn create_store_key(folder: &Path) -> Result<()> {
    read_or_create(&folder.join(KEY_FILE)).map(drop)
}

/// Seals the cipher under a new key. After a crash anywhere in this, one of the two files opens the store.
pub async fn rotate_store_key(store: &KeyStore, folder: &Path) -> Result<()> {
    let next = folder.join(NEXT_KEY_FILE);
    let old = Zeroizing::new(fs::read(folder.join(KEY_FILE))?);
    files::write_private(&folder.join(format!("{KEY_FILE}.old-{:08x}", rand::random::<u32>())), &old)?;
    let sealed = store.vault.cipher.export_with_key(read_or_create(&next)?.expose_secret())?;
    store.write(sql!("UPDATE sotto_key_store SET cipher = $1", sealed)).await?;
    sotto_common::fail_point("store_key_committed_pre_rename").await;
    store.vault.database.scrub().await?;
    Ok(fs::rename(next, folder.join(KEY_FILE))?)
}

fn read(path: &Path) -> Result<Option<StoreKey>> {
    let text = match fs::read_to_string(path) {
        Ok(text) => Zeroizing::new(text),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
    };
    let mut key = StoreKey::default();
    if hex::decode_to_slice(text.trim_start_matches('\u{feff}').trim(), key.expose_secret_mut()).is_err() {
        bail!("the store key {} is damaged: it must hold 64 hexadecimal digits and nothing else", path.display());
    }
    Ok(Some(key))
}

fn read_or_create(path: &Path) -> Result<StoreKey> {
    if let Some(key) = read(path)? {
        return Ok(key);
    }
    let key = StoreKey::init_with_mut(|key| rand::fill(key));
    files::write_private(path, Zeroizing::new(hex::encode(key.expose_secret())).as_bytes()).map(|()| key)
}
