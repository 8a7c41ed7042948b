//! Which ghosts are in which rooms.

use std::{collections::HashSet, time::Duration};

use serde::Deserialize;
use strum::Display;

use super::{Lease, Leased, Ledger, Queue, Result, Work, commit::Commit};
use crate::model::{
    RoomId, Timestamp, UserId,
    event::{Event, Invite, Membership},
};

/// The joined come first, and of those the earliest.
const GHOSTS_IN_ROOM: &str = "SELECT ghost_mxid, state, direct_with, crowded_at, settings_version
    FROM bridge_memberships JOIN bridge_rooms USING (room_id) WHERE room_id = $1 AND state <> 'declining' ORDER BY state DESC, id";
/// Lets a run of departures share one read of the members.
const REVIEW_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    /// By someone who may invoke the ghost. Mentions already count, and wait for the join.
    Invited,
    Declining,
    Joined,
}

#[derive(Clone, Debug, Deserialize)]
pub struct RoomGhost {
    pub ghost_mxid: UserId,
    pub state: Standing,
    pub settings_version: String,
    direct_with: Option<UserId>,
    crowded_at: Option<Timestamp>,
}

impl RoomGhost {
    pub fn is_direct_chat(&self) -> bool {
        self.direct_with.is_some() && self.crowded_at.is_none()
    }
}

/// A membership that needs looking at: after an invite, or after someone has left.
#[derive(Debug, Deserialize)]
pub struct Review {
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub inviter_mxid: Option<UserId>,
    pub state: Standing,
    pub changed_at: Timestamp,
    pub settled_at: Option<Timestamp>,
}

impl Work for Review {
    const QUEUE: Queue = Queue::Memberships;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        commit.one(sql!("SELECT * FROM bridge_memberships WHERE id = $1", lease.id)).await
    }
}

impl Ledger {
    pub async fn ghosts_in(&self, room: &RoomId) -> Result<Vec<RoomGhost>> {
        self.read(sql!(GHOSTS_IN_ROOM, room)).await
    }

    /// The ghost's standing in the room, and the version of the room's settings if it is known to be encrypted.
    pub async fn standing(&self, room: &RoomId, ghost: &UserId) -> Result<Option<(Standing, Option<String>)>> {
        let find = "SELECT state, CASE WHEN encrypted_since IS NOT NULL THEN settings_version END
            FROM bridge_memberships JOIN bridge_rooms USING (room_id) WHERE room_id = $1 AND ghost_mxid = $2";
        Ok(self.read(sql!(find, room, ghost)).await?.pop())
    }

    pub async fn joined_rooms(&self) -> Result<Vec<RoomId>> {
        let rooms = self.read(sql!("SELECT DISTINCT room_id FROM bridge_memberships WHERE state = 'joined'")).await?;
        Ok(rooms.into_iter().map(|(room,)| room).collect())
    }

    /// `asked_at` is from before the join was sent, so whatever the room does to the ghost is later.
    pub async fn joined(&self, review: &Leased<Review>, asked_at: Timestamp, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(review.lease).await?;
        commit.join(&review.work.room_id, &review.work.ghost_mxid, asked_at).await?;
        commit.finish().await
    }

    /// Takes the membership off its queue. Unless the ghost has joined, that forgets it.
    pub async fn close_review(&self, review: &Leased<Review>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.release(review.lease, None, 0).await?;
        commit.run(sql!("DELETE FROM bridge_memberships WHERE id = $1 AND state <> 'joined'", review.lease.id)).await?;
        commit.run(sql!("UPDATE bridge_memberships SET settled_at = $2 WHERE id = $1", review.lease.id, now)).await?;
        commit.finish().await
    }

    /// Records whether the room had more than two members at `read_at`, unless a third has been pushed since.
    pub async fn count_members(&self, room: &RoomId, members: usize, read_at: Timestamp) -> Result<()> {
        let record = "UPDATE bridge_memberships SET crowded_at = $2
            WHERE room_id = $1 AND direct_with IS NOT NULL AND COALESCE(crowded_at, 0) < $3";
        self.write(sql!(record, room, (members > 2).then_some(read_at), read_at)).await.map(drop)
    }

    /// Mends what lost pushes left wrong, from the homeserver's own lists as they were at `read_at`.
    pub async fn reconcile(
        &self,
        ghost: &UserId,
        mut joined: HashSet<RoomId>,
        invites: &[Invite],
        read_at: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(read_at).await?;
        let known = sql!("SELECT room_id, state, changed_at FROM bridge_memberships WHERE ghost_mxid = $1", ghost);
        let mut kept = HashSet::new();
        for (room, standing, changed_at) in commit.all::<(RoomId, Standing, Timestamp)>(known).await? {
            if !joined.remove(&room) && standing == Standing::Joined && changed_at < read_at {
                commit.leave(&room, ghost).await?;
            } else {
                kept.insert(room);
            }
        }
        for room in &joined {
            commit.join(room, ghost, read_at).await?;
        }
        for invite in invites.iter().filter(|invite| !kept.contains(&invite.room) && !joined.contains(&invite.room)) {
            commit.invite(ghost, invite).await?;
        }
        commit.finish().await
    }
}

