//! The Olm machine's store, on one device's records.

use std::{
    collections::HashMap,
    fmt,
    num::NonZeroUsize,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use lru::LruCache;
use matrix_sdk_common::cross_process_lock::CrossProcessLockGeneration;
use matrix_sdk_crypto::{
    Account, CryptoStoreError, DeviceData, GossipRequest, SecretInfo, UserIdentityData,
    olm::{
        InboundGroupSession, OlmMessageHash, OutboundGroupSession, PickledInboundGroupSession,
        PrivateCrossSigningIdentity, SenderDataType, Session, StaticAccountData,
    },
    store::{
        CryptoStore, Result,
        types::{
            BackupKeys, Changes, DehydratedDeviceKey, PendingChanges, RoomKeyCounts, RoomKeyWithheldEntry,
            RoomPendingKeyBundleDetails, RoomSettings, StoredRoomKeyBundleData, TrackedUser,
        },
    },
    vodozemac::Curve25519PublicKey,
};
use ruma::{
    DeviceId, MilliSecondsSinceUnixEpoch, OwnedDeviceId, OwnedUserId, RoomId, TransactionId, UserId,
    events::secret::request::SecretName, serde::Base64,
};
use secrecy::zeroize::Zeroizing;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::records::{Kind, Name, Records, RoomKeys};

pub(super) const ACCOUNT: Name = Name(Kind::Own, "", "account");
const IDENTITY: Name = Name(Kind::Own, "", "identity");
const BACKUP_KEY: Name = Name(Kind::Own, "", "backup key");
const BACKUP_VERSION: Name = Name(Kind::Own, "", "backup version");
const DEHYDRATED_KEY: Name = Name(Kind::Own, "", "dehydrated device key");
const SYNC_TOKEN: Name = Name(Kind::Own, "", "sync token");
/// Of room keys, of users' devices and of their identities. Forgetting one costs a read.
const MAX_CACHED: NonZeroUsize = NonZeroUsize::new(1_024).unwrap();

type Devices = HashMap<OwnedDeviceId, DeviceData>;

#[derive(Clone)]
pub struct GhostStore(Arc<(Mutex<State>, OnceLock<StaticAccountData>)>);

/// The lease makes this the only writer, so what it has read stays true until it writes.
pub(super) struct State {
    pub records: Records,
    is_holding_back: bool,
    room_keys: LruCache<String, InboundGroupSession>,
    devices: LruCache<OwnedUserId, Arc<Devices>>,
    identities: LruCache<OwnedUserId, Option<UserIdentityData>>,
}

impl fmt::Debug for GhostStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GhostStore")
    }
}

impl GhostStore {
    pub(super) fn new(records: Records) -> Self {
        let state = State {
            records,
            is_holding_back: false,
            room_keys: LruCache::sparse(MAX_CACHED),
            devices: LruCache::sparse(MAX_CACHED),
            identities: LruCache::sparse(MAX_CACHED),
        };
        Self(Arc::new((Mutex::new(state), OnceLock::new())))
    }

    /// Makes the writes from here to [`Self::commit`] one. By itself the machine stores an Olm session's
    /// step before the room key that came with it, and a crash between the two would lose that key for good.
    pub async fn hold_back(&self) {
        self.state().await.is_holding_back = true;
    }

    pub async fn commit(&self) -> Result<()> {
        let mut state = self.state().await;
        state.is_holding_back = false;
        state.records.commit().await
    }

    /// For writes that nothing relies on. They go with the next commit, unless one now could show a takeover.
    pub async fn commit_if_shared(&self) -> Result<()> {
        let mut state = self.state().await;
        state.is_holding_back = false;
        if state.records.is_shared() { state.records.commit().await } else { Ok(()) }
    }

    /// The conformance suite asks for this.
    #[cfg(test)]
    pub fn get_static_account(&self) -> Option<StaticAccountData> {
        self.0.1.get().cloned()
    }

