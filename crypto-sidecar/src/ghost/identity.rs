//! The ghost's own device and cross-signing identity, kept in agreement with the homeserver.

use std::collections::BTreeMap;

use matrix_sdk_crypto::{
    OlmMachine, UserIdentityData,
    store::CryptoStore,
    types::{CrossSigningKey, DeviceKeys},
};
use ruma::{
    CanonicalJsonValue, DeviceId, OwnedUserId, TransactionId, UserId,
    api::client::keys::{get_keys::v3 as query, upload_keys::v3 as upload},
    serde::Raw,
};
use serde_json::json;
use sotto_proto::Identity;
use tokio::time::Instant;

use super::{Ghost, provision::stopped, rollback::ROLLED_BACK};
use crate::{fault::Fault, findings::Finding, homeserver::Homeserver, store::KeyStore};

/// Set in the store once publishing has run to its end.
pub const PUBLISHED: &str = "sotto.published";

/// What the homeserver shows others of one ghost.
pub struct Published(query::Response);

impl Published {
    pub async fn query(homeserver: &Homeserver, ghost: &UserId) -> Result<Self, Fault> {
        Ok(Self(homeserver.query_keys(&[ghost]).await?))
    }

    pub fn master_key(&self, ghost: &UserId) -> Option<String> {
        key_in(&self.0.master_keys, ghost)
    }

    pub fn is_empty(&self) -> bool {
        self.0.master_keys.is_empty() && self.devices().next().is_none()
    }

    fn devices(&self) -> impl Iterator<Item = (&DeviceId, Option<DeviceKeys>)> {
        self.0.device_keys.values().flatten().map(|(id, keys)| (&**id, keys.deserialize_as().ok()))
    }
}

/// The user's public key in one of a query's three maps of cross-signing keys.
pub fn key_in<K>(keys: &BTreeMap<OwnedUserId, Raw<K>>, user: &UserId) -> Option<String> {
    let key: CrossSigningKey = keys.get(user)?.deserialize_as_unchecked().ok()?;
    key.get_first_key_and_id().map(|(_, key)| key.to_base64())
}

pub async fn master_key_of(machine: &OlmMachine, user: &UserId) -> Result<Option<String>, Fault> {
    Ok(machine.store().get_user_identity(user).await?.and_then(master_key))
}

/// Read from the store, so that any sidecar can tell it.
pub async fn identity(store: &KeyStore, ghost: &UserId) -> Result<Identity, Fault> {
    let missing = || stopped(ghost, "has no keys in the store");
    let store = store.view(ghost).await?.ok_or_else(missing)?;
    let (account, identity) = (store.load_account().await?.ok_or_else(missing)?, store.get_user_identity(ghost).await?);
    Ok(Identity {
        ghost: ghost.into(),
        master_key: identity.and_then(master_key).unwrap_or_default(),
        device_id: account.device_id().into(),
        device_key: account.identity_keys().ed25519.to_base64(),
        problem: String::new(),
    })
}

fn master_key(identity: UserIdentityData) -> Option<String> {
    identity.master_key().get_first_key().map(|key| key.to_base64())
}

impl Ghost {
    pub fn report(&self, finding: Finding, user: &UserId, subject: &str) {
        self.surroundings.findings.report(finding, self.machine.user_id(), user, subject);
    }

    /// Reconciles, unless that has been done since `moment`.
    pub async fn check_standing(&mut self, moment: Instant) -> Result<(), Fault> {
        if self.reconciled_at >= moment {
            return Ok(());
        }
        let as_user = Homeserver::new(&self.surroundings.transport, self.machine.user_id());
        if self.is_rolled_back(&as_user.witness().await?).await? {
            return Err(ROLLED_BACK);
        }
        self.reconcile(Published::query(&as_user, self.machine.user_id()).await?).await
    }

    /// Publishes what the homeserver lacks, and stops the ghost if the homeserver has something else.
    pub async fn reconcile(&mut self, published: Published) -> Result<(), Fault> {
        let (user, device) = (&*self.machine.user_id().to_owned(), &*self.machine.device_id().to_owned());
        self.reconciled_at = Instant::now();
        for (foreign, _) in published.devices().filter(|(id, _)| *id != device) {
            self.report(Finding::ForeignDevice, user, foreign.as_str());
        }
        let stop = |finding, subject: &str, how| {
            self.report(finding, user, subject);
            Err(stopped(user, how))
        };
        let master = published.master_key(user);
        self.check_identity(&published).await?;
        let (own, was_published) = (self.machine.identity_keys(), self.was_published().await?);
        let is_own = |keys: &DeviceKeys| {
            (keys.curve25519_key(), keys.ed25519_key()) == (Some(own.curve25519), Some(own.ed25519))
        };
        let is_signed = match published.devices().find(|(id, _)| *id == device) {
            Some((_, Some(keys))) if is_own(&keys) => {
                keys.signatures.get(user).is_some_and(|signatures| signatures.len() > 1)
            }
            Some(_) => {
                return stop(Finding::GhostDeviceReplaced, device.as_str(), "has other device keys on the homeserver");
            }
            // Someone may have meant to revoke it. A homeserver that lacks the identity too has only forgotten.
            None if was_published && master.is_some() => {
                return stop(Finding::GhostDeviceDeleted, device.as_str(), "has lost its device on the homeserver");
            }
            None => false,
        };
        if master.is_none() && was_published {
            self.report(Finding::HomeserverRolledBack, user, device.as_str());
        }
        if master.is_some() && is_signed && was_published { Ok(()) } else { self.publish().await }
    }

