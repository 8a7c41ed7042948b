//! Brings up a ghost's one device: stored first, then published, and never silently replaced.

use std::{collections::BTreeMap, sync::Arc};

use matrix_sdk_crypto::{OlmMachine, store::CryptoStore, types::DeviceKeys};
use ruma::{DeviceId, OwnedDeviceId, UserId};

use super::{Ghost, Surroundings};
use crate::{fault::Fault, homeserver::Homeserver};

impl Ghost {
    pub async fn provision(surroundings: Arc<Surroundings>, user: &UserId) -> Result<Self, Fault> {
        let as_user = Homeserver::new(&surroundings.transport, user);
        // An upload overwrites identity keys without a check, so look first.
        let on_server = published_devices(&as_user, user).await?;
        let store = surroundings.store.of(user).await?;
        let account = store.load_account().await.map_err(|error| Fault::Store(error.to_string()))?;
        let device = match &account {
            Some(account) => account.device_id().to_owned(),
            None if on_server.is_empty() => DeviceId::new(),
            None => return Err(disagreement(user, "has a device on the homeserver but no keys in the store")),
        };
        let was_published = account.is_some_and(|account| account.shared());
        let machine = OlmMachine::with_store(user, &device, store, None).await?;
        let own = machine.identity_keys();
        let homeserver = as_user.on_device(&device);
        match on_server.get(&device) {
            Some(Some(keys))
                if (keys.curve25519_key(), keys.ed25519_key()) == (Some(own.curve25519), Some(own.ed25519)) => {}
            Some(_) => return Err(disagreement(user, "has other keys on the homeserver than in the store")),
            None if was_published => return Err(disagreement(user, "has lost its device on the homeserver")),
            None => create_device(&as_user, &device).await?,
        }
        let mut ghost = Self::new(surroundings, machine, homeserver);
        if !was_published {
            ghost.inbox.upkeep_is_due = true;
            ghost.drain_inbox().await?;
            tracing::info!(ghost = %user, %device, "published a new device");
        }
        Ok(ghost)
    }
}

/// Deletes the ghost's devices, then its keys. Stopping in between leaves a ghost that asks for this again.
pub async fn reset(surroundings: &Surroundings, user: &UserId) -> anyhow::Result<()> {
    Homeserver::new(&surroundings.transport, user).delete_all_devices().await?;
    surroundings.store.delete(user)
}

async fn published_devices(
    homeserver: &Homeserver,
    user: &UserId,
) -> Result<BTreeMap<OwnedDeviceId, Option<DeviceKeys>>, Fault> {
    let devices = homeserver.query_keys(&[user]).await?.device_keys.remove(user).unwrap_or_default();
    Ok(devices.into_iter().map(|(id, keys)| (id, keys.deserialize_as().ok())).collect())
}

async fn create_device(as_user: &Homeserver, device: &DeviceId) -> Result<(), Fault> {
    let created = match as_user.create_device(device).await {
        Err(error) if error.is("M_NOT_FOUND") => false,
        other => other.map(|()| true)?,
    };
    if created && as_user.on_device(device).honours_device().await? {
        return Ok(());
    }
    Err(Fault::Stopped("the homeserver gives an appservice no devices; upgrade it to Synapse 1.141 or later".into()))
}

pub(super) fn disagreement(user: &UserId, how: &str) -> Fault {
    Fault::Stopped(format!(
        "{user} {how}. Restore the key store that matches, or stop the sidecar and run \
         `sotto-crypto reset {user} --discard-keys --dir DIR` to give it a new device"
    ))
}
