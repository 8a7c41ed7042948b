//! Where inviters have put the keys to a room's history. The machine stores these and never deletes them.

use matrix_sdk_crypto::store::{Result, types::StoredRoomKeyBundleData};
use ruma::RoomId;

use super::{
    GhostStore,
    records::{Kind, Name},
};

impl GhostStore {
    pub async fn history_offers(&self, room: &RoomId) -> Result<Vec<StoredRoomKeyBundleData>> {
        self.list(Kind::KeyBundle, room.as_str()).await
    }

    pub async fn forget_history_offers(&self, room: &RoomId) -> Result<()> {
        for offer in self.history_offers(room).await? {
            self.delete(Name(Kind::KeyBundle, room.as_str(), offer.sender_user.as_str())).await?;
        }
        Ok(())
    }
}
