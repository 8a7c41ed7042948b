//! The two ways back for a stopped ghost: the same identity from the recovery key, or a new one.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use matrix_sdk_crypto::{
    olm::ExportedRoomKey,
    secret_storage::AesHmacSha2EncryptedData,
    store::{CryptoStore, types::BackupDecryptionKey},
    types::{CrossSigningSecrets, SecretsBundle},
    vodozemac::Ed25519SecretKey,
};
use ruma::{UserId, api::client::backup::KeyBackupData, serde::Raw};
use secrecy::zeroize::Zeroizing;
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::{
    Ghost, Surroundings,
    backup::{DEFAULT_KEY, SECRETS},
    identity::Published,
    provision::STOPPED,
};
use crate::{fault::Fault, homeserver::Homeserver};

const KEYS_PER_IMPORT: usize = 2_000;

pub enum Recovered {
    /// Its store and the homeserver agree already.
    NotNeeded,
    WithRoomKeys(usize),
}

/// Brings back the ghost's identity on a new device. `progress` is told how many of how many keys are restored.
pub async fn recover(
    surroundings: &Arc<Surroundings>,
    user: &UserId,
    progress: impl Fn(usize, usize),
) -> Result<Recovered> {
    // Before anything changes, so that a wrong key costs nothing.
    let (cross_signing, backup_key) = read_secrets(surroundings, user).await?;
    let master = Ed25519SecretKey::from_base64(&cross_signing.master_key)?.public_key().to_base64();
    let shown = Published::query(&Homeserver::new(&surroundings.transport, user), user).await?.master_key(user);
    if shown.is_some_and(|shown| shown != master) {
        bail!(
            "its identity has been replaced, and Synapse never takes an earlier one back. Find out who else holds \
             `as_token`, replace that, and run `sotto-crypto reset`"
        );
    }
    match Ghost::provision(surroundings.clone(), user).await {
        Ok(_) => return Ok(Recovered::NotNeeded),
        Err(Fault::Stopped(_) | Fault::Store(_)) => {}
        Err(fault) => return Err(fault.into()),
    }
    let earlier_stores = surroundings.store.set_aside(user).await?;

    let mut ghost = Ghost::load(surroundings.clone(), user, surroundings.lease(user).await?, true).await?;
    let store = ghost.machine.store().clone();
    store.set_value(STOPPED, &Some("is halfway through a recovery")).await?;
    // They may hold keys that never reached the backup.
    for earlier in earlier_stores {
        let mut keys = Vec::new();
        for session in earlier.get_inbound_group_sessions().await.unwrap_or_default() {
            keys.push(session.export().await);
        }
        store.import_room_keys(keys, None, |_, _| {}).await?;
    }
    store.import_secrets_bundle(&SecretsBundle { cross_signing, backup: None }).await?;
    ghost.machine.backup_machine().save_decryption_key(Some(backup_key.clone()), None).await?;
    ghost.publish().await?;
    ghost.restore_room_keys(&backup_key, progress).await?;
    Homeserver::new(&surroundings.transport, user).delete_devices_but(Some(ghost.machine.device_id())).await?;
    store.set_value(STOPPED, &None::<&str>).await?;
    Ok(Recovered::WithRoomKeys(ghost.machine.backup_machine().room_key_counts().await?.total))
}

/// Gives the ghost a new identity and a new device. If it is interrupted, the ghost stays stopped.
pub async fn reset(surroundings: &Arc<Surroundings>, user: &UserId) -> Result<()> {
    Homeserver::new(&surroundings.transport, user).delete_devices_but(None).await?;
    surroundings.store.delete(user).await?;
    Ok(Ghost::load(surroundings.clone(), user, surroundings.lease(user).await?, true).await?.publish().await?)
}

async fn read_secrets(
    surroundings: &Surroundings,
    user: &UserId,
) -> Result<(CrossSigningSecrets, BackupDecryptionKey)> {
    let homeserver = Homeserver::new(&surroundings.transport, user);
    let key = surroundings.recovery_key.of(user).context("the recovery key is unusable")?;
    match homeserver.account_data(DEFAULT_KEY).await?["key"].as_str() {
        Some(id) if id == key.key_id() => {}
        Some(_) => bail!("that recovery key is not the one that its secrets are stored under"),
        None => bail!("the homeserver has no secrets for it, which leaves only `sotto-crypto reset`"),
    }
    let mut secrets = <[Zeroizing<String>; 4]>::default();
    for (name, secret) in SECRETS.iter().zip(&mut secrets) {
        let stored = homeserver.account_data(name.as_str()).await?;
        let encrypted = AesHmacSha2EncryptedData::deserialize(&stored["encrypted"][key.key_id()]).ok();
        let opened = encrypted.and_then(|encrypted| String::from_utf8(key.decrypt(&encrypted, name).ok()?).ok());
        **secret = opened
            .with_context(|| format!("{name} on the homeserver is damaged, which leaves only `sotto-crypto reset`"))?;
    }
    let [master_key, self_signing_key, user_signing_key, backup_key] =
        secrets.map(|mut secret| std::mem::take(&mut *secret));
    let backup_key = BackupDecryptionKey::from_base64(&Zeroizing::new(backup_key))?;
    Ok((CrossSigningSecrets { master_key, self_signing_key, user_signing_key }, backup_key))
}

impl Ghost {
    /// They are marked as imported, which is what keeps them from authorising anything.
    async fn restore_room_keys(&self, key: &BackupDecryptionKey, progress: impl Fn(usize, usize)) -> Result<()> {
        let public_key = key.megolm_v1_public_key().to_base64();
        let Some(backup) = self.homeserver.latest_backup().await?.filter(|backup| backup.has_key(&public_key)) else {
            return Ok(());
        };
        let rooms = self.homeserver.backed_up_keys(&backup).await?;
        let (total, mut done) = (rooms.values().map(|keys| keys.sessions.len()).sum(), 0);
        let stored = rooms.into_iter().flat_map(|(room, keys)| {
            keys.sessions.into_iter().map(move |(session, data)| (room.clone(), session, data))
        });
        // The next batch is opened on another core while this one is stored.
        let open = |batch: Vec<_>| {
            let key = key.clone();
            let open = move |(room, session, data): (_, _, Raw<KeyBackupData>)| {
                let opened = key.decrypt_session_data(data.deserialize().ok()?.session_data).ok()?;
                Some(ExportedRoomKey::from_backed_up_room_key(room, session, opened))
            };
            spawn_blocking(|| (batch.len(), batch.into_iter().filter_map(open).collect()))
        };
        let mut batches = stream::iter(stored).chunks(KEYS_PER_IMPORT).map(open).buffered(2);
        while let Some((size, opened)) = batches.try_next().await? {
            self.machine.store().import_room_keys(opened, Some(&backup.version), |_, _| {}).await?;
            done += size;
            progress(done, total);
        }
        Ok(())
    }
}
