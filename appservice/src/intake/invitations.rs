//! A ghost accepts or declines an invite, and reads what was said while it was only invited.

use std::{sync::Arc, time::Duration};

use super::catch_up::feed;
use crate::{
    clock,
    context::{Context, Setback},
    ledger::{Invitation, Leased, Standing},
    model::event::{Body, Event, Membership},
};

const GIVE_UP_AFTER: Duration = Duration::from_hours(24);
/// Reading back stops after this many pages of 100 events.
const MAX_PAGES_BACK: usize = 100;
const DECLINED: &str = "The inviter is not allowed to use this agent.";

pub async fn handle(context: Arc<Context>, invitation: Leased<Invitation>) -> Result<(), Setback> {
    let Invitation { room_id: room, ghost_mxid: ghost, inviter_mxid: inviter, state, changed_at } = &invitation.work;
    let handled = match state {
        Standing::Declining => {
            tracing::info!(%room, %ghost, %inviter, "declining an invite from someone who may not invoke the agent");
            context.homeserver.room(room, ghost).leave(DECLINED).await.map_err(Setback::from)
        }
        Standing::Invited | Standing::Joined => accept(&context, &invitation).await,
    };
    match handled {
        Err(setback) if !setback.is_final() && clock::now() < *changed_at + GIVE_UP_AFTER => return Err(setback),
        Err(setback) => tracing::warn!(%room, %ghost, "gave up on an invite: {setback}"),
        Ok(()) => {}
    }
    Ok(context.ledger.close_invitation(&invitation, clock::now()).await?)
}

async fn accept(context: &Context, invitation: &Leased<Invitation>) -> Result<(), Setback> {
    let Invitation { room_id, ghost_mxid: ghost, inviter_mxid, state, .. } = &invitation.work;
    let room = context.homeserver.room(room_id, ghost);
    if *state == Standing::Invited {
        if !context.ready_ghosts.borrow().contains(ghost) {
            return Err(Setback::waiting_for("the ghost's keys to be published"));
        }
        room.join(inviter_mxid.server()).await?;
        context.ledger.joined(invitation, clock::now()).await?;
        tracing::info!(room = %room_id, %ghost, "joined");
    }
    if room.is_encrypted().await? {
        context.ledger.remember_encrypted(room_id, clock::now()).await?;
    }
    read_back(context, &invitation.work).await
}

/// The homeserver never pushes what was said between the invite and the join.
async fn read_back(
    context: &Context,
    Invitation { room_id, ghost_mxid: ghost, .. }: &Invitation,
) -> Result<(), Setback> {
    let room = context.homeserver.room(room_id, ghost);
    let is_invite = |event: &Event| matches!(&event.body, Body::Membership { user, membership: Membership::Invite } if user == ghost);
    let (mut missed, mut cursor) = (Vec::new(), None);
    for _ in 0..MAX_PAGES_BACK {
        let page = room.history_before(cursor.as_deref()).await?;
        if cursor.is_none() {
            context.ledger.start_cursor(room_id, &page.start).await?;
        }
        missed.extend(page.events());
        if let Some(invite) = missed.iter().position(is_invite) {
            missed.truncate(invite);
            missed.reverse();
            return feed(context, room_id, &missed, None).await;
        }
        cursor = page.end;
        if cursor.is_none() {
            break;
        }
    }
    // Without the invite to stop at, what was read may be from before it.
    tracing::warn!(room = %room_id, %ghost, "cannot find the invite in the room's history, so nothing before the join is read");
    Ok(())
}
