//! Decrypts events, and ties each to a current device of its sender.

use std::time::Duration;

use matrix_sdk_common::deserialized_responses::{VerificationLevel, VerificationState};
use matrix_sdk_crypto::{
    MegolmError,
    olm::{InboundGroupSession, SenderData},
    types::{
        events::room::encrypted::{EncryptedEvent, RoomEventEncryptionScheme},
        requests::AnyOutgoingRequest,
    },
    vodozemac::{Curve25519PublicKey, Ed25519PublicKey, megolm::DecryptionError},
};
use ruma::{DeviceKeyAlgorithm, OwnedRoomId, RoomId, UserId, events::Mentions, serde::Raw};
use serde::Deserialize;
use serde_json::Value;
use sotto_proto::{Plaintext, Purpose, Unopened};
use tokio::time::Instant;

use super::{FRESHNESS, Ghost};
use crate::fault::Fault;

pub struct OpenEvents {
    pub room: OwnedRoomId,
    pub events: Vec<String>,
    pub synced_since: Instant,
    pub purpose: Purpose,
    pub watch_for: Duration,
}

pub type Opening = Result<Plaintext, Unopened>;

/// The keys of the device that a session's key came from.
type Origin = (Curve25519PublicKey, Ed25519PublicKey);

/// A well-formed Megolm event.
struct Sealed {
    raw: Raw<EncryptedEvent>,
    event: EncryptedEvent,
    session: String,
}

impl Sealed {
    fn parse(json: String) -> Option<Self> {
        let raw = Raw::<EncryptedEvent>::from_json_string(json).ok()?;
        let event = raw.deserialize().ok()?;
        let RoomEventEncryptionScheme::MegolmV1AesSha2(megolm) = &event.content.scheme else { return None };
        Some(Self { session: megolm.session_id.clone(), raw, event })
    }
}

impl Ghost {
    pub async fn open(&mut self, mut request: OpenEvents) -> Result<Vec<Opening>, Fault> {
        if request.purpose != Purpose::Peek {
            request.synced_since = self.sync_afresh(request.synced_since).await?;
        }
        let mut openings = Vec::with_capacity(request.events.len());
        for json in std::mem::take(&mut request.events) {
            openings.push(match Sealed::parse(json) {
                Some(sealed) => self.open_one(&request, &sealed).await?,
                None => Err(Unopened::Undecryptable),
            });
        }
        Ok(openings)
    }

    async fn open_one(&mut self, request: &OpenEvents, sealed: &Sealed) -> Result<Opening, Fault> {
        let mut decrypted = self.decrypt(&request.room, sealed).await?;
        // While a long poll is open, a flood of keyless events costs the homeserver nothing more.
        let will_be_woken = self.inbox.is_listening() && !request.watch_for.is_zero();
        if matches!(decrypted, Err(Unopened::KeyMissing)) && !will_be_woken {
            self.sync_since(request.synced_since).await?;
            decrypted = self.decrypt(&request.room, sealed).await?;
        }
        match decrypted {
            Ok((plaintext, origin)) if request.purpose != Purpose::Peek => {
                let verdict = self.authenticate(&request.room, request.purpose, request.synced_since, sealed, &origin);
                let is_authorised = request.purpose == Purpose::Authorise;
                Ok(verdict.await?.map(|()| Plaintext { is_authorised, ..plaintext }))
            }
            // A refusal is asked for again, so a sender whose server may not answer is left to that call.
            Ok((plaintext, origin)) if self.current.contains(&sealed.event.sender) && self.is_listed_in(&plaintext) => {
                let since = self.sync_afresh(request.synced_since).await?;
                let verdict = self.authenticate(&request.room, Purpose::Authorise, since, sealed, &origin).await?;
                Ok(Ok(Plaintext { is_authorised: verdict.is_ok(), ..plaintext }))
            }
            Ok((plaintext, _)) => Ok(Ok(plaintext)),
            Err(Unopened::KeyMissing) => {
                self.await_key(request, sealed).await?;
                Ok(Err(Unopened::KeyMissing))
            }
            Err(reason) => Ok(Err(reason)),
        }
    }

    /// Returns the moment since which the inbox has been drained: `since`, unless that is too long ago.
    async fn sync_afresh(&mut self, since: Instant) -> Result<Instant, Fault> {
        let since = since.max(super::ago(FRESHNESS));
        self.sync_since(since).await.map(|()| since)
    }

    fn is_listed_in(&self, plaintext: &Plaintext) -> bool {
        #[derive(Deserialize)]
        struct Content {
            #[serde(rename = "m.mentions")]
            mentions: Mentions,
        }

        let content = serde_json::from_str::<Content>(&plaintext.content);
        content.is_ok_and(|content| content.mentions.user_ids.contains(self.machine.user_id()))
    }