    pub(super) async fn state(&self) -> tokio::sync::MutexGuard<'_, State> {
        self.0.0.lock().await
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, name: Name<'_>) -> Result<Option<T>> {
        self.state().await.records.get(name).await
    }

    pub(super) async fn list<T: DeserializeOwned>(&self, kind: Kind, parent: &str) -> Result<Vec<T>> {
        self.state().await.records.list(kind, parent).await
    }

    pub(super) async fn change(&self, change: impl FnOnce(&mut Records) -> Result<()>) -> Result<()> {
        let mut state = self.state().await;
        change(&mut state.records)?;
        state.save().await
    }

    pub(super) async fn delete(&self, name: Name<'_>) -> Result<()> {
        let mut state = self.state().await;
        state.records.delete(name);
        state.save().await
    }

    async fn room_keys(&self, which: RoomKeys<'_>) -> Result<Vec<InboundGroupSession>> {
        self.state().await.read_room_keys(which).await
    }

    async fn devices(&self, user: &UserId) -> Result<Arc<Devices>> {
        let mut state = self.state().await;
        if let Some(devices) = state.devices.get(user) {
            return Ok(devices.clone());
        }
        let devices = state.records.list::<DeviceData>(Kind::Device, user.as_str()).await?.into_iter();
        let devices = Arc::new(Devices::from_iter(devices.map(|device| (device.device_id().to_owned(), device))));
        state.devices.put(user.to_owned(), devices.clone());
        Ok(devices)
    }

    fn account(&self) -> Result<&StaticAccountData> {
        self.0.1.get().ok_or(CryptoStoreError::AccountUnset)
    }
}

impl State {
    async fn save(&mut self) -> Result<()> {
        if self.is_holding_back { Ok(()) } else { self.records.commit().await }
    }

    async fn read_room_keys(&mut self, which: RoomKeys<'_>) -> Result<Vec<InboundGroupSession>> {
        let unpickle = |(mut pickle, backed_up): (PickledInboundGroupSession, bool)| {
            pickle.backed_up = backed_up;
            Ok(InboundGroupSession::from_pickle(pickle)?)
        };
        self.records.room_keys(which).await?.into_iter().map(unpickle).collect()
    }

    async fn put_sessions(&mut self, changes: &Changes) -> Result<()> {
        for session in &changes.sessions {
            let name = Name(Kind::OlmSession, &session.sender_key().to_base64(), session.session_id());
            self.records.put(name, &session.pickle().await)?;
        }
        for hash in &changes.message_hashes {
            self.records.put(Name(Kind::OlmHash, &hash.sender_key, &hash.hash), &true)?;
        }
        for session in &changes.inbound_group_sessions {
            self.room_keys.pop(session.session_id());
            let name = Name(Kind::RoomKey, session.room_id().as_str(), session.session_id());
            let origin = origin(session.sender_key(), session.sender_data_type());
            self.records.put_room_key(name, &session.pickle().await, &origin, session.backed_up())?;
        }
        for session in &changes.outbound_group_sessions {
            self.records.put(Name(Kind::OutboundSession, "", session.room_id().as_str()), &session.pickle().await)?;
        }
        Ok(())
    }

    fn put_people(&mut self, Changes { devices, identities, .. }: &Changes) -> Result<()> {
        fn name(device: &DeviceData) -> Name<'_> {
            Name(Kind::Device, device.user_id().as_str(), device.device_id().as_str())
        }
        for device in devices.new.iter().chain(&devices.changed) {
            self.devices.pop(device.user_id());
            self.records.put(name(device), device)?;
        }
        for device in &devices.deleted {
            self.devices.pop(device.user_id());
            self.records.delete(name(device));
        }
        for identity in identities.changed.iter().chain(&identities.new) {
            self.identities.pop(identity.user_id());
            self.records.put(Name(Kind::Identity, "", identity.user_id().as_str()), identity)?;
        }
        Ok(())
    }
}

fn origin(sender_key: Curve25519PublicKey, known_as: SenderDataType) -> String {
    format!("{} {}", sender_key.to_base64(), known_as as u8)
}

#[async_trait]
impl CryptoStore for GhostStore {
    type Error = CryptoStoreError;

