//! Sync on demand: takes in room keys and device changes, and keeps the one-time keys topped up.

use std::{collections::BTreeMap, time::Duration};

use matrix_sdk_common::deserialized_responses::ProcessedToDeviceEvent;
use matrix_sdk_crypto::{DecryptionSettings, EncryptionSyncChanges, TrustRequirement, store::types::RoomKeyInfo};
use ruma::{
    OneTimeKeyAlgorithm, UInt, UserId, api::client::keys::upload_keys::v3 as upload, events::AnyToDeviceEvent,
    serde::Raw,
};
use sotto_common::{backoff::Backoff, homeserver};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{FRESHNESS, Ghost, provision::stopped, rollback::ROLLED_BACK};
use crate::{
    fault::Fault,
    findings::Finding,
    homeserver::{E2ee, SyncCursor, Synced},
};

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
        // A sync has the homeserver delete the last page.
        self.finish_urgent_chores().await?;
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
        let synced = match result.inspect_err(|_| self.inbox.cursor = SyncCursor::default()) {
            // Each homeserver has its own code for a device that is gone.
            Err(error) if error.is_final() => return Err(Fault::Outdated("the homeserver has refused its sync")),
            synced => synced?,
        };
        let drained = synced.drained_the_inbox();
        let (to_device, e2ee) = (synced.extensions.to_device, synced.extensions.e2ee);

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
            self.refill_keys(e2ee).await?;
        }
        Ok(drained)
    }

    async fn refill_keys(&mut self, e2ee: E2ee) -> Result<(), Fault> {
        const ALGORITHM: OneTimeKeyAlgorithm = OneTimeKeyAlgorithm::SignedCurve25519;
        let left = match (e2ee.device_one_time_keys_count.get(&ALGORITHM), self.inbox.upkeep_is_due) {
            (Some(left), is_due) if is_due || *left < UInt::from(FEWEST_ONE_TIME_KEYS) => *left,
            // A count that a sync leaves out is unchanged. An upload of nothing always returns it.
            (None, true) => {
                let counts = self.homeserver.upload_keys(&upload::Request::new()).await?.one_time_key_counts;
                counts.get(&ALGORITHM).copied().unwrap_or_default()
            }
            _ => return Ok(()),
        };
        self.feed(Vec::new(), &[(ALGORITHM, left)].into(), e2ee.device_unused_fallback_key_types.as_deref()).await?;
        self.upload_keys().await?;
        self.inbox.upkeep_is_due = false;
        Ok(())
    }

    pub async fn feed(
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
        let Some((id, keys)) = self.machine.upload_device_keys().await? else { return Ok(()) };
        let response = match self.homeserver.upload_keys(&keys).await {
            // "One time key already exists": an older copy of the store is making key IDs again.
            Err(error) if error.is_final() && self.was_published().await? => {
                self.report(Finding::StoreRolledBack, self.machine.user_id(), self.machine.device_id().as_str());
                self.require_new_device().await?;
                return Err(ROLLED_BACK);
            }
            Err(error) if error.is_final() => {
                return Err(stopped(self.machine.user_id(), "has keys that the homeserver will not take"));
            }
            response => response?,
        };
        self.machine.mark_request_as_sent(&id, &response).await?;
        Ok(())
    }
}
