//! One page of to-device messages, taken in as one commit.

use std::collections::BTreeMap;

use matrix_sdk_common::deserialized_responses::ProcessedToDeviceEvent;
use ruma::{OwnedDeviceId, OwnedUserId, events::AnyToDeviceEvent, serde::Raw};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use sha2::{Digest, Sha256};
use sotto_common::fail_point;
use sotto_proto::KeyLanded;

use super::{Ghost, key_requests::NamedSession};
use crate::fault::Fault;

const LAST_PAGE: &str = "sotto.last_page";
/// Anyone can send requests, and each decline is a call to the homeserver.
const MAX_DECLINES_PER_PAGE: usize = 4;

#[derive(Deserialize)]
struct VerificationRequest {
    from_device: OwnedDeviceId,
    transaction_id: String,
}

/// What is left to do once a page is committed.
#[derive(Default)]
struct Aftermath {
    /// The sessions of which there is news: a key, or word that none will come.
    sessions: Vec<NamedSession>,
    has_keys: bool,
    has_olm_steps: bool,
    unreadable: Vec<Raw<AnyToDeviceEvent>>,
    verifications: Vec<(OwnedUserId, VerificationRequest)>,
}

impl Ghost {
    pub async fn take_messages(&mut self, events: Vec<Raw<AnyToDeviceEvent>>) -> Result<(), Fault> {
        if events.is_empty() {
            return Ok(());
        }
        // The last page comes again after a restart, and a repeated Olm message looks like a broken session.
        let fed_before: Vec<String> = self.machine.store().get_value(LAST_PAGE).await?.unwrap_or_default();
        let page: Vec<_> = events.iter().map(|event| hex::encode(Sha256::digest(event.json().get()))).collect();
        let mut aftermath = Aftermath::default();
        self.store.hold_back().await;
        // One at a time: within one call the last copy of a session wins, which lets a member claim another's.
        for (event, hash) in events.into_iter().zip(&page) {
            match fed_before.contains(hash) {
                // A crash may have come before the homeserver was told.
                true => aftermath.has_olm_steps = true,
                false => self.take_message(event, &mut aftermath).await?,
            }
        }
        self.machine.store().set_value(LAST_PAGE, &page).await?;
        if aftermath.has_keys {
            fail_point("room_key_received_pre_persist").await;
            self.chores.soon();
        }
        self.store.commit().await?;
        self.follow_up(aftermath).await;
        Ok(())
    }

    async fn take_message(&mut self, event: Raw<AnyToDeviceEvent>, aftermath: &mut Aftermath) -> Result<(), Fault> {
        let (processed, mut keys) = self.feed(vec![event.clone()], &BTreeMap::new(), None).await?;
        for processed in processed {
            let raw = processed.as_raw();
            aftermath.has_olm_steps |= matches!(processed, ProcessedToDeviceEvent::Decrypted { .. });
            match (&processed, &*field::<String>(raw, "type").unwrap_or_default()) {
                (ProcessedToDeviceEvent::UnableToDecrypt { .. }, _) => aftermath.unreadable.push(event.clone()),
                (ProcessedToDeviceEvent::Decrypted { .. }, "m.forwarded_room_key") => {
                    keys.extend(self.take_forwarded_key(&event).await?);
                }
                (ProcessedToDeviceEvent::Decrypted { .. }, "m.room_key") if let Some(named) = field(raw, "content") => {
                    self.vouch_for_restored_key(&event, &named).await?;
                }
                (_, "m.room_key.withheld") => aftermath.sessions.extend(field(raw, "content")),
                (_, "m.key.verification.request") => {
                    aftermath.verifications.extend(field(raw, "sender").zip(field(raw, "content")))
                }
                _ => {}
            }
        }
        aftermath.has_keys |= !keys.is_empty();
        aftermath
            .sessions
            .extend(keys.into_iter().map(|key| NamedSession { room_id: key.room_id, session_id: key.session_id }));
        Ok(())
    }

    async fn follow_up(&mut self, Aftermath { sessions, has_olm_steps, unreadable, verifications, .. }: Aftermath) {
        if has_olm_steps {
            self.chores.advance_generation_now();
        }
        for NamedSession { room_id, session_id } in sessions {
            if self.awaited.arrived(&room_id, &session_id) {
                // With nobody watching there is nobody to wake: a new watcher retries everything.
                let _ = self.surroundings.landed.send(Some(KeyLanded { room_id: room_id.into(), session_id }));
            }
        }
        unreadable.iter().for_each(|event| self.note_unreadable(event));
        for (user, request) in verifications.into_iter().take(MAX_DECLINES_PER_PAGE) {
            let reason = "Ask the agent's operator to start the verification.";
            let cancel = json!({ "transaction_id": request.transaction_id, "code": "m.user", "reason": reason });
            // If this fails, the request times out by itself.
            let _ = self
                .homeserver
                .send_plain(&user, request.from_device.into(), "m.key.verification.cancel", &cancel)
                .await;
        }
    }
}

fn field<T: DeserializeOwned>(event: &Raw<AnyToDeviceEvent>, name: &str) -> Option<T> {
    event.get_field(name).ok()?
}
