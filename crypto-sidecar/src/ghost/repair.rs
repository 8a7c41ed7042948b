//! Mends Olm sessions that a rollback, on either side, has left unreadable.

use std::{collections::HashMap, time::Duration};

use matrix_sdk_crypto::{CollectStrategy, types::requests::ToDeviceRequest};
use ruma::{OwnedUserId, TransactionId, events::AnyToDeviceEvent, serde::Raw};
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::Ghost;
use crate::{fault::Fault, findings::Finding};

/// Anyone can send garbage, so each repair is made at most once in this time.
const REPAIR_INTERVAL: Duration = Duration::from_hours(1);
const MAX_REPAIRS_PER_INTERVAL: usize = 256;
const MAX_REPAIRS_PER_SENDER: usize = 8;
/// Above what a device ever has on the homeserver.
const MAX_KEYS_WITHDRAWN: usize = 200;

#[derive(Default)]
pub struct Repairs {
    /// By sender and identity key.
    begun: HashMap<(OwnedUserId, String), Instant>,
    waiting: Vec<(OwnedUserId, String)>,
    /// A message was made with a one-time key that this store does not have.
    has_stray_keys: bool,
    withdrawn_at: Option<Instant>,
}

impl Ghost {
    pub fn note_unreadable(&mut self, event: &Raw<AnyToDeviceEvent>) {
        #[derive(Deserialize)]
        struct Olm {
            sender: OwnedUserId,
            content: Content,
        }
        #[derive(Deserialize)]
        struct Content {
            sender_key: String,
            ciphertext: HashMap<String, Message>,
        }
        #[derive(Deserialize)]
        struct Message {
            r#type: u8,
        }

        let Ok(Olm { sender, content }) = serde_json::from_str(event.json().get()) else { return };
        let (repairs, device) = (&mut self.repairs, (sender, content.sender_key));
        repairs.begun.retain(|_, at| at.elapsed() < REPAIR_INTERVAL);
        let of_sender = repairs.begun.keys().filter(|(sender, _)| *sender == device.0).count();
        if repairs.begun.len() < MAX_REPAIRS_PER_INTERVAL
            && of_sender < MAX_REPAIRS_PER_SENDER
            && !repairs.begun.contains_key(&device)
        {
            repairs.has_stray_keys |= content.ciphertext.values().any(|message| message.r#type == 0);
            repairs.begun.insert(device.clone(), Instant::now());
            repairs.waiting.push(device);
            self.chores.soon();
        }
    }

    /// Opens a new session with each such device, which then sends its room keys again.
    pub async fn repair(&mut self) -> Result<(), Fault> {
        while let Some((user, identity_key)) = self.repairs.waiting.pop() {
            if user != self.machine.user_id() {
                self.refresh_devices(&[&user]).await?;
            }
            let devices = self.machine.get_user_devices(&user, None).await?;
            let wedged = devices
                .devices()
                .find(|device| device.curve25519_key().is_some_and(|key| key.to_base64() == identity_key));
            if let Some(device) = wedged.filter(|device| !device.is_our_own_device()) {
                self.report(Finding::OlmSessionWedged, &user, device.device_id().as_str());
                let claimed = self.homeserver.claim_key(&user, device.device_id()).await?;
                self.machine.mark_request_as_sent(&TransactionId::new(), &claimed).await?;
                if let Ok(dummy) = device.encrypt_event_raw("m.dummy", &json!({}), CollectStrategy::AllDevices).await {
                    let message =
                        ToDeviceRequest::new(&user, device.device_id().to_owned(), "m.room.encrypted", dummy.cast());
                    self.advance_generation().await?;
                    self.homeserver.send_to_device(&message).await?;
                }
            }
        }
        let may_withdraw = self.repairs.withdrawn_at.is_none_or(|at| at.elapsed() > REPAIR_INTERVAL);
        if std::mem::take(&mut self.repairs.has_stray_keys) && may_withdraw {
            self.repairs.withdrawn_at = Some(Instant::now());
            self.withdraw_one_time_keys().await?;
            self.drain_inbox().await?;
        }
        Ok(())
    }

    /// Claims the ghost's own one-time keys, which is the only way to take them off the homeserver.
    async fn withdraw_one_time_keys(&self) -> Result<(), Fault> {
        let (user, device) = (self.machine.user_id(), self.machine.device_id());
        for _ in 0..MAX_KEYS_WITHDRAWN {
            let claimed = self.homeserver.claim_key(user, device).await?.one_time_keys;
            let mut keys = claimed.values().flat_map(|devices| devices.values()).flat_map(|keys| keys.values());
            if keys.all(|key| key.get_field("fallback").ok().flatten() == Some(true)) {
                break;
            }
        }
        Ok(())
    }
}
