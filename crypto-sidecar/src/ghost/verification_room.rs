//! The encrypted room in which a ghost compares emoji with one person. The appservice takes no prompts there.

use std::collections::HashSet;

use matrix_sdk_crypto::{EncryptionSettings, LocalTrust};
use ruma::{
    OwnedEventId, OwnedRoomId, OwnedUserId,
    events::{AnyMessageLikeEvent, MessageLikeEventContent},
    serde::Raw,
};

use super::{Ghost, inbox::DECRYPT_ALL};
use crate::fault::Fault;

/// In the store, so that a room is left even after a crash.
const OPEN_ROOM: &str = "sotto.verification_room";

pub struct VerificationRoom {
    pub id: OwnedRoomId,
    pub person: OwnedUserId,
    read: HashSet<OwnedEventId>,
}

impl Ghost {
    pub async fn open_verification_room(&mut self, person: OwnedUserId) -> Result<VerificationRoom, Fault> {
        self.leave_verification_room().await?;
        let id = self.homeserver.create_verification_room(&person).await?;
        self.machine.store().set_value(OPEN_ROOM, &Some(&id)).await?;
        Ok(VerificationRoom { id, person, read: HashSet::new() })
    }

    /// Does nothing if none is open.
    pub async fn leave_verification_room(&self) -> Result<(), Fault> {
        let Some(Some(room)) = self.machine.store().get_value::<Option<OwnedRoomId>>(OPEN_ROOM).await? else {
            return Ok(());
        };
        match self.homeserver.leave(&room).await {
            Err(error) if !error.is_final() => Err(error.into()),
            _ => Ok(self.machine.store().set_value(OPEN_ROOM, &None::<OwnedRoomId>).await?),
        }
    }

    /// The person's events that have not been returned before, oldest first. One that lacks its key comes later.
    pub async fn read_verification_room(
        &mut self,
        room: &mut VerificationRoom,
    ) -> Result<Vec<AnyMessageLikeEvent>, Fault> {
        let latest = self.homeserver.latest_events(&room.id).await?;
        // After the read, so that the keys of those events have come.
        self.drain_inbox().await?;
        let mut events = Vec::new();
        for raw in latest.into_iter().rev() {
            let event = match raw.deserialize() {
                Ok(event) if event.sender() != room.person || room.read.contains(event.event_id()) => continue,
                Ok(AnyMessageLikeEvent::RoomEncrypted(_)) => {
                    let decrypted =
                        self.machine.decrypt_room_event(raw.cast_ref_unchecked(), &room.id, &DECRYPT_ALL).await;
                    decrypted.ok().and_then(|decrypted| decrypted.event.deserialize_as_unchecked().ok())
                }
                event => event.ok(),
            };
            events.extend(event.inspect(|event: &AnyMessageLikeEvent| _ = room.read.insert(event.event_id().into())));
        }
        Ok(events)
    }

    /// Its key also goes to the signed devices of an identity that has changed, which is what is to be verified.
    pub async fn say_in(
        &mut self,
        room: &VerificationRoom,
        content: &impl MessageLikeEventContent,
    ) -> Result<OwnedEventId, Fault> {
        // Held back, so that the exception is never stored.
        self.store.hold_back().await;
        for device in Vec::from_iter(self.machine.get_user_devices(&room.person, None).await?.devices()) {
            if device.is_blacklisted() && device.is_cross_signed_by_owner() {
                device.set_local_trust(LocalTrust::Unset).await?;
            }
        }
        let shares =
            self.machine.share_room_key(&room.id, [&*room.person].into_iter(), EncryptionSettings::default()).await?;
        self.judge_devices(&room.person).await?;
        self.store.commit().await?;
        self.send_shares(shares).await?;
        let plain = Raw::new(content).map_err(|_| Fault::Refused("a verification message is malformed"))?;
        let sealed = self.encrypt(&room.id, &content.event_type().to_string(), &plain.cast_unchecked()).await?;
        Ok(self.homeserver.send_encrypted(&room.id, &sealed).await?)
    }
}