    async fn save_changes(&self, changes: Changes) -> Result<()> {
        let mut state = self.state().await;
        state.put_sessions(&changes).await?;
        state.put_people(&changes)?;
        // Named one by one, so that a field which the library adds does not compile until it is stored.
        let Changes {
            private_identity,
            backup_version,
            backup_decryption_key,
            dehydrated_device_pickle_key,
            next_batch_token,
            key_requests,
            withheld_session_info,
            room_settings,
            secrets,
            received_room_key_bundles,
            room_key_backups_fully_downloaded,
            rooms_pending_key_bundle,
            sessions: _,
            message_hashes: _,
            inbound_group_sessions: _,
            outbound_group_sessions: _,
            devices: _,
            identities: _,
        } = changes;
        let records = &mut state.records;
        if let Some(identity) = private_identity {
            records.put(IDENTITY, &identity.pickle().await)?;
        }
        backup_version.iter().try_for_each(|version| records.put(BACKUP_VERSION, version))?;
        backup_decryption_key.iter().try_for_each(|key| records.put(BACKUP_KEY, key))?;
        dehydrated_device_pickle_key.iter().try_for_each(|key| records.put(DEHYDRATED_KEY, key))?;
        next_batch_token.iter().try_for_each(|token| records.put(SYNC_TOKEN, token))?;
        for request in key_requests {
            records.put(Name(Kind::KeyRequest, "", request.request_id.as_str()), &request)?;
        }
        for (room, sessions) in withheld_session_info {
            for (session, entry) in sessions {
                records.put(Name(Kind::Withheld, room.as_str(), &session), &entry)?;
            }
        }
        for (room, settings) in room_settings {
            records.put(Name(Kind::RoomSettings, "", room.as_str()), &settings)?;
        }
        for item in secrets {
            records.put(Name(Kind::Secret, item.secret_name.as_str(), &item.secret), &*item.secret)?;
        }
        for bundle in received_room_key_bundles {
            records.put(
                Name(Kind::KeyBundle, bundle.bundle_data.room_id.as_str(), bundle.sender_user.as_str()),
                &bundle,
            )?;
        }
        for room in room_key_backups_fully_downloaded {
            records.put(Name(Kind::BackupDownloaded, "", room.as_str()), &true)?;
        }
        for (room, details) in rooms_pending_key_bundle {
            match (Name(Kind::PendingKeyBundle, "", room.as_str()), details) {
                (name, Some(details)) => records.put(name, &details)?,
                (name, None) => records.delete(name),
            }
        }
        state.save().await
    }

    async fn save_pending_changes(&self, PendingChanges { account }: PendingChanges) -> Result<()> {
        let Some(account) = account else { return Ok(()) };
        self.0.1.get_or_init(|| account.static_data().clone());
        self.change(|records| records.put(ACCOUNT, &account.pickle())).await
    }

    async fn save_inbound_group_sessions(&self, sessions: Vec<InboundGroupSession>, _: Option<&str>) -> Result<()> {
        self.save_changes(Changes { inbound_group_sessions: sessions, ..Default::default() }).await
    }

    async fn load_account(&self) -> Result<Option<Account>> {
        let Some(account) = self.get(ACCOUNT).await?.map(Account::from_pickle).transpose()? else { return Ok(None) };
        self.0.1.get_or_init(|| account.static_data().clone());
        Ok(Some(account))
    }

    async fn load_identity(&self) -> Result<Option<PrivateCrossSigningIdentity>> {
        let identity = self.get(IDENTITY).await?.map(PrivateCrossSigningIdentity::from_pickle);
        identity.transpose().map_err(|_| CryptoStoreError::UnpicklingError)
    }

    async fn get_sessions(&self, sender_key: &str) -> Result<Option<Vec<Session>>> {
        let (own, pickles) = (self.get_own_device().await?, self.list(Kind::OlmSession, sender_key).await?);
        let sessions = pickles.into_iter().map(|pickle| Session::from_pickle(own.as_device_keys().clone(), pickle));
        let sessions: Vec<_> = sessions.collect::<Result<_, _>>().map_err(|_| CryptoStoreError::UnpicklingError)?;
        Ok(Some(sessions).filter(|sessions| !sessions.is_empty()))
    }

    async fn is_message_known(&self, hash: &OlmMessageHash) -> Result<bool> {
        Ok(self.get(Name(Kind::OlmHash, &hash.sender_key, &hash.hash)).await?.unwrap_or_default())
    }

    async fn get_inbound_group_session(&self, room: &RoomId, session: &str) -> Result<Option<InboundGroupSession>> {
        let mut state = self.state().await;
        if let Some(cached) = state.room_keys.get(session).filter(|cached| cached.room_id() == room) {
            return Ok(Some(cached.clone()));
        }
        let stored = state.read_room_keys(RoomKeys::One { room: room.as_str(), session }).await?.pop();
        Ok(stored.inspect(|stored| drop(state.room_keys.put(session.into(), stored.clone()))))
    }

    async fn get_inbound_group_sessions(&self) -> Result<Vec<InboundGroupSession>> {
        self.room_keys(RoomKeys::All).await
    }

