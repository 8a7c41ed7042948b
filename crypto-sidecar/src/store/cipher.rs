//! What seals the records and hashes their names. It is itself stored under the store key.

use anyhow::Result;
use matrix_sdk_store_encryption::{Error, StoreCipher};
use secrecy::zeroize::Zeroizing;

/// The library exports a cipher only under a key. Earlier ones are protected by the present one instead.
const NO_KEY: [u8; 32] = [0; 32];

pub type Hash = [u8; 32];

pub struct Cipher {
    present: StoreCipher,
    /// Oldest first.
    earlier: Vec<StoreCipher>,
}

impl Cipher {
    pub fn new() -> Result<Self> {
        Ok(Self { present: StoreCipher::new()?, earlier: Vec::new() })
    }

    /// `None` if `key` is not the one that it was exported under.
    pub fn import(key: &[u8; 32], present: &[u8], earlier: Option<&[u8]>) -> Option<Self> {
        let present = StoreCipher::import_with_key(key, present).ok()?;
        let earlier: Vec<Vec<u8>> = earlier.map_or(Some(Vec::new()), |sealed| present.decrypt_value(sealed).ok())?;
        let earlier = earlier.iter().map(|cipher| StoreCipher::import_with_key(&NO_KEY, cipher).ok());
        Some(Self { earlier: earlier.collect::<Option<_>>()?, present })
    }

    /// The present cipher under `key`, and the earlier ones under that.
    pub fn export(&self, key: &[u8; 32]) -> Result<(Vec<u8>, Vec<u8>)> {
        let earlier =
            self.earlier.iter().map(|cipher| cipher.export_with_key(&NO_KEY)).collect::<Result<Vec<_>, _>>()?;
        Ok((self.present.export_with_key(key)?, self.present.encrypt_value(&earlier)?))
    }

    /// One with new keys, whose names are this one's after [`Self::hash_again`].
    pub fn successor(&self) -> Result<Self> {
        let copy = |cipher: &StoreCipher| StoreCipher::import_with_key(&NO_KEY, &cipher.export_with_key(&NO_KEY)?);
        let earlier = self.earlier.iter().chain([&self.present]).map(copy).collect::<Result<_, _>>()?;
        Ok(Self { present: StoreCipher::new()?, earlier })
    }

    pub fn hash(&self, kind: &str, text: &str) -> Hash {
        let first = self.earlier.first().unwrap_or(&self.present).hash_key(kind, text.as_bytes());
        self.earlier.iter().chain([&self.present]).skip(1).fold(first, |hash, cipher| cipher.hash_key(kind, &hash))
    }

    pub fn hash_again(&self, kind: &str, hash: &[u8]) -> Hash {
        self.present.hash_key(kind, hash)
    }

    pub fn seal(&self, plain: Vec<u8>) -> Result<Vec<u8>, Error> {
        Ok(serde_json::to_vec(&self.present.encrypt_value_base64_data(plain)?)?)
    }

    pub fn open(&self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
        Ok(Zeroizing::new(self.present.decrypt_value_base64_data(serde_json::from_slice(sealed)?)?))
    }
}
