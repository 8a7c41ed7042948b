//! Which ghosts are in which rooms. A membership is queued for a review after an invite, or after someone has left.

use super::{ContentKey, Lease, Query, Queue, Transaction, Work, rooms};
use crate::model::{
    RoomId, Timestamp, UserId,
    event::Invite,
    room::{MembershipState, RoomGhost},
};

impl Work for RoomGhost {
    type Row = Self;

    const QUEUE: Queue = Queue::Memberships;

    fn from_row(row: Self, _: &ContentKey) -> Option<Self> {
        Some(row)
    }
}

pub fn of_ghost(ghost: &UserId) -> Query<Vec<RoomGhost>> {
    Query::readable(sql!("SELECT * FROM bridge_memberships WHERE ghost_mxid = $1", ghost))
}

pub fn joined_rooms() -> Query<Vec<RoomId>> {
    Query::readable(sql!("SELECT DISTINCT room_id FROM bridge_memberships WHERE state = 'joined'"))
        .map(|rooms| rooms.into_iter().map(|(room,)| room).collect())
}

/// Taking the lease away stops a worker that is still busy with an earlier invite.
pub fn invite(transaction: &mut Transaction, ghost: &UserId, invite: &Invite, state: MembershipState) {
    rooms::insert(transaction, &invite.room);
    transaction.write(sql!(
        "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, inviter_mxid, changed_at, due_at, direct_with)
         SELECT room_id, $2, $3, $4, $5, $5, $6 FROM bridge_rooms WHERE room_id = $1 ON CONFLICT (room_id, ghost_mxid)
         DO UPDATE SET state = $3, inviter_mxid = $4, changed_at = $5, due_at = $5, direct_with = $6, counted_at = NULL,
             crowded_at = NULL, settled_at = NULL, failures = 0, retries = NULL, lease_owner = NULL",
        invite.room,
        ghost,
        state,
        invite.inviter,
        transaction.now,
        invite.is_direct.then_some(&invite.inviter),
    ));
    transaction.wakes.queue(Queue::Memberships);
}

/// With no invite there is nothing to read back to, so a new membership is settled at once.
pub fn join(transaction: &mut Transaction, room: &RoomId, ghost: &UserId, at: Timestamp) {
    rooms::insert(transaction, room);
    let join = "INSERT INTO bridge_memberships (room_id, ghost_mxid, state, changed_at, settled_at)
        SELECT room_id, $2, 'joined', $3, $3 FROM bridge_rooms WHERE room_id = $1
        ON CONFLICT (room_id, ghost_mxid) DO UPDATE SET state = 'joined', changed_at = $3";
    transaction.write(sql!(join, room, ghost, at));
}

pub fn delete(transaction: &mut Transaction, room: &RoomId, ghost: &UserId) {
    transaction.write(sql!("DELETE FROM bridge_memberships WHERE room_id = $1 AND ghost_mxid = $2", room, ghost));
}

/// Has one of the room's ghosts read its members again. A worker that read them too early loses its lease.
pub fn request_review(transaction: &mut Transaction, room: &RoomId, at: Timestamp) {
    let review = "UPDATE bridge_memberships SET due_at = COALESCE(due_at, $2), lease_owner = NULL
        WHERE id = (SELECT MIN(id) FROM bridge_memberships WHERE room_id = $1 AND state = 'joined')";
    transaction.write(sql!(review, room, at));
    transaction.wakes.queue(Queue::Memberships);
}

/// Takes the membership off its queue. Unless the ghost has joined, that forgets it.
pub fn close_review(transaction: &mut Transaction, lease: &Lease) {
    transaction.write(sql!("DELETE FROM bridge_memberships WHERE id = $1 AND state <> 'joined'", lease.id));
    let close = "UPDATE bridge_memberships SET settled_at = $2, counted_at = COALESCE(counted_at, $2), due_at = NULL,
        lease_owner = NULL, failures = 0, retries = NULL WHERE id = $1";
    transaction.write(sql!(close, lease.id, transaction.now));
}

/// `user` has joined or been invited, which is a third member for each direct chat that is not theirs.
pub fn note_arrival(transaction: &mut Transaction, room: &RoomId, user: &UserId) {
    let crowd =
        "UPDATE bridge_memberships SET crowded_at = $3 WHERE room_id = $1 AND direct_with <> $2 AND ghost_mxid <> $2";
    transaction.write(sql!(crowd, room, user, transaction.now));
}

/// Records whether the room had more than two members at `read_at`, unless a third has been pushed since.
pub fn save_count(transaction: &mut Transaction, room: &RoomId, is_crowded: bool, read_at: Timestamp) {
    let save = "UPDATE bridge_memberships SET crowded_at = $2, counted_at = $3
        WHERE room_id = $1 AND direct_with IS NOT NULL AND COALESCE(crowded_at, 0) < $3";
    transaction.write(sql!(save, room, is_crowded.then_some(read_at), read_at));
}
