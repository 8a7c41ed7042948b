//! Envelopes, and the replay record of each Megolm session.

use std::collections::{HashMap, HashSet};

use sotto_common::sql::Sql;

use super::{Query, Transaction, columns::Json};
use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    envelope::{Envelope, EnvelopeEnd},
    event::Event,
    replay::SeenIndexes,
};

pub struct NewEnvelope<'a> {
    pub event: &'a Event,
    pub session_hash: &'a str,
    /// Set if it is refused at intake.
    pub end: Option<EnvelopeEnd>,
}

pub fn rooms_with_live() -> Query<Vec<RoomId>> {
    Query::readable(sql!("SELECT DISTINCT room_id FROM bridge_encrypted_intake WHERE terminal_reason IS NULL"))
        .map(|rooms| rooms.into_iter().map(|(room,)| room).collect())
}

/// In order of arrival.
pub fn live_in(room: &RoomId) -> Query<Vec<Envelope>> {
    let live = "SELECT * FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1 ORDER BY arrival";
    Query::readable(sql!(live, room))
}

pub fn live_among(room: &RoomId, events: &[&EventId]) -> Query<Vec<Envelope>> {
    let live = "SELECT * FROM bridge_encrypted_intake WHERE matrix_event_id IN (SELECT value FROM json_each($2))
        AND state = 'awaiting_key' AND room_id = $1";
    Query::all(sql!(live, room, Json(events)))
}

/// How many each sender has that still wait after an attempt.
pub fn waiting_by_sender(room: &RoomId) -> Query<HashMap<UserId, i64>> {
    let count = "SELECT sender_mxid, COUNT(*) FROM bridge_encrypted_intake
        WHERE terminal_reason IS NULL AND room_id = $1 AND attempts > 0 GROUP BY sender_mxid";
    Query::<Vec<(UserId, i64)>>::all(sql!(count, room)).map(HashMap::from_iter)
}

pub fn has_untried(room: &RoomId, sender: &UserId) -> Query<bool> {
    let untried = "SELECT 1 FROM bridge_encrypted_intake
        WHERE terminal_reason IS NULL AND room_id = $1 AND sender_mxid = $2 AND attempts = 0 LIMIT 1";
    Query::<Option<(i64,)>>::optional(sql!(untried, room, sender)).map(|found| found.is_some())
}

pub fn seen_indexes(room: &RoomId, sessions: &HashSet<&str>) -> Query<HashMap<String, SeenIndexes>> {
    let seen = "SELECT session_hash, seen FROM bridge_megolm_indexes
        WHERE room_id = $1 AND session_hash IN (SELECT value FROM json_each($2))";
    Query::<Vec<(String, Json<SeenIndexes>)>>::all(sql!(seen, room, Json(sessions)))
        .map(|seen| seen.into_iter().map(|(session, Json(indexes))| (session, indexes)).collect())
}

pub fn save_seen_indexes(transaction: &mut Transaction, room: &RoomId, seen: HashMap<String, SeenIndexes>) {
    let save = "INSERT INTO bridge_megolm_indexes VALUES {rows}
        ON CONFLICT (room_id, session_hash) DO UPDATE SET seen = excluded.seen";
    for save in Sql::batches(save, seen.into_iter().map(|(session, seen)| values![room, session, Json(seen)]).collect())
    {
        transaction.write(save);
    }
}

/// Their tombstones must have been written. `pushed_in` is the homeserver's transaction.
pub fn insert(transaction: &mut Transaction, envelopes: &[NewEnvelope], pushed_in: Option<&str>, deadline: Timestamp) {
    let insert = "INSERT INTO bridge_encrypted_intake (matrix_event_id, arrival, room_id, sender_mxid, intake_fingerprint,
            origin_server_ts, transaction_id, session_hash, state, terminal_reason, received_at, next_attempt_at, deadline)
        SELECT matrix_event_id, id, room_id, sender_mxid, fingerprint, column2, column3, column4, column5, column6, column7,
            column7, column8
        FROM (VALUES {rows}) AS pushed JOIN bridge_events ON matrix_event_id = column1";
    let mut rows = Vec::new();
    for NewEnvelope { event, session_hash, end } in envelopes {
        let state = end.map_or("awaiting_key", EnvelopeEnd::state);
        rows.push(values![event.id, event.sent_at, pushed_in, session_hash, state, end, transaction.now, deadline]);
        if end.is_none() {
            transaction.slots += 1;
            transaction.wakes.rooms.insert(event.room.clone());
        }
    }
    for insert in Sql::batches(insert, rows) {
        transaction.write(insert);
    }
}

pub(super) fn end(transaction: &mut Transaction, events: &[EventId], end: EnvelopeEnd) {
    let finish = "UPDATE bridge_encrypted_intake SET state = $2, terminal_reason = $3
        WHERE matrix_event_id IN (SELECT value FROM json_each($1))";
    transaction.write(sql!(finish, Json(events), end.state(), end));
    transaction.slots -= events.len() as i64;
}

/// After an attempt that did not end them. Each comes with whether it has recorded its index.
pub fn postpone(transaction: &mut Transaction, envelopes: &[(&Envelope, bool)]) {
    let postpone = "UPDATE bridge_encrypted_intake SET attempts = column2, next_attempt_at = column3,
            index_recorded_at = COALESCE(index_recorded_at, column4)
        FROM (VALUES {rows}) AS attempted WHERE matrix_event_id = column1";
    let now = transaction.now;
    let row = |(envelope, has_recorded): &(&Envelope, bool)| {
        let (attempts, next_attempt_at) = envelope.after_attempt(now);
        values![envelope.matrix_event_id, attempts, next_attempt_at, has_recorded.then_some(now)]
    };
    for postpone in Sql::batches(postpone, envelopes.iter().map(row).collect()) {
        transaction.write(postpone);
    }
}

/// Makes the envelopes of these sessions due, or with `None` all of the room's.
pub fn wake(transaction: &mut Transaction, room: &RoomId, sessions: Option<&HashSet<String>>) {
    let wake = "UPDATE bridge_encrypted_intake SET next_attempt_at = $3 WHERE terminal_reason IS NULL AND room_id = $1
        AND next_attempt_at > $3 AND ($2 IS NULL OR session_hash IN (SELECT value FROM json_each($2)))";
    transaction.write(sql!(wake, room, sessions.map(Json), transaction.now));
}

/// Has the room's envelopes looked at again once the transaction commits.
pub fn announce(transaction: &mut Transaction, room: &RoomId) {
    transaction.wakes.rooms.insert(room.clone());
}
