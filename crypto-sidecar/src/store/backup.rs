//! A backup of the SQLite key store that the recovery key opens, so that no key has to lie beside it.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use sotto_common::{
    files,
    key_file::KeyFile,
    sql::{Database, Location},
};

use super::{
    RecoveryKey, SCHEMA,
    cipher::Cipher,
    store_key::{self, stored_cipher},
};

/// The folder that holds one.
pub struct Backup<'a>(pub &'a Path);

impl Backup<'_> {
    pub fn database(&self) -> std::path::PathBuf {
        self.0.join("keys.sqlite")
    }

    pub async fn write(&self, store: &Location, store_key: &KeyFile, recovery_key: &RecoveryKey) -> Result<()> {
        let source = Database::inspect(store, &SCHEMA).await?;
        source.back_up(&self.database()).await?;
        let stored = source.fetch(stored_cipher()).await?.context("the key store is empty")?;
        let (cipher, _) = store_key::open(&stored, store_key)?.export(&recovery_key.for_backups())?;
        files::write_private(&self.0.join("cipher"), &cipher)
    }

    /// Whether the backup was written under this recovery key.
    pub fn opens_with(&self, recovery_key: &RecoveryKey) -> bool {
        self.cipher(recovery_key, None).is_ok()
    }

    /// Puts a `copy` of its database under today's store key, with a cipher that no older key has ever opened.
    pub async fn unseal(&self, copy: &Location, store_key: &KeyFile, recovery_key: &RecoveryKey) -> Result<()> {
        let database = Database::open(copy, &SCHEMA).await?;
        let earlier = database.fetch(stored_cipher()).await?.and_then(|(_, earlier)| earlier);
        let cipher = self.cipher(recovery_key, earlier.as_deref())?;
        store_key::reseal(&database, &cipher, &store_key.read_or_create()?).await?;
        database.close().await;
        Ok(())
    }

    fn cipher(&self, recovery_key: &RecoveryKey, earlier: Option<&[u8]>) -> Result<Cipher> {
        let path = self.0.join("cipher");
        let sealed = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Cipher::import(&recovery_key.for_backups(), &sealed, earlier)
            .context("that recovery key does not open the backup")
    }
}
