//! Encrypts events for whoever is in the room now.

use std::{collections::HashMap, sync::Arc, time::Duration};

use matrix_sdk_crypto::{EncryptionSettings, MegolmError, types::requests::ToDeviceRequest};
use ruma::{
    OwnedRoomId, OwnedUserId, RoomId, UserId,
    api::client::to_device::send_event_to_device::v3 as to_device,
    events::{AnyMessageLikeEventContent, room::history_visibility::HistoryVisibility},
    serde::Raw,
};
use serde_json::value::RawValue;
use sotto_proto::SealResponse;
use tokio::time::Instant;

use super::{
    FRESHNESS, Ghost, ago,
    remote::{Asked, Halt},
};
use crate::{
    fault::Fault,
    homeserver::{Member, Membership},
};

/// The backstop for a settings change that the homeserver never pushed.
const SETTINGS_LAST: Duration = Duration::from_secs(300);
/// Mentions that get no answer must not each cost a read. Past this, the next seal makes its own.
const MAX_READS_AHEAD: u32 = 4;

pub struct Audience {
    pub room: OwnedRoomId,
    pub triggered_at: Instant,
    pub settings_version: String,
}

pub struct SealEvent {
    pub audience: Audience,
    pub event_type: String,
    pub content: Raw<AnyMessageLikeEventContent>,
}

/// The latest read of a room.
pub struct Room {
    read_at: Instant,
    /// Who gets the key, each with the ID of their membership event.
    recipients: HashMap<OwnedUserId, String>,
    settings: Settings,
    reads_since_a_seal: u32,
}

impl Room {
    fn rotation(&self) -> (Duration, u64) {
        (self.settings.megolm.rotation_period, self.settings.megolm.rotation_period_msgs)
    }
}

#[derive(Clone)]
struct Settings {
    read_at: Instant,
    version: String,
    megolm: EncryptionSettings,
}

impl Ghost {
    pub async fn seal(&mut self, event: &SealEvent, asked: &mut Asked) -> Result<SealResponse, Halt> {
        sotto_common::fail_point("seal").await;
        let room = &event.audience.room;
        let (recipients, settings) = self.recipients(&event.audience, asked).await?;
        self.rooms.peek_mut(room).into_iter().for_each(|room| room.reads_since_a_seal = 0);
        // Always, and last: the machine panics if it has to encrypt with a session that is spent.
        let shares = self.machine.share_room_key(room, recipients.iter().map(AsRef::as_ref), settings).await?;
        self.send_shares(shares).await?;
        let sealed = self.encrypt(room, &event.event_type, &event.content).await?;
        Ok(SealResponse { content: sealed.get().into(), device_id: self.machine.device_id().into() })
    }

    pub async fn send_shares(&mut self, shares: Vec<Arc<ToDeviceRequest>>) -> Result<(), Fault> {
        if !shares.is_empty() {
            self.chores.soon();
            self.advance_generation().await?;
        }
        for share in shares {
            self.homeserver.send_to_device(&share).await?;
            self.machine.mark_request_as_sent(&share.txn_id, &to_device::Response::new()).await?;
        }
        Ok(())
    }

    /// The room's key must just have been shared.
    pub async fn encrypt(
        &self,
        room: &RoomId,
        event_type: &str,
        content: &Raw<AnyMessageLikeEventContent>,
    ) -> Result<Box<RawValue>, Fault> {
        // The machine stores the session after each use, but a stored one is never resumed.
        self.store.hold_back().await;
        let sealed = self.machine.encrypt_room_event_raw(room, event_type, content).await;
        self.store.commit_if_shared().await?;
        match sealed {
            Ok(sealed) => Ok(sealed.content.into_json()),
            Err(MegolmError::Store(error)) => Err(error.into()),
            Err(_) => Err(Fault::Store("a Megolm operation did not complete".into())),
        }
    }

    /// Does the slow part of a seal ahead of time.
    pub async fn prepare(&mut self, audience: &Audience, asked: &mut Asked) -> Result<(), Halt> {
        if self.reads_since_a_seal(&audience.room) < MAX_READS_AHEAD {
            self.recipients(audience, asked).await?;
        }
        Ok(())
    }

    fn reads_since_a_seal(&self, room: &RoomId) -> u32 {
        self.rooms.peek(room).map_or(0, |room| room.reads_since_a_seal)
    }

