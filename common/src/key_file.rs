//! A file that holds one 256-bit key, and its replacement by a new one.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, ExposeSecretMut, SecretBox, zeroize::Zeroizing};

use crate::files;

/// It is wiped when it is dropped.
pub type Key = SecretBox<[u8; 32]>;

/// A new key.
pub fn random() -> Key {
    Key::init_with_mut(|key| rand::fill(key))
}

/// The path of a key's file, which holds 64 hexadecimal digits.
pub struct KeyFile(pub PathBuf);

impl KeyFile {
    /// `None` if there is no such file.
    pub fn read(&self) -> Result<Option<Key>> {
        let text = match fs::read_to_string(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => Zeroizing::new(text.with_context(|| format!("cannot read {self}"))?),
        };
        let mut key = Key::default();
        let decoded = hex::decode_to_slice(text.trim_start_matches('\u{feff}').trim(), key.expose_secret_mut());
        ensure!(decoded.is_ok(), "{self} is damaged: it must hold 64 hexadecimal digits and nothing else");
        Ok(Some(key))
    }

    /// Makes the file if there is none.
    pub fn read_or_create(&self) -> Result<Key> {
        if let Some(key) = self.read()? {
            return Ok(key);
        }
        let key = random();
        self.write(&key)?;
        Ok(key)
    }

    /// Replaces the file.
    pub fn write(&self, key: &Key) -> Result<()> {
        files::write_private(&self.0, Zeroizing::new(hex::encode(key.expose_secret())).as_bytes())
    }

    /// Holds the new key from before a rotation commits until after, so that one of the two always fits.
    pub fn next(&self) -> Self {
        Self(self.0.with_added_extension("next"))
    }

    /// Ends a rotation: [`Self::next`] takes this file's place.
    pub fn advance(&self) -> Result<()> {
        fs::rename(self.next().0, &self.0).with_context(|| format!("cannot replace {self}"))
    }

    /// Keeps a copy as `NAME.old-*`, if there is a key.
    pub fn keep_as_old(&self) -> Result<()> {
        let old = Self(self.0.with_added_extension(format!("old-{:08x}", rand::random::<u32>())));
        self.read()?.map_or(Ok(()), |key| old.write(&key))
    }
}

impl std::fmt::Display for KeyFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Path::display(&self.0).fmt(f)
    }
}
