//! The key store: one encrypted SQLite database per ghost, under one key and one lock.

mod recovery_key;

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use matrix_sdk_sqlite::{OpenStoreError, SqliteCryptoStore, SqliteStoreConfig};
pub use recovery_key::RecoveryKey;
use ruma::UserId;
use secrecy::{ExposeSecret, ExposeSecretMut, SecretBox, zeroize::Zeroizing};
use sotto_common::files;

type StoreKey = SecretBox<[u8; 32]>;

pub struct KeyStore {
    ghosts: PathBuf,
    key: StoreKey,
    /// No ghost had keys when it was opened.
    pub was_empty: bool,
    /// Two machines on one store would reuse Megolm indexes without any error.
    _lock: File,
}

impl KeyStore {
    /// Locks `folder` and proves its key, making one only if nothing is stored yet.
    pub async fn open(folder: &Path) -> Result<Self> {
        let lock = files::lock(&folder.join("lock"), "sotto-crypto")?;
        let (ghosts, key_file) = (folder.join("store"), folder.join("store.key"));
        files::create_private_dir(&ghosts)?;
        let mut stored = fs::read_dir(&ghosts)?.flatten().map(|entry| entry.path());
        let sample = stored.find(|path| path.is_dir());
        let remedy = format!(
            "Put the right key back. If it is lost, move {} away and run `sotto-crypto recover`",
            ghosts.display()
        );
        let key = match read_key(&key_file)? {
            Some(key) => key,
            None if sample.is_none() => create_key(&key_file)?,
            None => bail!("the store key {} is missing. {remedy}", key_file.display()),
        };
        // SQLite would otherwise spill to /tmp, which is outside the walls.
        rusqlite::Connection::open_in_memory()?.pragma_update(
            None,
            "temp_store_directory",
            ghosts.to_string_lossy(),
        )?;
        let store = Self { ghosts, key, was_empty: sample.is_none(), _lock: lock };
        // Any other fault of one database stops only its own ghost.
        if let Some(sample) = sample
            && let Err(OpenStoreError::InitCipher(_)) = store.open_database(&sample).await
        {
            bail!("the store key {} does not open this key store. {remedy}", key_file.display());
        }
        Ok(store)
    }

    pub async fn of(&self, ghost: &UserId) -> Result<SqliteCryptoStore, OpenStoreError> {
        self.open_database(&self.folder_of(ghost)).await
    }

    pub fn has(&self, ghost: &UserId) -> bool {
        self.folder_of(ghost).exists()
    }

    /// Moves the ghost's store out of use, and returns every one of its stores that has been and still opens.
    /// They are never deleted here: one that does not open today may hold the only copy of a key.
    pub async fn set_aside(&self, ghost: &UserId) -> Result<Vec<SqliteCryptoStore>> {
        let in_use = self.folder_of(ghost);
        let aside = self.ghosts.with_file_name("set-aside").join(in_use.strip_prefix(&self.ghosts)?);
        if in_use.exists() {
            files::create_private_dir(&aside)?;
            fs::rename(in_use, aside.join(hex::encode(rand::random::<[u8; 4]>())))?;
        }
        let mut stores = Vec::new();
        for folder in fs::read_dir(aside).into_iter().flatten().flatten() {
            stores.extend(self.open_database(&folder.path()).await);
        }
        Ok(stores)
    }

    pub fn delete(&self, ghost: &UserId) -> Result<()> {
        match fs::remove_dir_all(self.folder_of(ghost)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context("cannot delete the ghost's keys"),
            _ => Ok(()),
        }
    }

    fn folder_of(&self, ghost: &UserId) -> PathBuf {
        // Escaped, so that no user ID can name a path.
        self.ghosts.join(url::form_urlencoded::byte_serialize(ghost.localpart().as_bytes()).collect::<String>())
    }

    async fn open_database(&self, folder: &Path) -> Result<SqliteCryptoStore, OpenStoreError> {
        let config = SqliteStoreConfig::new(folder).key(Some(self.key.expose_secret()));
        SqliteCryptoStore::open_with_config(&config.pool_max_size(2).cache_size(256 << 10)).await
    }
}

fn read_key(path: &Path) -> Result<Option<StoreKey>> {
    let text = match fs::read(path) {
        Ok(text) => Zeroizing::new(text),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
    };
    let mut key = StoreKey::default();
    if hex::decode_to_slice(text.trim_ascii(), key.expose_secret_mut()).is_err() {
        bail!("the store key {} is damaged: it must hold 64 hexadecimal digits and nothing else", path.display());
    }
    Ok(Some(key))
}

fn create_key(path: &Path) -> Result<StoreKey> {
    let key = StoreKey::init_with_mut(|key| rand::fill(key));
    files::write_private(path, Zeroizing::new(hex::encode(key.expose_secret())).as_bytes())?;
    Ok(key)
}
