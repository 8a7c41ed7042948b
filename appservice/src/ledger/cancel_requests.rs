//! Cancels by someone other than the asker, until their power level has been read.

use serde::Deserialize;

use super::{ContentKey, Lease, Query, Queue, Transaction, Work};
use crate::model::{EventId, RoomId, UserId};

#[derive(Debug, Deserialize)]
pub struct CancelRequest {
    pub matrix_event_id: EventId,
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    pub target_event_id: EventId,
}

impl Work for CancelRequest {
    type Row = Self;

    const QUEUE: Queue = Queue::CancelRequests;

    fn from_row(row: Self, _: &ContentKey) -> Option<Self> {
        Some(row)
    }
}

pub fn count(room: &RoomId, sender: &UserId) -> Query<i64> {
    let count = "SELECT COUNT(*) FROM bridge_cancel_requests WHERE room_id = $1 AND sender_mxid = $2";
    Query::one(sql!(count, room, sender)).map(|(count,)| count)
}

pub(super) fn insert(transaction: &mut Transaction, by: &EventId, room: &RoomId, sender: &UserId, target: &EventId) {
    let insert = "INSERT INTO bridge_cancel_requests (matrix_event_id, room_id, sender_mxid, target_event_id, due_at)
        SELECT matrix_event_id, $2, $3, $4, $5 FROM bridge_events WHERE matrix_event_id = $1 ON CONFLICT DO NOTHING";
    transaction.write(sql!(insert, by, room, sender, target, transaction.now));
    transaction.wakes.queue(Queue::CancelRequests);
}

pub fn delete(transaction: &mut Transaction, lease: &Lease) {
    transaction.write(sql!("DELETE FROM bridge_cancel_requests WHERE id = $1", lease.id));
}
