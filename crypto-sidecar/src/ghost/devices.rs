//! Keeps other users' devices current, and decides which of them are trusted.
//!
//! The machine's own tracking is left off. It would query everyone whom the ghost ever met after each
//! restart, where this queries a user only when a mention or a seal depends on them.

use std::time::Duration;

use matrix_sdk_crypto::{LocalTrust, types::DeviceKeys};
use ruma::{OwnedDeviceId, OwnedUserId, TransactionId, UserId, api::client::keys::get_keys::v3 as query};
use tokio::time::Instant;

use super::{
    Ghost,
    identity::{key_in, master_key_of},
};
use crate::{config::DeviceTrust, fault::Fault, findings::Finding};

/// Sync does not report every change, so even a quiet user is queried again after this.
const CURRENT_FOR: Duration = Duration::from_secs(3600);
const MAX_USERS_PER_QUERY: usize = 250;

impl Ghost {
    /// Queries those of `users` whose devices may have changed. Sync first, to learn who they are.
    pub async fn refresh_devices(&mut self, users: &[&UserId]) -> Result<(), Fault> {
        let mut is_current = |user: &UserId| self.current.get(user).is_some_and(|at| at.elapsed() < CURRENT_FOR);
        let stale: Vec<_> = users.iter().copied().filter(|user| !is_current(user)).collect();
        for users in stale.chunks(MAX_USERS_PER_QUERY) {
            self.query_devices(users).await?;
        }
        Ok(())
    }

    /// Whether the user's devices were queried at `moment` or later.
    pub fn queried_since(&self, user: &UserId, moment: Instant) -> bool {
        self.current.peek(user).is_some_and(|queried| *queried >= moment)
    }

    async fn query_devices(&mut self, users: &[&UserId]) -> Result<(), Fault> {
        let began = Instant::now();
        let mut response = self.homeserver.query_keys(users).await?;
        let failures = response.failures.clone();
        let answered: Vec<_> =
            users.iter().filter(|user| !failures.contains_key(user.server_name().as_str())).collect();
        // Anyone else's devices would be stored without being judged.
        let was_answered = |user: &OwnedUserId| answered.iter().any(|answered| **answered == user);
        response.device_keys.retain(|user, _| was_answered(user));
        for keys in [&mut response.master_keys, &mut response.self_signing_keys, &mut response.user_signing_keys] {
            keys.retain(|user, _| was_answered(user));
        }
        for user in &answered {
            // A user who is left out has no devices, and the machine forgets only those of users who are named.
            response.device_keys.entry((**user).to_owned()).or_default();
        }

        for user in &answered {
            if let (Some(known), Some(now)) =
                (master_key_of(&self.machine, user).await?, key_in(&response.master_keys, user))
                && known != now
            {
                self.report(Finding::UserIdentityChanged, user, &now);
            }
        }

        // The machine ignores new keys under a known device ID, so show it the device gone, then back.
        let replaced = self.replaced_devices(&response).await?;
        if !replaced.is_empty() {
            // A forgotten room starts a new session, which the old device will not get.
            self.rooms.clear();
            let mut without = response.clone();
            for (user, device) in &replaced {
                without.device_keys.entry(user.clone()).or_default().remove(device);
            }
            self.machine.mark_request_as_sent(&TransactionId::new(), &without).await?;
        }
        self.machine.mark_request_as_sent(&TransactionId::new(), &response).await?;
        for user in answered {
            self.judge_devices(user).await?;
            self.current.put((*user).to_owned(), began);
        }
        Ok(())
    }

    /// Marks the devices that are not trusted. The machine then withholds keys from them, and tells them so.
    async fn judge_devices(&self, user: &UserId) -> Result<(), Fault> {
        // The store keeps an identity that the homeserver stops showing, so removing one lowers nothing.
        let identity = self.machine.get_identity(user, None).await?;
        let is_violated = identity.as_ref().is_some_and(|identity| identity.has_verification_violation());
        let needs_signature = match self.surroundings.config.device_trust {
            DeviceTrust::Auto => identity.is_some(),
            DeviceTrust::CrossSigned => true,
            DeviceTrust::Any => false,
        };
        let devices: Vec<_> = self.machine.get_user_devices(user, None).await?.devices().collect();
        for device in devices {
            let is_excluded = is_violated || needs_signature && !device.is_cross_signed_by_owner();
            if is_excluded != device.is_blacklisted() {
                device.set_local_trust(if is_excluded { LocalTrust::BlackListed } else { LocalTrust::Unset }).await?;
            }
        }
        Ok(())
    }

    async fn replaced_devices(&self, response: &query::Response) -> Result<Vec<(OwnedUserId, OwnedDeviceId)>, Fault> {
        let mut replaced = Vec::new();
        for (user, devices) in &response.device_keys {
            for known in self.machine.get_user_devices(user, None).await?.devices() {
                let Some(now) = devices.get(known.device_id()) else { continue };
                let now =
                    now.deserialize_as::<DeviceKeys>().ok().map(|keys| (keys.ed25519_key(), keys.curve25519_key()));
                if now != Some((known.ed25519_key(), known.curve25519_key())) {
                    replaced.push((user.clone(), known.device_id().to_owned()));
                }
            }
        }
        Ok(replaced)
    }
}
