//! Decrypts events, and ties each to a current device of its sender.

use std::{collections::BTreeSet, time::Duration};

use matrix_sdk_common::deserialized_responses::{AlgorithmInfo, VerificationLevel, VerificationState};
use matrix_sdk_crypto::{
    MegolmError,
    types::events::room::encrypted::{EncryptedEvent, RoomEventEncryptionScheme},
    vodozemac::megolm::DecryptionError,
};
use ruma::{DeviceKeyAlgorithm, OwnedRoomId, OwnedUserId, RoomId, UserId, serde::Raw};
use serde::Deserialize;
use serde_json::value::RawValue;
use sotto_proto::{Plaintext, Unopened};
use tokio::time::Instant;

use super::{
    FRESHNESS, Ghost, ago,
    inbox::DECRYPT_ALL,
    key_requests::SessionHint,
    remote::{Asked, Halt},
};
use crate::fault::Fault;

pub struct OpenOptions {
    pub room: OwnedRoomId,
    pub synced_since: Instant,
    pub watch_for: Duration,
}

/// What an authenticated event will be used for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Request,
    Quote,
}

pub type Opening = Result<Plaintext, Unopened>;

/// The keys of the device that a session's key came from, in base64.
struct Origin {
    curve25519: String,
    ed25519: String,
}

/// A well-formed Megolm event.
struct Sealed {
    raw: Raw<EncryptedEvent>,
    sender: OwnedUserId,
    hint: SessionHint,
    message_index: u32,
}

impl Sealed {
    fn parse(json: &str) -> Option<Self> {
        let raw = Raw::<EncryptedEvent>::from_json_string(json.into()).ok()?;
        let event = raw.deserialize().ok()?;
        let RoomEventEncryptionScheme::MegolmV1AesSha2(megolm) = event.content.scheme else { return None };
        Some(Self {
            hint: raw.get_field("content").ok()??,
            raw,
            sender: event.sender,
            message_index: megolm.ciphertext.message_index(),
        })
    }
}

impl Ghost {
    pub async fn peek(&mut self, options: &OpenOptions, events: &[String]) -> Result<Vec<Opening>, Fault> {
        let mut openings = Vec::with_capacity(events.len());
        for json in events {
            openings.push(match Sealed::parse(json) {
                Some(sealed) => self.decrypt_or_await_key(options, &sealed).await?.map(|(plaintext, _)| plaintext),
                None => Err(Unopened::Undecryptable),
            });
        }
        Ok(openings)
    }

    pub async fn open_request(&mut self, options: &OpenOptions, json: &str, asked: &Asked) -> Result<Opening, Halt> {
        self.authenticate(options, Sealed::parse(json).as_ref(), Purpose::Request, asked).await
    }

    pub async fn open_quotes(
        &mut self,
        options: &OpenOptions,
        events: &[String],
        asked: &Asked,
    ) -> Result<Vec<Opening>, Halt> {
        let events = Vec::from_iter(events.iter().map(|json| Sealed::parse(json)));
        let own = self.machine.user_id().to_owned();
        let senders =
            BTreeSet::from_iter(events.iter().flatten().map(|sealed| &*sealed.sender).filter(|sender| **sender != own));
        self.sync_since(options.synced_since.max(ago(FRESHNESS))).await?;
        // All in one query, since each fetch from another homeserver starts this call again.
        for remote in senders
            .iter()
            .filter(|sender| sender.server_name() != own.server_name() && !asked.answered.contains(**sender))
        {
            self.devices.require_query_since(remote, options.synced_since.max(ago(FRESHNESS)));
        }
        self.need_devices(&Vec::from_iter(senders), asked).await?;
        let mut openings = Vec::with_capacity(events.len());
        for sealed in &events {
            openings.push(self.authenticate(options, sealed.as_ref(), Purpose::Quote, asked).await?);
        }
        Ok(openings)
    }

    /// The machine's own verdict is not enough: it also trusts a device that the key's message vouched for.
    async fn authenticate(
        &mut self,
        options: &OpenOptions,
        sealed: Option<&Sealed>,
        purpose: Purpose,
        asked: &Asked,
    ) -> Result<Opening, Halt> {
        let Some(sealed) = sealed else { return Ok(Err(Unopened::Undecryptable)) };
        let synced_since = options.synced_since.max(ago(FRESHNESS));
        self.sync_since(synced_since).await?;
        let (plaintext, origin) = match self.decrypt_or_await_key(options, sealed).await? {
            Ok(decrypted) => decrypted,
            Err(unopened) => return Ok(Err(unopened)),
        };
        if purpose == Purpose::Request {
            let session =
                self.machine.store().get_inbound_group_session(&options.room, &sealed.hint.session_id).await?;
            if session.is_none_or(|session| session.has_been_imported()) {
                return Ok(Err(Unopened::RestoredKey));
            }
        }
        let sender = &*sealed.sender;
        // Only the appservice's token can post as the ghost, and its words may be from a device before this one.
        if sender == self.machine.user_id() {
            return Ok(if purpose == Purpose::Quote { Ok(plaintext) } else { Err(Unopened::UnknownDevice) });
        }
        self.need_devices(&[sender], asked).await?;
        let mut verdict = self.judge(sender, &origin).await?;
        if verdict.is_err() && self.devices.is_current(sender) && !asked.answered.contains(sender) {
            // Sync does not report every new device or signature, so ask again before refusing one.
            self.devices.require_query_since(sender, synced_since);
            self.need_devices(&[sender], asked).await?;
            verdict = self.judge(sender, &origin).await?;
        }
        Ok(if self.devices.is_current(sender) { verdict.map(|()| plaintext) } else { Err(Unopened::SenderUnreachable) })
    }