    /// Stops the ghost if the homeserver shows another identity than the store's.
    pub async fn check_identity(&self, published: &Published) -> Result<(), Fault> {
        let user = self.machine.user_id();
        let stored = self.machine.store().get_user_identity(user).await?;
        let own_keys = stored.map(|own| [own.master_key().get_first_key(), own.self_signing_key().get_first_key()]);
        let shown_keys = [published.master_key(user), key_in(&published.0.self_signing_keys, user)];
        for (shown, own) in shown_keys.into_iter().zip(own_keys.unwrap_or_default()) {
            if let Some(shown) = shown.filter(|shown| Some(shown) != own.map(|key| key.to_base64()).as_ref()) {
                self.report(Finding::GhostIdentityReplaced, user, &shown);
                return Err(stopped(user, "has another identity on the homeserver"));
            }
        }
        Ok(())
    }

    pub async fn delete_other_devices(&self) -> Result<(), Fault> {
        Ok(self.homeserver.delete_devices_but(Some(self.machine.device_id())).await?)
    }

    /// Each step can be repeated, so a crash anywhere resumes to the same identity.
    pub async fn publish(&mut self) -> Result<(), Fault> {
        let (user, device) = (&*self.machine.user_id().to_owned(), &*self.machine.device_id().to_owned());
        let as_user = Homeserver::new(&self.surroundings.transport, user);
        create_device(&as_user, device).await?;
        let mut identity = self.machine.bootstrap_cross_signing(false).await?;
        let keys = &mut identity.upload_signing_keys_req;
        // Synapse fails on a key that it has ever had, unless the upload is the same to the byte.
        let Published(shown) = Published::query(&as_user, user).await?;
        for (key, shown) in [
            (&mut keys.master_key, &shown.master_keys),
            (&mut keys.self_signing_key, &shown.self_signing_keys),
            (&mut keys.user_signing_key, &shown.user_signing_keys),
        ] {
            key.take_if(|key| key.get_first_key_and_id().map(|(_, key)| key.to_base64()) == key_in(shown, user));
        }
        for subkey in keys.self_signing_key.iter_mut().chain(&mut keys.user_signing_key) {
            self.sign_if_bare(subkey).await?;
        }
        // First, so that no identity is ever public and unrecoverable.
        self.store_secrets().await?;
        self.homeserver.upload_identity(keys).await?;
        if self.was_published().await?
            && let Some(own) = self.machine.get_device(user, device, None).await?
        {
            // The machine offers its device keys only once.
            let mut again = upload::Request::new();
            again.device_keys = Some(own.as_device_keys().to_raw());
            self.homeserver.upload_keys(&again).await?;
        }
        self.inbox.upkeep_is_due = true;
        self.drain_inbox().await?;
        self.homeserver.upload_signatures(&identity.upload_signatures_req).await?;

        // The machine learns its own signature by a query. It would drop its private keys for a strange identity.
        let Published(mut published) = Published::query(&as_user, user).await?;
        published.device_keys.values_mut().for_each(|devices| devices.retain(|id, _| id == device));
        if key_in(&published.master_keys, user) == master_key_of(&self.machine, user).await? {
            self.machine.mark_request_as_sent(&TransactionId::new(), &published).await?;
        }
        self.outdo(&as_user.witness().await?).await?;
        self.machine.store().set_value(PUBLISHED, &true).await?;
        tracing::info!(ghost = %user, %device, "published a cross-signed device");
        Ok(())
    }

    /// Secret storage holds the keys alone, so after a recovery the master key must sign the other two again.
    async fn sign_if_bare(&self, subkey: &mut CrossSigningKey) -> Result<(), Fault> {
        if subkey.signatures.is_empty() {
            let signed = json!({ "keys": subkey.keys, "usage": subkey.usage, "user_id": subkey.user_id });
            let canonical = CanonicalJsonValue::try_from(signed)
                .map_err(|_| Fault::Store("a cross-signing key is damaged".into()))?;
            subkey.signatures = self.machine.sign(&canonical.to_string()).await?;
        }
        Ok(())
    }

    pub async fn was_published(&self) -> Result<bool, Fault> {
        Ok(self.machine.store().get_value(PUBLISHED).await? == Some(true))
    }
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
