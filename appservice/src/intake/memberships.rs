//! A ghost accepts or declines an invite, reads what was said while it was only invited, and leaves a
//! room that has emptied.

use std::{sync::Arc, time::Duration};

use super::catch_up::feed;
use crate::{
    clock,
    context::{Context, Setback},
    ledger::{Leased, Review, Standing},
    model::event::{Body, Event, Membership},
};

const GIVE_UP_AFTER: Duration = Duration::from_hours(24);
/// Reading back stops after this many pages of 100 events.
const MAX_PAGES_BACK: usize = 100;
const DECLINED: &str = "The inviter is not allowed to use this agent, or not in this room.";
const EMPTIED: &str = "Everyone else has left.";

pub async fn review(context: Arc<Context>, review: Leased<Review>) -> Result<(), Setback> {
    let Review { room_id: room, ghost_mxid: ghost, state, changed_at, .. } = &review.work;
    let reviewed = match state {
        Standing::Declining => {
            tracing::info!(%room, %ghost, "declining an invite from someone who may not invoke the agent");
            context.homeserver.room(room, ghost).leave(DECLINED).await.map_err(Setback::from)
        }
        Standing::Invited | Standing::Joined => settle_in(&context, &review).await,
    };
    let has_time = *state == Standing::Joined || clock::now() < *changed_at + GIVE_UP_AFTER;
    match reviewed {
        Err(setback) if !setback.is_final() && has_time => return Err(setback),
        Err(setback) => tracing::warn!(%room, %ghost, "gave up on a room: {setback}"),
        Ok(()) => {}
    }
    Ok(context.ledger.close_review(&review, clock::now()).await?)
}

async fn settle_in(context: &Context, review: &Leased<Review>) -> Result<(), Setback> {
    let Review { room_id, ghost_mxid: ghost, inviter_mxid, state, settled_at, .. } = &review.work;
    let room = context.homeserver.room(room_id, ghost);
    if *state == Standing::Invited {
        if !context.ready_ghosts.borrow().contains(ghost) {
            return Err(Setback::waiting_for("the ghost's keys to be published"));
        }
        if let Some(sidecar) = &context.sidecar {
            // The homeserver may have gone back to a backup unnoticed.
            sidecar.provision(ghost).await?;
        }
        let asked_at = clock::now();
        room.join(inviter_mxid.as_ref().unwrap_or(ghost).server()).await?;
        context.ledger.joined(review, asked_at, clock::now()).await?;
        tracing::info!(room = %room_id, %ghost, "joined");
    }
    if settled_at.is_none() {
        if room.is_encrypted().await? {
            context.ledger.remember_encrypted(room_id, clock::now()).await?;
        }
        read_back(context, &review.work).await?;
    }
    let read_at = clock::now();
    let members = room.members().await?;
    if members.iter().all(|member| context.config.shared.namespace.contains(member)) {
        return Ok(room.leave(EMPTIED).await?);
    }
    Ok(context.ledger.count_members(room_id, members.len(), read_at).await?)
}

/// The homeserver never pushes what was said between the invite and the join.
async fn read_back(context: &Context, Review { room_id, ghost_mxid: ghost, .. }: &Review) -> Result<(), Setback> {
    let room = context.homeserver.room(room_id, ghost);
    let is_invite = |event: &Event| matches!(&event.body, Body::Membership { user, membership: Membership::Invite { .. } } if user == ghost);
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
    tracing::info!(room = %room_id, %ghost, "there is no invite in the room's history, so nothing before the join is read");
    Ok(())
}
