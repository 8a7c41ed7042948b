//! Sync on demand: takes in room keys and device changes, and keeps the one-time keys topped up.

use std::{collections::BTreeMap, time::Duration};

use matrix_sdk_common::deserialized_responses::ProcessedToDeviceEvent;
use matrix_sdk_crypto::{DecryptionSettings, EncryptionSyncChanges, TrustRequirement, store::types::RoomKeyInfo};
use ruma::{OneTimeKeyAlgorithm, UInt, UserId, events::AnyToDeviceEvent, serde::Raw};
use sha2::{Digest, Sha256};
use sotto_common::{backoff::Backoff, fail_point, homeserver};
use sotto_proto::KeyLanded;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    FRESHNESS, Ghost,
    provision::{STOPPED, stopped},
};
use crate::{
    fault::Fault,
    findings::Finding,
    homeserver::{SyncCursor, Synced},
};

const LAST_PAGE: &str = "sotto.last_page";
const LONG_POLL: Duration = Duration::from_secs(30);
/// Half of what the machine publishes, so that a refill is rare on the path of an answer.
const FEWEST_ONE_TIME_KEYS: u32 = 25;
/// Past this many pages a flooded inbox yields to the ghost's other work, and is taken up again.
const MAX_PAGES_PER_DRAIN: usize = 100;
/// The machine takes every key; `open` judges its sender, and only when that matters.
pub const DECRYPT_ALL: DecryptionSettings =
    DecryptionSettings { sender_device_trust_requirement: TrustRequirement::Untrusted };

/// A sync's result, and when its request began.
pub type Polled = (Instant, Result<Synced, homeserver::Error>);

#[derive(Default)]
pub struct Inbox {
    /// Kept in memory only. After a restart the homeserver repeats the last page, which is skipped.
    cursor: SyncCursor,
    /// When the latest sync that emptied the inbox began.
    drained_at: Option<Instant>,
    long_poll: Option<AbortOnDropHandle<Polled>>,
    failed_polls: u32,
    pub upkeep_is_due: bool,
}

impl Inbox {
    pub fn drained_at(&self) -> Option<Instant> {
        self.drained_at
    }

    /// Whether a key would be taken in the moment that it reached the homeserver.
    pub fn is_listening(&self) -> bool {
        self.long_poll.is_some() && self.failed_polls == 0 && self.drained_at.is_some()
    }

    /// The result of the long poll, if one is under way. Dropping this future keeps the poll.
    pub async fn polled(&mut self) -> Option<Polled> {
        let polled = self.long_poll.as_mut()?.await;
        self.long_poll = None;
        polled.ok()
    }
}

impl Ghost {
    /// Keeps a long poll open exactly while some key is awaited.
    pub fn poll_while_waiting(&mut self) {
        if !self.awaited.any(Instant::now()) {
            self.inbox.long_poll = None;
        } else if self.inbox.long_poll.is_none() {
            let (homeserver, cursor) = (self.homeserver.clone(), self.inbox.cursor.clone());
            let pause = self.inbox.failed_polls.checked_sub(1).map(|earlier| Backoff::RECONNECT.delay(earlier));
            let poll = async move {
                sleep(pause.unwrap_or_default()).await;
                (Instant::now(), homeserver.sync(cursor, LONG_POLL).await)
            };
            self.inbox.long_poll = Some(AbortOnDropHandle::new(tokio::spawn(poll)));
        }
    }

    pub async fn finish_poll(&mut self, (began, result): Polled) -> Result<(), Fault> {
        self.inbox.failed_polls = if result.is_ok() { 0 } else { self.inbox.failed_polls.saturating_add(1) };
        self.take_in(began, result).await.map(drop)
    }

    /// Syncs, unless a sync that began at `moment` or later has already emptied the inbox.
    pub async fn sync_since(&mut self, moment: Instant) -> Result<(), Fault> {
        if self.inbox.drained_at.is_some_and(|drained| drained >= moment) { Ok(()) } else { self.drain_inbox().await }
    }

    pub async fn drain_inbox(&mut self) -> Result<(), Fault> {
        self.inbox.long_poll = None;
        for _ in 0..MAX_PAGES_PER_DRAIN {
            let began = Instant::now();
            let result = self.homeserver.sync(self.inbox.cursor.clone(), Duration::ZERO).await;
            if self.take_in(began, result).await? {
                return Ok(());
            }
        }
        Err(Fault::Busy)
    }

