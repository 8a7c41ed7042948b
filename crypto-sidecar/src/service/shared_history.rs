//! Downloads the keys that an inviter has offered. A bundle can be large, so its ghost takes them in a few at a time.

use matrix_sdk_crypto::types::room_history::RoomKeyBundle;
use secrecy::zeroize::Zeroizing;
use sotto_proto::SealedAttachment;
use tokio::{sync::Semaphore, task::spawn_blocking};

use super::attachments;
use crate::{
    fault::Fault,
    ghost::{Handle, Invite},
};

const KEYS_PER_CALL: usize = 200;

pub async fn take(ghost: Handle, invite: Invite, slot: &Semaphore) -> Result<(), Fault> {
    let room = invite.room.clone();
    let Some((offer, homeserver)) = ghost.offered_history(invite).await? else { return Ok(()) };
    let _turn = slot.acquire().await;
    let (url, file) = (&offer.bundle_data.file.url, serde_json::json!(offer.bundle_data.file).to_string());
    let read =
        |data| serde_json::from_slice(&Zeroizing::new(attachments::open(SealedAttachment { data, file })?.data)).ok();
    let bundle: Option<RoomKeyBundle> = match homeserver.download(url).await? {
        Some(data) => spawn_blocking(move || read(data)).await.ok().flatten(),
        None => None,
    };
    if bundle.is_none() {
        tracing::warn!(%room, "the keys to the room's history are missing, damaged or too many");
    }
    let mut keys = bundle.into_iter().flat_map(|bundle| bundle.room_keys).peekable();
    while keys.peek().is_some() {
        ghost.import_history(offer.clone(), keys.by_ref().take(KEYS_PER_CALL).collect()).await?;
    }
    ghost.forget_offers(room).await
}
