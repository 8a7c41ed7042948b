//! Keeps other users' devices current, and decides which of them are trusted.
//!
//! The machine's own tracking is left off. It would query everyone whom the ghost ever met after each
//! restart, where this queries a user only when a mention or a seal depends on them.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use matrix_sdk_crypto::{LocalTrust, types::DeviceKeys};
use ruma::{OwnedDeviceId, OwnedUserId, TransactionId, UserId, api::client::keys::get_keys::v3 as query};
use tokio::time::Instant;

use super::{
    Ghost,
    identity::{key_in, master_key_of},
};
use crate::{config::DeviceTrust, fault::Fault, findings::Finding, homeserver::Homeserver};

/// Sync does not report every change, so even a quiet user is queried again after this.
const CURRENT_FOR: Duration = Duration::from_secs(3600);
const MAX_USERS_PER_QUERY: usize = 250;
/// Forgetting a user costs one key query.
const MAX_USERS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// Whose devices are known to be current.
pub struct DeviceLists {
    /// When each user's were queried, unless a change has been reported since.
    current: LruCache<OwnedUserId, Instant>,
    /// A query that began before the user's change, or before everyone's, may have missed it.
    changed_at: LruCache<OwnedUserId, Instant>,
    all_changed_at: Instant,
}

impl DeviceLists {
    pub fn new() -> Self {
        Self {
            current: LruCache::sparse(MAX_USERS),
            changed_at: LruCache::sparse(MAX_USERS),
            all_changed_at: Instant::now(),
        }
    }

    pub fn is_current(&mut self, user: &UserId) -> bool {
        self.current.get(user).is_some_and(|at| at.elapsed() < CURRENT_FOR)
    }

    pub fn note_change(&mut self, user: &UserId) {
        self.current.pop(user);
        self.changed_at.put(user.to_owned(), Instant::now());
    }

    pub fn forget_all(&mut self) {
        *self = Self::new();
    }

    /// Has the user queried again, unless that was done at `moment` or later.
    pub fn require_query_since(&mut self, user: &UserId, moment: Instant) {
        if self.current.peek(user).is_some_and(|queried| *queried < moment) {
            self.note_change(user);
        }
    }

    /// Whether a query that began then says the latest that is known of the user.
    fn is_latest(&self, user: &UserId, began: Instant) -> bool {
        let later = [self.changed_at.peek(user), self.current.peek(user), Some(&self.all_changed_at)];
        later.into_iter().flatten().all(|at| *at <= began)
    }
}

/// The response to one key query.
pub struct Queried {
    users: Vec<OwnedUserId>,
    began: Instant,
    response: query::Response,
}

impl Queried {
    pub async fn of(homeserver: &Homeserver, users: &[OwnedUserId]) -> Result<Vec<Self>, Fault> {
        let mut all = Vec::new();
        for users in users.chunks(MAX_USERS_PER_QUERY) {
            let began = Instant::now();
            let response = homeserver.query_keys(&Vec::from_iter(users.iter().map(AsRef::as_ref))).await?;
            all.push(Self { users: users.into(), began, response });
        }
        Ok(all)
    }

    /// Those whose homeserver did not answer.
    pub fn unreachable(&self) -> impl Iterator<Item = &OwnedUserId> {
        self.users.iter().filter(|user| self.response.failures.contains_key(user.server_name().as_str()))
    }
}

impl Ghost {
    /// Queries those of `users` whose devices may have changed. Sync first, to learn who they are.
    pub async fn refresh_devices(&mut self, users: &[&UserId]) -> Result<(), Fault> {
        let stale =
            Vec::from_iter(users.iter().filter(|user| !self.devices.is_current(user)).map(|user| (*user).to_owned()));
        for queried in Queried::of(&self.homeserver, &stale).await? {
            self.take_in_devices(queried).await?;
        }
        Ok(())
    }

    /// Returns the users whose devices are now current.
    pub async fn take_in_devices(
        &mut self,
        Queried { users, began, mut response }: Queried,
    ) -> Result<Vec<OwnedUserId>, Fault> {
        let mut answered = users;
        answered.retain(|user| {
            !response.failures.contains_key(user.server_name().as_str()) && self.devices.is_latest(user, began)
        });
        // Anyone else's devices would be stored without being judged.
        let was_answered = |user: &OwnedUserId| answered.contains(user);
        response.device_keys.retain(|user, _| was_answered(user));
        for keys in [&mut response.master_keys, &mut response.self_signing_keys, &mut response.user_signing_keys] {
            keys.retain(|user, _| was_answered(user));
        }
        for user in &answered {
            // A user who is left out has no devices, and the machine forgets only those of users who are named.
            response.device_keys.entry(user.clone()).or_default();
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
        for user in &answered {
            self.judge_devices(user).await?;
            self.devices.current.put(user.clone(), began);
        }
        Ok(answered)
    }

    /// Marks the devices that are not trusted. The machine then withholds keys from them, and tells them so.
    pub async fn judge_devices(&self, user: &UserId) -> Result<(), Fault> {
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
