//! A ghost starts over: under the same identity from the recovery key, under a new one, or after its retirement.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use matrix_sdk_crypto::{
    olm::ExportedRoomKey,
    secret_storage::AesHmacSha2EncryptedData,
    store::{
        CryptoStore,
        types::{BackupDecryptionKey, Changes},
    },
    types::{CrossSigningSecrets, SecretsBundle},
    vodozemac::Ed25519SecretKey,
};
use ruma::{UserId, api::client::backup::KeyBackupData, serde::Raw};
use secrecy::zeroize::Zeroizing;
use serde::Deserialize;
use sotto_common::homeserver;
use tokio::task::spawn_blocking;

use super::{
    Ghost, Surroundings,
    backup::{DEFAULT_KEY, SECRETS},
    identity::Published,
    provision::{STOPPED, stopped},
};
use crate::{
    fault::Fault,
    homeserver::{Homeserver, Witness},
    store::GhostStore,
};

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
    match Ghost::provision(surroundings.clone(), user, false).await {
        Ok(_) | Err(Fault::Retired) => return Ok(Recovered::NotNeeded),
        Err(Fault::Stopped(_) | Fault::Store(_)) => {}
        Err(fault) => return Err(fault.into()),
    }
    let ghost = rebuild(surroundings, user, (cross_signing, backup_key), progress).await?;
    Ok(Recovered::WithRoomKeys(ghost.machine.backup_machine().room_key_counts().await?.total))
}

async fn rebuild(
    surroundings: &Arc<Surroundings>,
    user: &UserId,
    (cross_signing, backup_key): (CrossSigningSecrets, BackupDecryptionKey),
    progress: impl Fn(usize, usize),
) -> Result<Ghost, Fault> {
    let earlier_stores = surroundings.store.set_aside(user).await?;
    let mut ghost = Ghost::load(surroundings.clone(), user, surroundings.lease(user).await?, true).await?;
    let store = ghost.machine.store().clone();
    store.set_value(STOPPED, &Some("is halfway through a recovery")).await?;
    let mut copied = Vec::new();
    for earlier in earlier_stores {
        if ghost.inherit_from(&earlier).await? {
            copied.push(earlier);
        }
    }
    let imported = store.import_secrets_bundle(&SecretsBundle { cross_signing, backup: None }).await;
    imported.map_err(|_| Fault::Store("the cross-signing keys cannot be imported".into()))?;
    ghost.machine.backup_machine().save_decryption_key(Some(backup_key.clone()), None).await?;
    ghost.publish().await?;
    ghost.restore_room_keys(&backup_key, progress).await?;
    ghost.delete_other_devices().await?;
    store.set_value(STOPPED, &None::<&str>).await?;
    for earlier in copied {
        surroundings.store.delete_set_aside(earlier).await?;
    }
    Ok(ghost)
}

/// Deletes the ghost's devices and room keys. Its identity stays in secret storage, in case its agent is added again.
pub async fn retire(surroundings: &Surroundings, user: &UserId) -> Result<(), Fault> {
    surroundings.lease(user).await?;
    let homeserver = Homeserver::new(&surroundings.transport, user);
    // A ghost that never had an identity has none to come back to.
    if !homeserver.account_data(DEFAULT_KEY).await?.is_null() {
        homeserver.set_witness(&Witness { is_retired: true, ..homeserver.witness().await? }).await?;
    }
    surroundings.roster.remove(user).await?;
    homeserver.delete_devices_but(None).await?;
    homeserver.delete_backups().await?;
    Ok(surroundings.store.delete(user).await?)
}

/// Gives a retired ghost its identity back, on a new device and with no room keys.
pub(super) async fn revive(surroundings: &Arc<Surroundings>, user: &UserId) -> Result<Ghost, Fault> {
    let secrets =
        read_secrets(surroundings, user).await.map_err(|error| match error.downcast::<homeserver::Error>() {
            Ok(error) => error.into(),
            Err(_) => stopped(user, "was retired under another recovery key"),
        })?;
    surroundings.store.delete(user).await?;
    rebuild(surroundings, user, secrets, |_, _| {}).await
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
    /// Copies the room keys, which may never have reached the backup, and people's identities. Returns whether all
    /// of both could be read.
    async fn inherit_from(&self, earlier: &GhostStore) -> Result<bool, Fault> {
        let (sessions, identities) = (earlier.get_inbound_group_sessions().await, earlier.identities().await);
        let is_whole = sessions.is_ok() && identities.is_ok();
        let mut keys = Vec::new();
        for session in sessions.unwrap_or_default() {
            keys.push(session.export().await);
        }
        self.machine.store().import_room_keys(keys, None, |_, _| {}).await?;
        let mut changes = Changes::default();
        changes.identities.new = identities.unwrap_or_default();
        changes.identities.new.retain(|identity| identity.user_id() != self.machine.user_id());
        self.store.save_changes(changes).await?;
        Ok(is_whole)
    }

    /// They are marked as imported, which is what keeps them from authorising anything.
    pub async fn restore_room_keys(
        &self,
        key: &BackupDecryptionKey,
        progress: impl Fn(usize, usize),
    ) -> Result<(), Fault> {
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
        while let Some((size, opened)) = batches.try_next().await.map_err(|_| Fault::Busy)? {
            self.machine.store().import_room_keys(opened, Some(&backup.version), |_, _| {}).await?;
            done += size;
            progress(done, total);
        }
        Ok(())
    }
}