    async fn decrypt_or_await_key(
        &mut self,
        options: &OpenOptions,
        sealed: &Sealed,
    ) -> Result<Result<(Plaintext, Origin), Unopened>, Fault> {
        let mut decrypted = self.decrypt(&options.room, sealed).await?;
        // While a long poll is open, a flood of keyless events costs the homeserver nothing more.
        let will_be_woken = self.inbox.is_listening() && !options.watch_for.is_zero();
        if matches!(decrypted, Err(Unopened::KeyMissing)) && !will_be_woken {
            self.sync_since(options.synced_since).await?;
            decrypted = self.decrypt(&options.room, sealed).await?;
        }
        if matches!(decrypted, Err(Unopened::KeyMissing)) {
            return Ok(Err(self.await_key(options, sealed).await?));
        }
        Ok(decrypted)
    }

    async fn decrypt(&self, room: &RoomId, sealed: &Sealed) -> Result<Result<(Plaintext, Origin), Unopened>, Fault> {
        #[derive(Deserialize)]
        struct Payload {
            r#type: String,
            content: Box<RawValue>,
        }

        let decrypted = match self.machine.decrypt_room_event(&sealed.raw, room, &DECRYPT_ALL).await {
            Ok(decrypted) => decrypted,
            Err(MegolmError::MissingRoomKey(_) | MegolmError::Decryption(DecryptionError::UnknownMessageIndex(..))) => {
                return Ok(Err(Unopened::KeyMissing));
            }
            Err(MegolmError::Store(error)) => return Err(error.into()),
            Err(_) => return Ok(Err(Unopened::Undecryptable)),
        };
        let info = &decrypted.encryption_info;
        if info.verification_state == VerificationState::Unverified(VerificationLevel::MismatchedSender) {
            return Ok(Err(Unopened::SenderMismatch));
        }
        let (
            AlgorithmInfo::MegolmV1AesSha2 { curve25519_key, sender_claimed_keys, .. },
            Ok(Payload { r#type, content }),
        ) = (&info.algorithm_info, decrypted.event.deserialize_as_unchecked())
        else {
            return Ok(Err(Unopened::Undecryptable));
        };
        let Some(ed25519) = sender_claimed_keys.get(&DeviceKeyAlgorithm::Ed25519) else {
            return Ok(Err(Unopened::UnknownDevice));
        };
        let plaintext =
            Plaintext { event_type: r#type, content: content.get().into(), message_index: sealed.message_index };
        Ok(Ok((plaintext, Origin { curve25519: curve25519_key.clone(), ed25519: ed25519.clone() })))
    }

    async fn judge(&self, sender: &UserId, origin: &Origin) -> Result<Result<(), Unopened>, Fault> {
        let devices = self.machine.get_user_devices(sender, None).await?;
        let owner = devices.devices().find(|device| {
            device.curve25519_key().is_some_and(|key| key.to_base64() == origin.curve25519)
                && device.ed25519_key().is_some_and(|key| key.to_base64() == origin.ed25519)
        });
        Ok(match owner {
            Some(device) if device.is_blacklisted() => Err(Unopened::UntrustedDevice),
            Some(_) => Ok(()),
            None => Err(Unopened::UnknownDevice),
        })
    }

    /// Returns why the key is not there.
    async fn await_key(&mut self, options: &OpenOptions, sealed: &Sealed) -> Result<Unopened, Fault> {
        let session = &sealed.hint.session_id;
        let due = self.awaited.missed(&options.room, session, Instant::now(), options.watch_for);
        if due > 0 {
            self.request_key(&options.room, &sealed.sender, &sealed.hint, due).await?;
        }
        let withheld = self.machine.store().get_withheld_info(&options.room, session).await?;
        let is_withheld = withheld.is_some_and(|withheld| withheld.sender == sealed.sender);
        Ok(if is_withheld { Unopened::KeyWithheld } else { Unopened::KeyMissing })
    }
}
