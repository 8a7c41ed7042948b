//! Asks a sender's device for a missing room key, and takes the key if that very device sends it.
//!
//! The machine does neither: it asks only the ghost's own devices, and discards what anyone else forwards.

use matrix_sdk_crypto::{
    olm::InboundGroupSession,
    store::{CryptoStore, types::RoomKeyInfo},
    types::events::{
        olm_v1::DecryptedForwardedRoomKeyEvent,
        room::encrypted::{EncryptedToDeviceEvent, OlmV1Curve25519AesSha2Content, ToDeviceEncryptedEventContent},
    },
    vodozemac::olm::OlmMessage,
};
use ruma::{
    DeviceKeyAlgorithm, OwnedDeviceId, OwnedRoomId, RoomId, TransactionId, UserId, events::AnyToDeviceEvent,
    serde::Raw, to_device::DeviceIdOrAllDevices,
};
use secrecy::zeroize::Zeroizing;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::Ghost;
use crate::fault::Fault;

/// What an encrypted event says of its session. Newer clients may leave out the last two.
#[derive(Deserialize)]
pub struct SessionHint {
    pub session_id: String,
    device_id: Option<OwnedDeviceId>,
    sender_key: Option<String>,
}

/// The session that a to-device event is about.
#[derive(Deserialize)]
pub struct NamedSession {
    pub room_id: OwnedRoomId,
    pub session_id: String,
}

/// Stored, so that a restart does not start the count again.
fn counter(session: &str) -> String {
    format!("sotto.key_requests.{session}")
}

impl Ghost {
    /// Asks once more, if fewer than `due` requests have been made and the ghost's budget allows.
    pub async fn request_key(
        &mut self,
        room: &RoomId,
        sender: &UserId,
        hint: &SessionHint,
        due: usize,
    ) -> Result<(), Fault> {
        let made = self.requests_made(&hint.session_id).await?;
        if made >= due || sender == self.machine.user_id() || !self.awaited.spend_request(Instant::now()) {
            return Ok(());
        }
        self.machine.store().set_value(&counter(&hint.session_id), &(made + 1)).await?;
        let mut body = json!({ "algorithm": "m.megolm.v1.aes-sha2", "room_id": room, "session_id": hint.session_id });
        if let Some(key) = &hint.sender_key {
            body["sender_key"] = json!(key);
        }
        let content = json!({
            "action": "request", "body": body, "request_id": TransactionId::new(),
            "requesting_device_id": self.machine.device_id(),
        });
        let device = hint.device_id.clone().map_or(DeviceIdOrAllDevices::AllDevices, Into::into);
        let send = async {
            // The machine reads a forwarded key only from a device that it knows.
            self.refresh_devices(&[sender]).await?;
            Ok(self.homeserver.send_plain(sender, device, "m.room_key_request", &content).await?)
        };
        match send.await {
            Err(Fault::Homeserver(error)) => tracing::debug!(%error, "a key request was not sent"),
            sent => sent?,
        }
        Ok(())
    }

    /// `encrypted` is an event that the machine has just found to be a forwarded key, and has not yet committed.
    pub async fn take_forwarded_key(&self, encrypted: &Raw<AnyToDeviceEvent>) -> Result<Option<RoomKeyInfo>, Fault> {
        let Some(olm) = olm_content(encrypted) else { return Ok(None) };
        let Some(plaintext) = self.decrypt_again(&olm).await? else { return Ok(None) };
        let Ok(event) = serde_json::from_str::<DecryptedForwardedRoomKeyEvent>(&plaintext) else { return Ok(None) };
        let Ok(offered) = InboundGroupSession::try_from(&event) else { return Ok(None) };

        let signing_key = offered.signing_keys().get(&DeviceKeyAlgorithm::Ed25519).and_then(|key| key.ed25519());
        let is_from_its_maker = offered.sender_key() == olm.sender_key && signing_key == Some(event.keys.ed25519);
        let stored = self.store.get_inbound_group_session(offered.room_id(), offered.session_id()).await?;
        let is_news = stored.is_none_or(|stored| {
            stored.sender_key() == offered.sender_key() && stored.first_known_index() > offered.first_known_index()
        });
        if !is_from_its_maker || !is_news || self.requests_made(offered.session_id()).await? == 0 {
            return Ok(None);
        }
        self.save_as_authentic(&offered).await?;
        Ok(Some((&offered).into()))
    }

    /// A session's maker has sent its key. If the machine has kept an imported copy, that now counts as theirs.
    pub async fn vouch_for_restored_key(
        &self,
        encrypted: &Raw<AnyToDeviceEvent>,
        named: &NamedSession,
    ) -> Result<(), Fault> {
        let stored = self.store.get_inbound_group_session(&named.room_id, &named.session_id).await?;
        match (stored, olm_content(encrypted)) {
            (Some(stored), Some(olm)) if stored.has_been_imported() && stored.sender_key() == olm.sender_key => {
                self.save_as_authentic(&stored).await
            }
            _ => Ok(()),
        }
    }

    pub async fn save_as_authentic(&self, session: &InboundGroupSession) -> Result<(), Fault> {
        let mut pickle = session.pickle().await;
        pickle.imported = false;
        let session =
            InboundGroupSession::from_pickle(pickle).map_err(|_| Fault::Store("a room key is damaged".into()))?;
        Ok(self.store.save_inbound_group_sessions(vec![session], None).await?)
    }

    /// The machine wipes the key from what it returns. The committed sessions are still a step behind, and stay so.
    async fn decrypt_again(&self, olm: &OlmV1Curve25519AesSha2Content) -> Result<Option<Zeroizing<String>>, Fault> {
        let Some(committed) = self.surroundings.store.view(self.machine.user_id()).await? else { return Ok(None) };
        let Some(mut account) = committed.load_account().await? else { return Ok(None) };
        for mut session in committed.get_sessions(&olm.sender_key.to_base64()).await?.unwrap_or_default() {
            if let Ok(plaintext) = session.decrypt(&olm.ciphertext).await {
                return Ok(Some(plaintext.into()));
            }
        }
        let OlmMessage::PreKey(message) = &olm.ciphertext else { return Ok(None) };
        let created = account.create_inbound_session(olm.sender_key, account.device_keys(), message);
        Ok(created.ok().map(|created| created.plaintext.into()))
    }

    async fn requests_made(&self, session: &str) -> Result<usize, Fault> {
        Ok(self.machine.store().get_value(&counter(session)).await?.unwrap_or_default())
    }
}

fn olm_content(event: &Raw<AnyToDeviceEvent>) -> Option<Box<OlmV1Curve25519AesSha2Content>> {
    match event.deserialize_as_unchecked::<EncryptedToDeviceEvent>().ok()?.content {
        ToDeviceEncryptedEventContent::OlmV1Curve25519AesSha2(content) => Some(content),
        _ => None,
    }
}