    /// Who gets the key and under which settings, by a read that is fresh enough for `audience`.
    async fn recipients(
        &mut self,
        audience: &Audience,
        asked: &mut Asked,
    ) -> Result<(Vec<OwnedUserId>, EncryptionSettings), Halt> {
        let since = audience.triggered_at.max(ago(FRESHNESS));
        let summary = |room: &Room| (room.recipients.keys().cloned().collect(), room.settings.megolm.clone());
        if let Some(room) = self.rooms.get(&audience.room)
            && room.read_at >= since
            && room.settings.version == audience.settings_version
        {
            return Ok(summary(room));
        }
        let room = self.read_room(audience, since, asked).await?;
        // Of a room that is not in memory, nothing says who holds the stored session or that the store is
        // its newest copy. And the machine would keep a session under the rotation that it began with.
        if self.rooms.peek(&audience.room).map(Room::rotation) != Some(room.rotation()) {
            self.machine.discard_room_key(&audience.room).await?;
        }
        let prepared = summary(&room);
        self.rooms.put(audience.room.clone(), room);
        Ok(prepared)
    }

    async fn read_room(&mut self, audience: &Audience, since: Instant, asked: &mut Asked) -> Result<Room, Halt> {
        self.sync_since(since).await?;
        // A read is as old as its oldest part.
        let read_at = *asked.began_at.get_or_insert(self.inbox.drained_at().unwrap_or(since));
        let mut members =
            self.homeserver.members(&audience.room).await.map_err(|error| match error.is("M_FORBIDDEN") {
                true => Fault::NotInRoom,
                false => error.into(),
            })?;
        // Ghosts never read one another, and leaving them out spares an Olm session for each pair.
        members.retain(|member| !self.surroundings.config.shared.namespace.contains(member.user.as_str()));

        let is_invited = |member: &Member| member.membership == Membership::Invite;
        let previous = self.rooms.peek(&audience.room);
        let settings = match previous.map(|room| &room.settings) {
            // With an invitee present, the settings decide who can read, so they are never taken on trust.
            Some(known)
                if known.version == audience.settings_version
                    && known.read_at.elapsed() < SETTINGS_LAST
                    && !members.iter().any(is_invited) =>
            {
                known.clone()
            }
            _ => self.read_settings(&audience.room, &audience.settings_version).await?,
        };
        if !invitees_may_read(&settings.megolm.history_visibility) {
            members.retain(|member| !is_invited(member));
        }

        // Sync does not report the device changes of someone who is, or until now was, only invited.
        for member in &members {
            let known_event = previous.and_then(|room| room.recipients.get(&member.user));
            let unreported = is_invited(member) || known_event != Some(&member.event_id);
            if unreported && !asked.answered.contains(&member.user) {
                self.devices.require_query_since(&member.user, read_at);
            }
        }
        let users: Vec<&UserId> = members.iter().map(|member| &*member.user).collect();
        self.need_devices(&users, asked).await?;
        self.need_sessions(&users, asked).await?;
        let recipients = members.into_iter().map(|member| (member.user, member.event_id)).collect();
        let reads_since_a_seal = self.reads_since_a_seal(&audience.room) + 1;
        Ok(Room { read_at, recipients, settings, reads_since_a_seal })
    }

    /// Read field by field: a room whose settings are redacted or odd is still sealed, with the defaults.
    async fn read_settings(&self, room: &RoomId, version: &str) -> Result<Settings, Fault> {
        let read_at = Instant::now();
        let (encryption, history) = tokio::try_join!(
            self.homeserver.state(room, "m.room.encryption"),
            self.homeserver.state(room, "m.room.history_visibility"),
        )?;
        let defaults = EncryptionSettings::default();
        let megolm = EncryptionSettings {
            rotation_period: encryption["rotation_period_ms"]
                .as_u64()
                .map_or(defaults.rotation_period, Duration::from_millis),
            rotation_period_msgs: encryption["rotation_period_msgs"].as_u64().unwrap_or(defaults.rotation_period_msgs),
            history_visibility: history["history_visibility"].as_str().map_or(HistoryVisibility::Shared, Into::into),
            ..defaults
        };
        Ok(Settings { read_at, version: version.into(), megolm })
    }
}

fn invitees_may_read(visibility: &HistoryVisibility) -> bool {
    matches!(visibility, HistoryVisibility::Invited | HistoryVisibility::Shared | HistoryVisibility::WorldReadable)
}
