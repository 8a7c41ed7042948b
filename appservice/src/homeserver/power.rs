//! Who may do what in a room.

use ruma::{
    Int, OwnedUserId,
    events::{
        MessageLikeEventType,
        room::{
            create::RoomCreateEventContent,
            power_levels::{RoomPowerLevels, RoomPowerLevelsEventContent},
        },
    },
    room_version_rules::RoomVersionRules,
};
use serde::Deserialize;

use super::{Error, Result, Room};
use crate::model::UserId;

pub struct PowerLevels(RoomPowerLevels);

impl PowerLevels {
    pub fn has_at_least(&self, user: &UserId, level: i32) -> bool {
        <&ruma::UserId>::try_from(&**user).is_ok_and(|user| self.0.for_user(user) >= Int::from(level))
    }

    pub fn may_speak(&self, user: &UserId, is_encrypted: bool) -> bool {
        let event_type =
            if is_encrypted { MessageLikeEventType::RoomEncrypted } else { MessageLikeEventType::RoomMessage };
        <&ruma::UserId>::try_from(&**user).is_ok_and(|user| self.0.user_can_send_message(user, event_type))
    }
}

impl Room<'_> {
    pub async fn power_levels(self) -> Result<PowerLevels> {
        #[derive(Deserialize)]
        struct State<C> {
            sender: OwnedUserId,
            content: C,
        }

        let (create, levels) = tokio::try_join!(
            self.state_event::<State<RoomCreateEventContent>>("m.room.create", ""),
            self.state_event::<State<RoomPowerLevelsEventContent>>("m.room.power_levels", ""),
        )?;
        let State { sender: creator, content: create } = create.ok_or(Error::Malformed)?;
        // A version that ruma does not know is newer than those that it does.
        let rules = create.room_version.rules().unwrap_or(RoomVersionRules::V12).authorization;
        let additional = create.additional_creators.into_iter().filter(|_| rules.additional_room_creators);
        let creators = Vec::from_iter([creator].into_iter().chain(additional));
        Ok(PowerLevels(RoomPowerLevels::new(levels.map(|levels| levels.content).into(), &rules, creators)))
    }
}
