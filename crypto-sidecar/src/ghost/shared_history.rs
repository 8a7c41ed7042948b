//! The keys to a room's earlier messages, which an inviter's client offers with the invite (MSC4268).
//!
//! They count as imported, so they can open what is quoted and never authorise a prompt.

use matrix_sdk_crypto::{
    store::{CryptoStore, types::StoredRoomKeyBundleData},
    types::room_history::{HistoricRoomKey, RoomKeyBundle},
};
use ruma::{OwnedRoomId, OwnedUserId};
use tokio::time::Instant;

use super::{
    Ghost,
    remote::{Asked, Halt},
};
use crate::{fault::Fault, homeserver::Homeserver};

/// An invite that the ghost has accepted.
pub struct Invite {
    pub room: OwnedRoomId,
    /// `None` if nothing is to be kept.
    pub inviter: Option<OwnedUserId>,
    pub synced_since: Instant,
}

/// Where the keys are, and the way to download them.
pub type Offer = (StoredRoomKeyBundleData, Homeserver);

impl Ghost {
    /// Unless the inviter has made one, all offers for the room are forgotten.
    pub async fn offered_history(&mut self, invite: &Invite, asked: &Asked) -> Result<Option<Offer>, Halt> {
        self.sync_since(invite.synced_since).await?;
        let offers = self.store.history_offers(&invite.room).await?;
        let Some(offer) = offers.into_iter().find(|offer| invite.inviter.as_ref() == Some(&offer.sender_user)) else {
            self.store.forget_history_offers(&invite.room).await?;
            return Ok(None);
        };
        // The machine takes keys only from a device that it knows to be cross-signed.
        self.need_devices(&[&offer.sender_user], asked).await?;
        Ok(Some((offer, self.homeserver.clone())))
    }

    /// A session whose own device has sent its key stays authentic, though the bundle may reach further back in it.
    pub async fn import_history(
        &mut self,
        offer: &StoredRoomKeyBundleData,
        keys: Vec<HistoricRoomKey>,
    ) -> Result<(), Fault> {
        let room = &offer.bundle_data.room_id;
        let (mut room_keys, mut authentic) = (Vec::new(), Vec::new());
        for key in keys {
            match self
                .store
                .get_inbound_group_session(room, &key.session_id)
                .await?
                .filter(|known| !known.has_been_imported())
            {
                Some(known)
                    if known.sender_key() != key.sender_key || *known.signing_keys() != key.sender_claimed_keys =>
                {
                    continue;
                }
                known => authentic.extend(known),
            }
            room_keys.push(key);
        }
        self.store.hold_back().await;
        let bundle = RoomKeyBundle { room_keys, withheld: Vec::new() };
        self.machine.store().receive_room_key_bundle(offer, bundle, |_, _| {}).await?;
        for known in authentic {
            if let Some(merged) = self.store.get_inbound_group_session(room, known.session_id()).await? {
                self.save_as_authentic(&merged).await?;
            }
        }
        self.chores.soon();
        Ok(self.store.commit().await?)
    }
}
