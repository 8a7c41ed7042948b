//! Keeps on the homeserver what a recovery needs: the secrets in secret storage, and room keys in the backup.

use matrix_sdk_crypto::{secret_storage::SecretStorageKey, store::types::BackupDecryptionKey};
use ruma::events::secret::request::SecretName;
use serde_json::json;

use super::Ghost;
use crate::fault::Fault;

pub const DEFAULT_KEY: &str = "m.secret_storage.default_key";
pub const SECRETS: [SecretName; 4] = [
    SecretName::CrossSigningMasterKey,
    SecretName::CrossSigningSelfSigningKey,
    SecretName::CrossSigningUserSigningKey,
    SecretName::RecoveryKey,
];

impl Ghost {
    /// Writes all of secret storage. Its default key comes last, and so shows that the rest is there.
    pub async fn store_secrets(&self) -> Result<(), Fault> {
        let key = self.secret_storage_key()?;
        self.backup_key().await?;
        let check = json!(key.encrypt(vec![0; 32], &SecretName::from("")));
        let description =
            json!({ "algorithm": "m.secret_storage.v1.aes-hmac-sha2", "iv": check["iv"], "mac": check["mac"] });
        self.homeserver.set_account_data(&key.event_type().to_string(), &description).await?;
        for name in SECRETS {
            let secret = self.machine.store().export_secret(&name).await?;
            let secret = secret.ok_or_else(|| Fault::Store("a cross-signing key is missing".into()))?;
            // It is encrypted in place, so no copy is left to wipe.
            let encrypted = json!({ "encrypted": { key.key_id(): key.encrypt(secret.into_bytes(), &name) } });
            self.homeserver.set_account_data(name.as_str(), &encrypted).await?;
        }
        self.surroundings.roster.add(self.machine.user_id()).await?;
        Ok(self.homeserver.set_account_data(DEFAULT_KEY, &json!({ "key": key.key_id() })).await?)
    }

    pub fn secret_storage_key(&self) -> Result<SecretStorageKey, Fault> {
        self.surroundings.recovery_key.of(self.machine.user_id()).ok_or(Fault::Refused("the recovery key is unusable"))
    }

    pub async fn secure(&self) -> Result<(), Fault> {
        if self.homeserver.account_data(DEFAULT_KEY).await?["key"] != self.secret_storage_key()?.key_id() {
            self.store_secrets().await?;
        } else if self.surroundings.store.liveness().is_some() {
            // Two sidecars that add to the list at once can lose one of the names.
            self.surroundings.roster.add(self.machine.user_id()).await?;
        }
        if !self.surroundings.config.key_backup {
            return Ok(());
        }
        let (backups, key) = (self.machine.backup_machine(), self.backup_key().await?);
        let public_key = key.megolm_v1_public_key();
        // Keys go only to a backup under the ghost's own key, whatever else the homeserver offers.
        let backup =
            match self.homeserver.latest_backup().await?.filter(|backup| backup.has_key(&public_key.to_base64())) {
                Some(backup) => backup,
                None => {
                    let mut info = key.to_backup_info();
                    backups
                        .sign_backup(&mut info)
                        .await
                        .map_err(|_| Fault::Store("the backup cannot be signed".into()))?;
                    self.homeserver.create_backup(&info).await?
                }
            };
        // A new backup, or one that the homeserver has restored to an earlier state, needs every key again.
        if backup.count < backups.room_key_counts().await?.backed_up {
            backups.disable_backup().await?;
        }
        public_key.set_version(backup.version);
        Ok(backups.enable_backup_v1(public_key).await?)
    }

    /// One batch at a time, so that a large backlog does not keep answers waiting.
    pub async fn back_up_some_keys(&mut self) -> Result<(), Fault> {
        let backups = self.machine.backup_machine();
        if !backups.enabled().await {
            return Ok(());
        }
        if let Some((id, keys)) = backups.backup().await? {
            match self.homeserver.back_up(&keys).await {
                Ok(response) => self.machine.mark_request_as_sent(&id, &response).await?,
                // That version is gone, and the machine would offer the same request for ever.
                Err(error) if error.is("M_NOT_FOUND") || error.is("M_WRONG_ROOM_KEYS_VERSION") => {
                    backups.disable_backup().await?;
                    self.chores.secure_soon();
                    return Ok(());
                }
                Err(error) => return Err(error.into()),
            }
            self.chores.at_once();
        }
        Ok(())
    }

    pub async fn backup_key(&self) -> Result<BackupDecryptionKey, Fault> {
        let backups = self.machine.backup_machine();
        if let Some(key) = backups.get_backup_keys().await?.decryption_key {
            return Ok(key);
        }
        let key = BackupDecryptionKey::new();
        backups.save_decryption_key(Some(key.clone()), None).await?;
        Ok(key)
    }
}
