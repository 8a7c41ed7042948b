//! The installation's one recovery key, and the key to each ghost's secret storage that comes from it.

use std::{fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result, anyhow};
use hkdf::Hkdf;
use matrix_sdk_crypto::{secret_storage::SecretStorageKey, store::types::BackupDecryptionKey};
use ruma::{
    UserId,
    events::secret_storage::key::{
        SecretStorageEncryptionAlgorithm, SecretStorageKeyEventContent, SecretStorageV1AesHmacSha2Properties,
    },
};
use secrecy::zeroize::Zeroizing;
use sha2::Sha256;
use sotto_common::files;

const KEY_FILE: &str = "recovery.key";
const FETCHED_FILE: &str = "recovery.fetched";

/// The library's backup key is 32 wiped bytes with the text form that Matrix gives recovery keys.
pub struct RecoveryKey(BackupDecryptionKey);

impl RecoveryKey {
    /// Spaces and line ends do not matter.
    pub fn parse(text: &str) -> Result<Self> {
        let key = BackupDecryptionKey::from_base58(text.trim_start_matches('\u{feff}'));
        key.map(Self).map_err(|_| anyhow!("that is not a recovery key: it has twelve groups of four characters"))
    }

    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(KEY_FILE);
        let key = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(Into::into).and_then(|text| Self::parse(&Zeroizing::new(text))),
        };
        key.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The caller holds the key store's lock.
    pub fn load_or_create(folder: &Path) -> Result<Self> {
        Self::load(folder)?.map_or_else(
            || {
                let key = Self(BackupDecryptionKey::new());
                key.save(folder).map(|()| key)
            },
            Ok,
        )
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write_private(&folder.join(KEY_FILE), self.reveal().as_bytes())
    }

    pub fn reveal(&self) -> Zeroizing<String> {
        Zeroizing::new(self.0.to_string())
    }

    /// The mark names the key, so that a new key is not taken to be safe with the operator.
    pub fn mark_fetched(&self, folder: &Path) -> Result<()> {
        files::write_private(&folder.join(FETCHED_FILE), self.name().as_bytes())
    }

    pub fn name(&self) -> String {
        hex::encode(&self.derive("name")[..16])
    }

    pub fn was_fetched(name: &str, folder: &Path) -> bool {
        fs::read_to_string(folder.join(FETCHED_FILE)).is_ok_and(|fetched| fetched == name)
    }

    /// Its ID is derived too, so the homeserver's default key ID tells whether this is the key in use.
    pub fn of(&self, ghost: &UserId) -> Option<SecretStorageKey> {
        let key = Zeroizing::new(BackupDecryptionKey::from_bytes(&self.derive(&format!("key {ghost}"))).to_base58());
        let id = hex::encode(&self.derive(&format!("id {ghost}"))[..16]);
        let algorithm =
            SecretStorageEncryptionAlgorithm::V1AesHmacSha2(SecretStorageV1AesHmacSha2Properties::new(None, None));
        SecretStorageKey::from_account_data(&key, SecretStorageKeyEventContent::new(id, algorithm)).ok()
    }

    pub(super) fn for_backups(&self) -> Zeroizing<[u8; 32]> {
        self.derive("backup")
    }

    fn derive(&self, purpose: &str) -> Zeroizing<[u8; 32]> {
        let mut derived = Zeroizing::new([0; 32]);
        // It fails only for more than 8,160 bytes.
        let _ = Hkdf::<Sha256>::new(Some(b"sotto recovery v1"), self.0.as_bytes())
            .expand(purpose.as_bytes(), &mut *derived);
        derived
    }
}

#[cfg(test)]
mod tests {
    use ruma::user_id;

    use super::*;

    /// What is in secret storage must open in every later release. The value is from Python's `cryptography`.
    #[test]
    fn the_derivation_is_fixed_and_each_ghost_has_its_own_key() {
        let key = RecoveryKey(BackupDecryptionKey::from_bytes(&[7; 32]));
        let typed = RecoveryKey::parse(&format!("\u{feff} {}\r\n", key.reveal().replace(' ', ""))).unwrap();
        let [a, b] = [user_id!("@agent-a:x"), user_id!("@agent-b:x")].map(|ghost| typed.of(ghost).unwrap());
        assert_eq!(
            hex::encode(key.derive("key @agent-a:x")),
            "ce589d48c4a7205dd95c6d420b529c0347573e9b9b377bd848a33bc49be76e26"
        );
        assert!(a.key_id() != b.key_id() && a.to_base58() != b.to_base58());
    }
}
