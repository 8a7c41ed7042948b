//! The `!history` commands that wait, and the choices that hold.

use serde::Deserialize;

use super::{
    ContentKey, Lease, Query, Queue, Transaction, Work,
    columns::{Json, parsed},
};
use crate::model::{
    RoomId, Timestamp,
    history::{Choice, HistoryRequest},
};

/// A room's requests are taken one at a time, since each rewrites one list on the homeserver.
pub(super) const IS_NEXT: &str = "NOT EXISTS (SELECT 1 FROM bridge_history_requests ahead
    WHERE ahead.room_id = q.room_id AND ahead.id < q.id)";

#[derive(Deserialize)]
pub struct RequestRow {
    request: Option<String>,
}

impl Work for HistoryRequest {
    type Row = RequestRow;

    const QUEUE: Queue = Queue::HistoryRequests;

    fn from_row(row: RequestRow, _: &ContentKey) -> Option<Self> {
        parsed(row.request)
    }
}

pub fn choices(room: &RoomId) -> Query<Vec<Choice>> {
    Query::all(sql!("SELECT * FROM bridge_history_choices WHERE room_id = $1", room))
}

pub fn has_requests(room: &RoomId) -> Query<bool> {
    Query::<Option<(i64,)>>::optional(sql!("SELECT id FROM bridge_history_requests WHERE room_id = $1 LIMIT 1", room))
        .map(|found| found.is_some())
}

/// It takes the place of the sender's earlier one about the same holder, which bounds the queue.
pub(super) fn request(transaction: &mut Transaction, request: &HistoryRequest) {
    let (room, sender, holder) = (&request.command.room_id, &request.command.sender_mxid, &request.choice.holder);
    let earlier = "DELETE FROM bridge_history_requests WHERE room_id = $1 AND sender_mxid = $2 AND holder = $3";
    let insert = "INSERT INTO bridge_history_requests (room_id, sender_mxid, holder, request, due_at)
        VALUES ($1, $2, $3, $4, $5)";
    transaction.write(sql!(earlier, room, sender, holder));
    transaction.write(sql!(insert, room, sender, holder, Json(request), transaction.now));
    transaction.wakes.queue(Queue::HistoryRequests);
}

pub fn end_request(transaction: &mut Transaction, lease: &Lease) {
    transaction.write(sql!("DELETE FROM bridge_history_requests WHERE id = $1", lease.id));
    transaction.wakes.queue(Queue::HistoryRequests);
}

pub(super) fn save_choice(transaction: &mut Transaction, room: &RoomId, Choice { holder, is_on, chosen_at }: &Choice) {
    let save = "INSERT INTO bridge_history_choices VALUES ($1, $2, $3, $4)
        ON CONFLICT (room_id, holder) DO UPDATE SET is_on = $3, chosen_at = $4";
    transaction.write(sql!(save, room, holder, i64::from(*is_on), chosen_at));
}

/// A moderator's `on` ends when the last ghost leaves. Every `off` stays.
pub(super) fn end_standing(transaction: &mut Transaction, room: &RoomId) {
    transaction
        .write(sql!("DELETE FROM bridge_history_choices WHERE room_id = $1 AND holder = $1 AND is_on = 1", room));
}

pub(super) fn promise(
    transaction: &mut Transaction,
    room: &RoomId,
    recaps_from: Option<Timestamp>,
    standing_from: Option<Timestamp>,
) {
    let promise = "UPDATE bridge_rooms SET recaps_from = $2, standing_from = $3 WHERE room_id = $1";
    transaction.write(sql!(promise, room, recaps_from, standing_from));
}