    async fn get_inbound_group_sessions_by_room_id(&self, room: &RoomId) -> Result<Vec<InboundGroupSession>> {
        self.room_keys(RoomKeys::OfRoom(room.as_str())).await
    }

    async fn get_inbound_group_sessions_for_device_batch(
        &self,
        sender_key: Curve25519PublicKey,
        known_as: SenderDataType,
        after: Option<String>,
        most: usize,
    ) -> Result<Vec<InboundGroupSession>> {
        self.room_keys(RoomKeys::From { origin: &origin(sender_key, known_as), after: after.as_deref(), most }).await
    }

    async fn inbound_group_session_counts(&self, _: Option<&str>) -> Result<RoomKeyCounts> {
        let (total, backed_up) = self.state().await.records.count_room_keys().await?;
        Ok(RoomKeyCounts { total, backed_up })
    }

    async fn inbound_group_sessions_for_backup(&self, _: &str, most: usize) -> Result<Vec<InboundGroupSession>> {
        self.room_keys(RoomKeys::NotBackedUp { most }).await
    }

    async fn mark_inbound_group_sessions_as_backed_up(&self, _: &str, sessions: &[(&RoomId, &str)]) -> Result<()> {
        let mut state = self.state().await;
        sessions.iter().for_each(|(_, session)| drop(state.room_keys.pop(*session)));
        let names: Vec<_> =
            sessions.iter().map(|(room, session)| Name(Kind::RoomKey, room.as_str(), session)).collect();
        state.records.mark_backed_up(&names).await
    }

    async fn reset_backup_state(&self) -> Result<()> {
        let mut state = self.state().await;
        state.room_keys.clear();
        state.records.mark_none_backed_up().await
    }

    async fn load_backup_keys(&self) -> Result<BackupKeys> {
        Ok(BackupKeys { decryption_key: self.get(BACKUP_KEY).await?, backup_version: self.get(BACKUP_VERSION).await? })
    }

    async fn get_outbound_group_session(&self, room: &RoomId) -> Result<Option<OutboundGroupSession>> {
        let Some(pickle) = self.get(Name(Kind::OutboundSession, "", room.as_str())).await? else { return Ok(None) };
        let own = self.account()?;
        Ok(Some(OutboundGroupSession::from_pickle(own.device_id.clone(), own.identity_keys.clone(), pickle)?))
    }

    async fn get_withheld_info(&self, room: &RoomId, session: &str) -> Result<Option<RoomKeyWithheldEntry>> {
        self.get(Name(Kind::Withheld, room.as_str(), session)).await
    }

    async fn get_withheld_sessions_by_room_id(&self, room: &RoomId) -> Result<Vec<RoomKeyWithheldEntry>> {
        self.list(Kind::Withheld, room.as_str()).await
    }

    async fn get_device(&self, user: &UserId, device: &DeviceId) -> Result<Option<DeviceData>> {
        Ok(self.devices(user).await?.get(device).cloned())
    }

    async fn get_user_devices(&self, user: &UserId) -> Result<Devices> {
        Ok(Arc::unwrap_or_clone(self.devices(user).await?))
    }

    async fn get_own_device(&self) -> Result<DeviceData> {
        let own = self.account()?;
        self.get_device(&own.user_id, &own.device_id).await?.ok_or(CryptoStoreError::AccountUnset)
    }

    async fn get_user_identity(&self, user: &UserId) -> Result<Option<UserIdentityData>> {
        let mut state = self.state().await;
        if let Some(cached) = state.identities.get(user) {
            return Ok(cached.clone());
        }
        let identity: Option<UserIdentityData> = state.records.get(Name(Kind::Identity, "", user.as_str())).await?;
        state.identities.put(user.to_owned(), identity.clone());
        Ok(identity)
    }

    async fn load_tracked_users(&self) -> Result<Vec<TrackedUser>> {
        self.list(Kind::TrackedUser, "").await
    }

    async fn save_tracked_users(&self, users: &[(&UserId, bool)]) -> Result<()> {
        let mut users = users.iter().map(|(user, dirty)| TrackedUser { user_id: (*user).into(), dirty: *dirty });
        self.change(|records| {
            users.try_for_each(|user| records.put(Name(Kind::TrackedUser, "", user.user_id.as_str()), &user))
        })
        .await
    }

    async fn get_outgoing_secret_requests(&self, id: &TransactionId) -> Result<Option<GossipRequest>> {
        self.get(Name(Kind::KeyRequest, "", id.as_str())).await
    }

