//! What is known of each room, and of each ghost.

use super::{Ledger, Result, commit::Commit};
use crate::model::{RoomId, Timestamp, UserId, event::Event};

impl Ledger {
    pub async fn cursor(&self, room: &RoomId) -> Result<Option<String>> {
        let cursors = self.read(sql!("SELECT catch_up_cursor FROM bridge_rooms WHERE room_id = $1", room)).await?;
        Ok(cursors.into_iter().find_map(|(cursor,)| cursor))
    }

    /// Gives the room a cursor, if it has none.
    pub async fn start_cursor(&self, room: &RoomId, cursor: &str) -> Result<()> {
        let start = "UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1 AND catch_up_cursor IS NULL";
        self.write(sql!(start, room, cursor)).await.map(drop)
    }

    pub async fn remember_encrypted(&self, room: &RoomId, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.remember_encrypted(room).await?;
        commit.finish().await
    }

    pub async fn record_device(&self, ghost: &UserId, device: Option<&str>) -> Result<()> {
        let record = "INSERT INTO bridge_ghosts (ghost_mxid, device_id) VALUES ($1, $2) ON CONFLICT (ghost_mxid) DO UPDATE SET device_id = $2";
        self.write(sql!(record, ghost, device)).await.map(drop)
    }

    pub async fn has_profile(&self, ghost: &UserId, profile: &str) -> Result<bool> {
        let same = sql!("SELECT profile FROM bridge_ghosts WHERE ghost_mxid = $1 AND profile = $2", ghost, profile);
        Ok(!self.read::<(String,)>(same).await?.is_empty())
    }

    pub async fn record_profile(&self, ghost: &UserId, profile: &str) -> Result<()> {
        self.write(sql!("UPDATE bridge_ghosts SET profile = $2 WHERE ghost_mxid = $1", ghost, profile)).await.map(drop)
    }
}

impl Commit<'_> {
    pub async fn know_room(&mut self, room: &RoomId) -> Result<()> {
        self.run(sql!("INSERT INTO bridge_rooms (room_id) VALUES ($1) ON CONFLICT DO NOTHING", room)).await.map(drop)
    }

    pub async fn change_settings(&mut self, event: &Event) -> Result<()> {
        let change = "INSERT INTO bridge_rooms (room_id, settings_version) VALUES ($1, $2)
            ON CONFLICT (room_id) DO UPDATE SET settings_version = $2";
        self.run(sql!(change, &event.room, &event.id)).await.map(drop)
    }

    pub async fn remember_encrypted(&mut self, room: &RoomId) -> Result<()> {
        let remember = "UPDATE bridge_rooms SET encrypted_since = $2 WHERE room_id = $1 AND encrypted_since IS NULL";
        self.run(sql!(remember, room, self.now)).await?;
        if self.rules.has_sidecar { Ok(()) } else { self.refuse_room(room).await }
    }
}
