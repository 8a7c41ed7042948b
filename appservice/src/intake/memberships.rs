//! A ghost accepts or declines an invite, reads what was said while it was only invited, and leaves a
//! room that has emptied.

use std::{sync::Arc, time::Duration};

use super::{
    Page, Recorder,
    catch_up::start_cursor,
    rooms::{join, note_encrypted, note_member_count},
};
use crate::{
    clock,
    dispatch::{Nudges, Parked, Stage},
    homeserver::Homeserver,
    ledger::{Leased, Query, memberships, rooms},
    model::{
        event::{Body, Event, Membership},
        room::{MembershipState, RoomGhost},
    },
    readiness::Readiness,
    retry::RetryReason,
    sidecar::Sidecar,
};

const GIVE_UP_AFTER: Duration = Duration::from_hours(24);
/// Reading back stops after this many pages of 100 events.
const MAX_PAGES_BACK: usize = 100;
const DECLINED: &str = "The inviter is not allowed to use this agent, or not in this room.";
const EMPTIED: &str = "Everyone else has left.";

pub struct Reviews {
    pub recorder: Recorder,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub readiness: Arc<Readiness>,
}

impl Stage for Reviews {
    type Work = RoomGhost;

    async fn work(
        self: Arc<Self>,
        review: Leased<RoomGhost>,
        _: Nudges,
    ) -> Result<Option<Parked<RoomGhost>>, RetryReason> {
        let RoomGhost { room_id: room, ghost_mxid: ghost, state, changed_at, .. } = &review.work;
        let reviewed = match state {
            MembershipState::Declining => {
                tracing::info!(%room, %ghost, "declining an invite from someone who may not invoke the agent");
                self.homeserver.room(room, ghost).leave(DECLINED).await.map_err(RetryReason::from)
            }
            MembershipState::Invited | MembershipState::Joined => self.settle_in(&review).await,
        };
        let has_time = *state == MembershipState::Joined || clock::now() < *changed_at + GIVE_UP_AFTER;
        match reviewed {
            Err(reason) if !reason.is_final() && has_time => return Err(reason),
            Err(reason) => tracing::warn!(%room, %ghost, "gave up on a room: {reason}"),
            Ok(()) => {}
        }
        let mut transaction = self.recorder.ledger.begin(&[room], clock::now()).await?;
        transaction.read_under(&review.lease, Query::ready(())).await?;
        memberships::close_review(&mut transaction, &review.lease);
        transaction.commit().await?;
        Ok(None)
    }
}

impl Reviews {
    async fn settle_in(&self, review: &Leased<RoomGhost>) -> Result<(), RetryReason> {
        let Recorder { ledger, rules, .. } = &self.recorder;
        let RoomGhost { room_id, ghost_mxid: ghost, state, settled_at, .. } = &review.work;
        let room = self.homeserver.room(room_id, ghost);
        if *state == MembershipState::Invited {
            self.accept_invite(review).await?;
        }
        if settled_at.is_none() && room.is_encrypted().await? {
            note_encrypted(ledger, rules, room_id, clock::now()).await?;
        }
        // Before anything is read back, since in a direct chat every message is a prompt.
        let read_at = clock::now();
        let members = room.members().await?;
        if members.iter().all(|member| rules.namespace.contains(&member.user)) {
            return Ok(room.leave(EMPTIED).await?);
        }
        note_member_count(ledger, rules, room_id, members.len(), read_at).await?;
        if settled_at.is_none() {
            self.read_back(&review.work).await?;
            if let (Some(sidecar), Some(agent)) = (&self.sidecar, rules.agent(ghost)) {
                sidecar.take_shared_history(&review.work, agent.history.mode, read_at).await;
            }
        }
        Ok(())
    }

    async fn accept_invite(&self, review: &Leased<RoomGhost>) -> Result<(), RetryReason> {
        let RoomGhost { room_id: room, ghost_mxid: ghost, inviter_mxid: inviter, .. } = &review.work;
        if !self.readiness.ghosts.borrow().contains(ghost) {
            return Err(RetryReason::waiting_for("the ghost's keys to be published"));
        }
        if let Some(sidecar) = &self.sidecar {
            // The homeserver may have gone back to a backup unnoticed.
            sidecar.provision(ghost).await?;
        }
        // From before the join is sent, so that whatever the room does to the ghost is later.
        let asked_at = clock::now();
        self.homeserver.room(room, ghost).join(inviter.as_ref().unwrap_or(ghost).server()).await?;
        let mut transaction = self.recorder.ledger.begin(&[room], clock::now()).await?;
        let facts = transaction.read_under(&review.lease, rooms::facts(room)).await?;
        join(&mut transaction, &self.recorder.rules, &facts, ghost, asked_at);
        transaction.commit().await?;
        tracing::info!(%room, %ghost, "joined");
        Ok(())
    }

    /// The homeserver never pushes what was said between the invite and the join.
    async fn read_back(
        &self,
        RoomGhost { room_id: room, ghost_mxid: ghost, .. }: &RoomGhost,
    ) -> Result<(), RetryReason> {
        let is_invite = |event: &Event| matches!(&event.body, Body::Membership { user, membership: Membership::Invite { .. } } if user == ghost);
        start_cursor(&self.recorder.ledger, room, &self.homeserver.room(room, ghost).latest_position().await?).await?;
        let (mut missed, mut cursor) = (Vec::new(), None);
        for _ in 0..MAX_PAGES_BACK {
            let page = self.homeserver.room(room, ghost).history_before(cursor.as_deref()).await?;
            missed.extend(page.events());
            if let Some(invite) = missed.iter().position(is_invite) {
                missed.truncate(invite);
                missed.reverse();
                return self.recorder.record_page(Page { room, events: &missed, cursor: None }, clock::now()).await;
            }
            cursor = page.end;
            if cursor.is_none() {
                break;
            }
        }
        // Without the invite to stop at, what was read may be from before it.
        tracing::info!(%room, %ghost, "there is no invite in the room's history, so nothing before the join is read");
        Ok(())
    }
}