    async fn get_secret_request_by_info(&self, info: &SecretInfo) -> Result<Option<GossipRequest>> {
        Ok(self.list::<GossipRequest>(Kind::KeyRequest, "").await?.into_iter().find(|request| request.info == *info))
    }

    async fn get_unsent_secret_requests(&self) -> Result<Vec<GossipRequest>> {
        Ok(self
            .list::<GossipRequest>(Kind::KeyRequest, "")
            .await?
            .into_iter()
            .filter(|request| !request.sent_out)
            .collect())
    }

    async fn delete_outgoing_secret_requests(&self, id: &TransactionId) -> Result<()> {
        self.delete(Name(Kind::KeyRequest, "", id.as_str())).await
    }

    async fn get_secrets_from_inbox(&self, name: &SecretName) -> Result<Vec<Zeroizing<String>>> {
        Ok(self.list(Kind::Secret, name.as_str()).await?.into_iter().map(Zeroizing::new).collect())
    }

    async fn delete_secrets_from_inbox(&self, name: &SecretName) -> Result<()> {
        let secrets = self.get_secrets_from_inbox(name).await?;
        let mut state = self.state().await;
        secrets.iter().for_each(|secret| state.records.delete(Name(Kind::Secret, name.as_str(), secret)));
        state.save().await
    }

    async fn load_dehydrated_device_pickle_key(&self) -> Result<Option<DehydratedDeviceKey>> {
        self.get(DEHYDRATED_KEY).await
    }

    async fn delete_dehydrated_device_pickle_key(&self) -> Result<()> {
        self.delete(DEHYDRATED_KEY).await
    }

    async fn get_room_settings(&self, room: &RoomId) -> Result<Option<RoomSettings>> {
        self.get(Name(Kind::RoomSettings, "", room.as_str())).await
    }

    async fn get_received_room_key_bundle_data(
        &self,
        room: &RoomId,
        user: &UserId,
    ) -> Result<Option<StoredRoomKeyBundleData>> {
        self.get(Name(Kind::KeyBundle, room.as_str(), user.as_str())).await
    }

    async fn get_pending_key_bundle_details_for_room(
        &self,
        room: &RoomId,
    ) -> Result<Option<RoomPendingKeyBundleDetails>> {
        self.get(Name(Kind::PendingKeyBundle, "", room.as_str())).await
    }

    async fn get_all_rooms_pending_key_bundles(&self) -> Result<Vec<RoomPendingKeyBundleDetails>> {
        self.list(Kind::PendingKeyBundle, "").await
    }

    async fn has_downloaded_all_room_keys(&self, room: &RoomId) -> Result<bool> {
        Ok(self.get(Name(Kind::BackupDownloaded, "", room.as_str())).await?.unwrap_or_default())
    }

    async fn get_custom_value(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.get::<Base64>(Name(Kind::Custom, "", key)).await?.map(Base64::into_inner))
    }

    async fn set_custom_value(&self, key: &str, value: Vec<u8>) -> Result<()> {
        self.change(|records| records.put(Name(Kind::Custom, "", key), &<Base64>::new(value))).await
    }

    async fn remove_custom_value(&self, key: &str) -> Result<()> {
        self.delete(Name(Kind::Custom, "", key)).await
    }

    /// Among the users of this store. Between processes it is the epoch that excludes.
    async fn try_take_leased_lock(
        &self,
        lease_ms: u32,
        key: &str,
        holder: &str,
    ) -> Result<Option<CrossProcessLockGeneration>> {
        let (mut state, name) = (self.state().await, Name(Kind::Lock, "", key));
        let now = u64::from(MilliSecondsSinceUnixEpoch::now().get());
        let generation = match state.records.get::<(String, u64, CrossProcessLockGeneration)>(name).await? {
            None => 1,
            Some((held_by, _, generation)) if held_by == holder => generation,
            Some((_, until, generation)) if until < now => generation + 1,
            Some(_) => return Ok(None),
        };
        state.records.put(name, &(holder, now + u64::from(lease_ms), generation))?;
        state.save().await.map(|()| Some(generation))
    }

    async fn next_batch_token(&self) -> Result<Option<String>> {
        self.get(SYNC_TOKEN).await
    }

    /// The connection is the process's, and outlives any one ghost.
    async fn close(&self) -> Result<()> {
        Ok(())
    }

    async fn reopen(&self) -> Result<()> {
        Ok(())
    }

    async fn get_size(&self) -> Result<Option<usize>> {
        Ok(None)
    }
}