    /// Stores one page, and only then moves the cursor. Returns whether the inbox is now empty.
    async fn take_in(&mut self, began: Instant, result: Result<Synced, homeserver::Error>) -> Result<bool, Fault> {
        // A homeserver that was away may be back from a backup, where an old position silently skips changes.
        let synced = result.inspect_err(|_| self.inbox.cursor = SyncCursor::default())?;
        let drained = synced.drained_the_inbox();
        let (to_device, mut e2ee) = (synced.extensions.to_device, synced.extensions.e2ee);

        if synced.started_over {
            self.devices.forget_all();
            // A ghost that has only just been loaded was checked then.
            if self.reconciled_at.elapsed() > FRESHNESS {
                self.chores.check_standing_soon();
            }
        }
        for user in e2ee.device_lists.changed.iter().chain(&e2ee.device_lists.left) {
            if let Ok(user) = <&UserId>::try_from(user.as_str()) {
                self.devices.note_change(user);
                if user == self.machine.user_id() {
                    self.chores.check_standing_soon();
                }
            }
        }
        // With nothing to acknowledge no cursor is kept, so none can go stale.
        let acknowledge = (!to_device.events.is_empty()).then_some(to_device.next_batch);
        self.take_messages(to_device.events).await?;
        self.inbox.cursor = SyncCursor { pos: Some(synced.pos), acknowledge };

        // Only after the last page: the messages still waiting were made with the keys that a refill could push out.
        if drained {
            self.inbox.drained_at = Some(began);
            let left = *e2ee.device_one_time_keys_count.entry(OneTimeKeyAlgorithm::SignedCurve25519).or_default();
            if self.inbox.upkeep_is_due || left < UInt::from(FEWEST_ONE_TIME_KEYS) {
                let unused_fallback = Some(&e2ee.device_unused_fallback_key_types[..]);
                self.feed(Vec::new(), &e2ee.device_one_time_keys_count, unused_fallback).await?;
                self.upload_keys().await?;
                self.inbox.upkeep_is_due = false;
            }
        }
        Ok(drained)
    }

    async fn take_messages(&mut self, events: Vec<Raw<AnyToDeviceEvent>>) -> Result<(), Fault> {
        if events.is_empty() {
            return Ok(());
        }
        // The last page comes again after a restart, and a repeated Olm message looks like a broken session.
        let fed_before: Vec<String> = self.machine.store().get_value(LAST_PAGE).await?.unwrap_or_default();
        let page: Vec<_> = events.iter().map(|event| hex::encode(Sha256::digest(event.json().get()))).collect();
        let (mut unreadable, mut keys) = (Vec::new(), Vec::new());
        self.store.hold_back().await;
        // One at a time: within one call the last copy of a session wins, which lets a member claim another's.
        for (event, _) in events.into_iter().zip(&page).filter(|(_, hash)| !fed_before.contains(hash)) {
            let (processed, received) = self.feed(vec![event], &BTreeMap::new(), None).await?;
            keys.extend(received);
            unreadable.extend(processed.into_iter().filter_map(|event| match event {
                ProcessedToDeviceEvent::UnableToDecrypt { encrypted_event, .. } => Some(encrypted_event),
                _ => None,
            }));
        }
        self.machine.store().set_value(LAST_PAGE, &page).await?;
        if !keys.is_empty() {
            fail_point("room_key_received_pre_persist").await;
            self.chores.back_up_soon();
        }
        self.store.commit().await?;
        for RoomKeyInfo { room_id, session_id, .. } in keys {
            if self.awaited.arrived(&room_id, &session_id) {
                // With nobody watching there is nobody to wake: a new watcher retries everything.
                let _ = self.surroundings.landed.send(Some(KeyLanded { room_id: room_id.into(), session_id }));
            }
        }
        for event in unreadable {
            self.note_unreadable(&event);
        }
        Ok(())
    }

    async fn feed(
        &mut self,
        to_device_events: Vec<Raw<AnyToDeviceEvent>>,
        one_time_keys_counts: &BTreeMap<OneTimeKeyAlgorithm, UInt>,
        unused_fallback_keys: Option<&[OneTimeKeyAlgorithm]>,
    ) -> Result<(Vec<ProcessedToDeviceEvent>, Vec<RoomKeyInfo>), Fault> {
        let changes = EncryptionSyncChanges {
            to_device_events,
            changed_devices: &Default::default(),
            one_time_keys_counts,
            unused_fallback_keys,
            next_batch_token: None,
        };
        Ok(self.machine.receive_sync_changes(changes, &DECRYPT_ALL).await?)
    }

    async fn upload_keys(&mut self) -> Result<(), Fault> {
        if let Some((id, keys)) = self.machine.upload_device_keys().await? {
            let response = match self.homeserver.upload_keys(&keys).await {
                // "One time key already exists": an older copy of the store is making key IDs again.
                Err(error) if error.is_final() => {
                    self.report(Finding::StoreRolledBack, self.machine.user_id(), self.machine.device_id().as_str());
                    self.withdraw_one_time_keys().await?;
                    match self.homeserver.upload_keys(&keys).await {
                        Err(error) if error.is_final() => {
                            let how = "has keys that the homeserver will not take";
                            self.machine.store().set_value(STOPPED, &Some(how)).await?;
                            return Err(stopped(self.machine.user_id(), how));
                        }
                        response => response?,
                    }
                }
                response => response?,
            };
            self.machine.mark_request_as_sent(&id, &response).await?;
        }
        Ok(())
    }
}
