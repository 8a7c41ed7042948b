//! Which ghosts are in which rooms, on which devices, and what is known of each room.

use std::collections::HashSet;

use strum::{Display, EnumString};

use super::{Lease, Leased, Ledger, Queue, Result, Work, commit::Commit};
use crate::model::{
    RoomId, Timestamp, UserId,
    event::{Event, Membership},
};

/// The joined come first, and of those the earliest.
const GHOSTS_IN_ROOM: &str = "SELECT ghost_mxid, state FROM bridge_memberships
    WHERE room_id = $1 AND state <> 'declining' ORDER BY state DESC, id";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    /// By someone who may invoke the ghost. Mentions already count, and wait for the join.
    Invited,
    Declining,
    Joined,
}

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct RoomGhost {
    pub ghost_mxid: UserId,
    pub state: Standing,
}

/// An invite that is not dealt with yet. A joined ghost may still have to read back to it.
#[derive(Debug, sqlx::FromRow)]
pub struct Invitation {
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub inviter_mxid: UserId,
    pub state: Standing,
    pub changed_at: Timestamp,
}

impl Work for Invitation {
    const QUEUE: Queue = Queue::Invitations;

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

    pub async fn cursor(&self, room: &RoomId) -> Result<Option<String>> {
        let cursors = self.read(sql!("SELECT catch_up_cursor FROM bridge_rooms WHERE room_id = $1", room)).await?;
        Ok(cursors.into_iter().find_map(|(cursor,)| cursor))
    }

    /// Gives the room a cursor, if it has none.
    pub async fn start_cursor(&self, room: &RoomId, cursor: &str) -> Result<()> {
        let start = "UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1 AND catch_up_cursor IS NULL";
        self.write(sql!(start, room, cursor)).await.map(drop)
    }

    pub async fn record_device(&self, ghost: &UserId, device: Option<&str>) -> Result<()> {
        let record = "INSERT INTO bridge_ghosts VALUES ($1, $2) ON CONFLICT (ghost_mxid) DO UPDATE SET device_id = $2";
        self.write(sql!(record, ghost, device)).await.map(drop)
    }

    pub async fn remember_encrypted(&self, room: &RoomId, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.remember_encrypted(room).await?;
        commit.finish().await
    }

    pub async fn joined(&self, invitation: &Leased<Invitation>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(invitation.lease).await?;
        commit.join(&invitation.work.room_id, &invitation.work.ghost_mxid).await?;
        commit.finish().await
    }

    /// Takes the invitation off its queue. Unless the ghost has joined, that forgets it.
    pub async fn close_invitation(&self, invitation: &Leased<Invitation>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.release(invitation.lease, None, 0).await?;
        commit
            .run(sql!("DELETE FROM bridge_memberships WHERE id = $1 AND state <> 'joined'", invitation.lease.id))
            .await?;
        commit.finish().await
    }

    /// Mends what lost pushes left wrong, from the homeserver's own lists as they were at `read_at`.
    pub async fn reconcile(
        &self,
        ghost: &UserId,
        mut joined: HashSet<RoomId>,
        invites: &[(RoomId, UserId)],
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
            commit.join(room, ghost).await?;
        }
        for (room, inviter) in invites.iter().filter(|(room, _)| !kept.contains(room) && !joined.contains(room)) {
            commit.invite(room, ghost, inviter).await?;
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
        let first = self.ghosts_in(room).await?.into_iter().next();
        Ok(first.filter(|ghost| ghost.state == Standing::Joined).map(|ghost| ghost.ghost_mxid))
    }

    pub async fn change_membership(&mut self, event: &Event, user: &UserId, membership: Membership) -> Result<()> {
        match (self.rules.namespace.contains(user), membership) {
            (true, Membership::Invite) => self.invite(&event.room, user, &event.sender).await,
            (true, Membership::Join) => self.join(&event.room, user).await,
            (true, Membership::Gone) => self.leave(&event.room, user).await,
            (false, Membership::Gone) => self.asker_left(&event.room, user).await,
            (false, _) => Ok(()),
        }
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

    async fn invite(&mut self, room: &RoomId, ghost: &UserId, inviter: &UserId) -> Result<()> {
        let is_welcome = self.rules.agents.borrow().get(ghost).is_some_and(|agent| agent.allows(inviter));
        self.know_room(room).await?;
        self.wakes.queue(Queue::Invitations);
        // Taking the lease away stops a worker that is still busy with an earlier invite.
        let invite = sql!(
            "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, inviter_mxid, changed_at, due_at)
             VALUES ($1, $2, $3, $4, $5, $5) ON CONFLICT (room_id, ghost_mxid) DO UPDATE
             SET state = $3, inviter_mxid = $4, changed_at = $5, due_at = $5, failures = 0, lease_owner = NULL",
            room,
            ghost,
            if is_welcome { Standing::Invited } else { Standing::Declining },
            inviter,
            self.now,
        );
        self.run(invite).await.map(drop)
    }

    async fn join(&mut self, room: &RoomId, ghost: &UserId) -> Result<()> {
        self.know_room(room).await?;
        let join =
            "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, changed_at) VALUES ($1, $2, 'joined', $3)
            ON CONFLICT (room_id, ghost_mxid) DO UPDATE SET state = 'joined', changed_at = $3";
        self.run(sql!(join, room, ghost, self.now)).await.map(drop)
    }

    async fn leave(&mut self, room: &RoomId, ghost: &UserId) -> Result<()> {
        self.run(sql!("DELETE FROM bridge_memberships WHERE room_id = $1 AND ghost_mxid = $2", room, ghost)).await?;
        // What is said while no ghost is there must not be caught up on after a later join.
        let reset = "UPDATE bridge_rooms SET catch_up_cursor = NULL WHERE room_id = $1
            AND NOT EXISTS (SELECT 1 FROM bridge_memberships WHERE room_id = $1 AND state = 'joined')";
        self.run(sql!(reset, room)).await.map(drop)
    }

    async fn know_room(&mut self, room: &RoomId) -> Result<()> {
        self.run(sql!("INSERT INTO bridge_rooms (room_id) VALUES ($1) ON CONFLICT DO NOTHING", room)).await.map(drop)
    }
}
