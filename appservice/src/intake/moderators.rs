//! A cancel by someone other than the asker counts once they are known to be a moderator.

use std::sync::Arc;

use crate::{
    clock,
    context::{Context, Setback},
    ledger::{CancelRequest, Leased, Standing},
};

const MODERATOR: i64 = 50;

pub async fn check(context: Arc<Context>, request: Leased<CancelRequest>) -> Result<(), Setback> {
    let (room, sender) = (&request.work.room_id, &request.work.sender_mxid);
    let ghosts = context.ledger.ghosts_in(room).await?;
    let power = match ghosts.iter().find(|ghost| ghost.state == Standing::Joined) {
        Some(reader) => context.homeserver.room(room, &reader.ghost_mxid).power_of(sender).await,
        None => Ok(0),
    };
    let is_moderator = match power {
        Err(error) if error.is_final() => false,
        power => power? >= MODERATOR,
    };
    Ok(context.ledger.settle_cancel_request(&request, is_moderator, clock::now()).await?)
}