impl Commit<'_> {
    pub async fn ghosts_in(&mut self, room: &RoomId) -> Result<Vec<RoomGhost>> {
        self.all(sql!(GHOSTS_IN_ROOM, room)).await
    }

    /// The ghost that speaks for all of a room's.
    pub async fn spokesman(&mut self, room: &RoomId) -> Result<Option<UserId>> {
        Ok(self.ghosts_in(room).await?.into_iter().next().map(|ghost| ghost.ghost_mxid))
    }

    pub async fn change_membership(&mut self, event: &Event, user: &UserId, membership: Membership) -> Result<()> {
        let room = &event.room;
        let is_ghost = self.rules.namespace.contains(user);
        // A push can arrive long after a sweep has read what came after it.
        let newer = "SELECT id FROM bridge_memberships WHERE room_id = $1 AND ghost_mxid = $2 AND state = 'joined' AND changed_at > $3";
        if is_ghost && self.optional::<(i64,)>(sql!(newer, room, user, event.sent_at)).await?.is_some() {
            return Ok(());
        }
        match (is_ghost, membership) {
            (true, Membership::Invite { is_direct }) => {
                self.invite(user, &Invite { room: room.clone(), inviter: event.sender.clone(), is_direct }).await?;
            }
            (true, Membership::Join) => self.join(room, user, event.sent_at).await?,
            (true, Membership::Gone) => self.leave(room, user).await?,
            (false, Membership::Gone) => self.asker_left(room, user).await?,
            (false, Membership::Join) => self.asker_joined(room, user).await?,
            (false, _) => {}
        }
        let follow_up = match membership {
            Membership::Gone => {
                self.wakes.queue(Queue::Memberships);
                // Without its lease, a worker that read the members too early changes nothing.
                let review = "UPDATE bridge_memberships SET due_at = COALESCE(due_at, $2), lease_owner = NULL
                    WHERE id = (SELECT MIN(id) FROM bridge_memberships WHERE room_id = $1 AND state = 'joined')";
                sql!(review, room, self.now + REVIEW_AFTER)
            }
            _ => {
                let crowd = "UPDATE bridge_memberships SET crowded_at = $3 WHERE room_id = $1 AND direct_with <> $2 AND ghost_mxid <> $2";
                sql!(crowd, room, user, self.now)
            }
        };
        self.run(follow_up).await.map(drop)
    }

    /// Whoever upgrades a room invites its ghosts to the new one, under the same policy as any inviter.
    pub async fn follow_upgrade(&mut self, upgrade: &Event, successor: &RoomId) -> Result<()> {
        let already_there = self.ghosts_in(successor).await?;
        for RoomGhost { ghost_mxid: ghost, direct_with, .. } in self.ghosts_in(&upgrade.room).await? {
            if self.may_invite(&upgrade.sender, &ghost, successor)
                && already_there.iter().all(|there| there.ghost_mxid != ghost)
            {
                let invite = Invite {
                    room: successor.clone(),
                    inviter: upgrade.sender.clone(),
                    is_direct: direct_with.is_some(),
                };
                self.invite(&ghost, &invite).await?;
            }
        }
        Ok(())
    }

    fn may_invite(&self, inviter: &UserId, ghost: &UserId, room: &RoomId) -> bool {
        self.rules.agents.borrow().get(ghost).is_some_and(|agent| agent.policy.admits(inviter, room).is_ok())
    }

    async fn invite(&mut self, ghost: &UserId, Invite { room, inviter, is_direct }: &Invite) -> Result<()> {
        self.know_room(room).await?;
        self.wakes.queue(Queue::Memberships);
        // Taking the lease away stops a worker that is still busy with an earlier invite.
        let invite = sql!(
            "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, inviter_mxid, changed_at, due_at, direct_with)
             VALUES ($1, $2, $3, $4, $5, $5, $6) ON CONFLICT (room_id, ghost_mxid) DO UPDATE
             SET state = $3, inviter_mxid = $4, changed_at = $5, due_at = $5, direct_with = $6, crowded_at = NULL,
                 settled_at = NULL, failures = 0, lease_owner = NULL",
            room,
            ghost,
            if self.may_invite(inviter, ghost, room) { Standing::Invited } else { Standing::Declining },
            inviter,
            self.now,
            is_direct.then_some(inviter),
        );
        self.run(invite).await.map(drop)
    }

    async fn join(&mut self, room: &RoomId, ghost: &UserId, at: Timestamp) -> Result<()> {
        self.know_room(room).await?;
        // With no invite there is nothing to read back to.
        let join = "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, changed_at, settled_at) VALUES ($1, $2, 'joined', $3, $3)
            ON CONFLICT (room_id, ghost_mxid) DO UPDATE SET state = 'joined', changed_at = $3";
        self.run(sql!(join, room, ghost, at)).await?;
        self.welcome(room, ghost).await
    }

    async fn leave(&mut self, room: &RoomId, ghost: &UserId) -> Result<()> {
        self.run(sql!("DELETE FROM bridge_memberships WHERE room_id = $1 AND ghost_mxid = $2", room, ghost)).await?;
        let unsent = "DELETE FROM bridge_outbox WHERE kind = 'welcome' AND due_at IS NOT NULL AND room_id = $1 AND ghost_mxid = $2";
        self.run(sql!(unsent, room, ghost)).await?;
        self.wakes.queue(Queue::Outbox);
        // After a later join the room is welcomed again, and what was said meanwhile is not caught up on.
        let reset = "UPDATE bridge_rooms SET catch_up_cursor = NULL, welcomed_at = NULL WHERE room_id = $1
            AND NOT EXISTS (SELECT 1 FROM bridge_memberships WHERE room_id = $1 AND state = 'joined')";
        self.run(sql!(reset, room)).await.map(drop)
    }
}