    /// The machine's `decrypt_room_event` would parse the event again, and rate its sender each time.
    async fn decrypt(&self, room: &RoomId, sealed: &Sealed) -> Result<Result<(Plaintext, Origin), Unopened>, Fault> {
        let decrypt = async {
            let session = self.machine.store().get_inbound_group_session(room, &sealed.session).await?;
            let session = session.ok_or(MegolmError::MissingRoomKey(None))?;
            Ok((session.decrypt(&sealed.event).await?, self.origin(&session, &sealed.event.sender).await?))
        };
        let ((payload, message_index), origin) = match decrypt.await {
            Ok(decrypted) => decrypted,
            Err(MegolmError::MissingRoomKey(_) | MegolmError::Decryption(DecryptionError::UnknownMessageIndex(..))) => {
                return Ok(Err(Unopened::KeyMissing));
            }
            Err(MegolmError::Store(error)) => return Err(error.into()),
            Err(_) => return Ok(Err(Unopened::Undecryptable)),
        };
        let (Some(Value::String(event_type)), Some(content)) = (payload.get("type"), payload.get("content")) else {
            return Ok(Err(Unopened::Undecryptable));
        };
        let (event_type, content) = (event_type.clone(), serde_json::to_string(content).unwrap_or_default());
        let plaintext = Plaintext { event_type, content, message_index, is_authorised: false };
        Ok(origin.map(|origin| (plaintext, origin)))
    }

    async fn origin(
        &self,
        session: &InboundGroupSession,
        sender: &UserId,
    ) -> Result<Result<Origin, Unopened>, MegolmError> {
        // Only the machine can tell whose any other session is, and it may learn that now.
        if !matches!(&session.sender_data, SenderData::DeviceInfo { device_keys, .. } if device_keys.user_id == sender)
        {
            let info =
                self.machine.get_session_encryption_info(session.room_id(), session.session_id(), sender).await?;
            if info.verification_state == VerificationState::Unverified(VerificationLevel::MismatchedSender) {
                return Ok(Err(Unopened::SenderMismatch));
            }
        }
        let ed25519 = session.signing_keys().get(&DeviceKeyAlgorithm::Ed25519).and_then(|key| key.ed25519());
        Ok(ed25519.map(|ed25519| (session.sender_key(), ed25519)).ok_or(Unopened::UnknownDevice))
    }

    /// The machine's own verdict is not enough: it also trusts a device that the key's message vouched for.
    async fn authenticate(
        &mut self,
        room: &RoomId,
        purpose: Purpose,
        synced_since: Instant,
        sealed: &Sealed,
        origin: &Origin,
    ) -> Result<Result<(), Unopened>, Fault> {
        let sender = &*sealed.event.sender;
        if purpose == Purpose::Authorise {
            let session = self.machine.store().get_inbound_group_session(room, &sealed.session).await?;
            if session.is_none_or(|session| session.has_been_imported()) {
                return Ok(Err(Unopened::RestoredKey));
            }
        }
        // Only the appservice's token can post as the ghost, and its words may be from a device before this one.
        if sender == self.machine.user_id() {
            return Ok(if purpose == Purpose::Quote { Ok(()) } else { Err(Unopened::UnknownDevice) });
        }
        self.refresh_devices(&[sender]).await?;
        let mut verdict = self.judge(sender, origin).await?;
        if verdict.is_err() && self.current.contains(sender) && !self.queried_since(sender, synced_since) {
            // Sync does not report every new device or signature, so ask again before refusing one.
            self.current.pop(sender);
            self.refresh_devices(&[sender]).await?;
            verdict = self.judge(sender, origin).await?;
        }
        Ok(if self.current.contains(sender) { verdict } else { Err(Unopened::SenderUnreachable) })
    }

    async fn judge(&self, sender: &UserId, origin: &Origin) -> Result<Result<(), Unopened>, Fault> {
        let devices = self.machine.get_user_devices(sender, None).await?;
        let owner = devices.devices().find(|device| device.curve25519_key().zip(device.ed25519_key()) == Some(*origin));
        Ok(match owner {
            Some(device) if device.is_blacklisted() => Err(Unopened::UntrustedDevice),
            Some(_) => Ok(()),
            None => Err(Unopened::UnknownDevice),
        })
    }

    async fn await_key(&mut self, request: &OpenEvents, sealed: &Sealed) -> Result<(), Fault> {
        let now = Instant::now();
        let due = self.awaited.missed(&request.room, &sealed.session, now, request.watch_for);
        if due == 0 {
            return Ok(());
        }
        // Stored, so that a restart does not start the count again.
        let counter = format!("sotto.key_requests.{}", sealed.session);
        let made: usize = self.machine.store().get_value(&counter).await?.unwrap_or_default();
        if made >= due || !self.awaited.spend_request(now) {
            return Ok(());
        }
        self.machine.store().set_value(&counter, &(made + 1)).await?;
        if let Ok((_, key_request)) = self.machine.request_room_key(&sealed.raw, &request.room).await
            && let AnyOutgoingRequest::ToDeviceRequest(message) = key_request.request()
            && let Err(error) = self.homeserver.send_to_device(message).await
        {
            tracing::debug!(%error, "a key request was not sent");
        }
        Ok(())
    }
}
