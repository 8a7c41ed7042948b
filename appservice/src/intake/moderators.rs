//! A cancel by someone other than the asker counts once they are known to be a moderator.

use std::sync::Arc;

use crate::{
    admission::cancels::target,
    clock,
    dispatch::{Nudges, Parked, Stage},
    homeserver::{self, Homeserver},
    ledger::{
        Leased, Ledger,
        cancel_requests::{self, CancelRequest},
        rooms,
    },
    model::{RoomId, UserId},
    policy::{
        Rules,
        cancels::{MODERATOR, cancel},
    },
    retry::RetryReason,
};

pub struct Moderators {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
}

impl Stage for Moderators {
    type Work = CancelRequest;

    async fn work(
        self: Arc<Self>,
        request: Leased<CancelRequest>,
        _: Nudges,
    ) -> Result<Option<Parked<CancelRequest>>, RetryReason> {
        let CancelRequest { matrix_event_id: by, room_id: room, target_event_id: event, .. } = &request.work;
        let is_moderator = is_moderator(&self.ledger, &self.homeserver, room, &request.work.sender_mxid).await?;
        let mut transaction = self.ledger.begin(&[room], clock::now()).await?;
        let target = transaction.read_under(&request.lease, target(&self.ledger.key, room, event)).await?;
        cancel_requests::delete(&mut transaction, &request.lease);
        if is_moderator {
            transaction.apply(cancel(target, by, &self.rules, transaction.now)?);
        }
        transaction.commit().await?;
        Ok(None)
    }
}

pub(super) async fn is_moderator(
    ledger: &Ledger,
    homeserver: &Homeserver,
    room: &RoomId,
    user: &UserId,
) -> Result<bool, RetryReason> {
    let room = ledger.read(rooms::facts(room)).await?;
    let Some(reader) = room.reader() else { return Ok(false) };
    match homeserver.room(&room.id, reader).power_levels().await {
        Err(error) if error.is_final() || matches!(error, homeserver::Error::Malformed) => Ok(false),
        levels => Ok(levels?.has_at_least(user, MODERATOR)),
    }
}
