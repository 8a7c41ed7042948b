//! The homeserver's transactions, and the tombstone of every event.

use std::collections::HashMap;

use sotto_common::sql::Sql;

use super::{Query, Transaction, columns::Json};
use crate::model::{
    EventId, RoomId, UserId,
    event::{Antecedent, Event, OpenPrompt, Origin, ThreadEvent, Tombstone},
};

/// How far back a thread is searched for the agent that was last asked.
const MAX_THREAD_EVENTS: i64 = 500;

pub fn has_transaction(id: &str, body_sha256: &str) -> Query<bool> {
    let find = "SELECT 1 FROM bridge_transactions WHERE transaction_id = $1 AND body_sha256 = $2";
    Query::<Option<(i64,)>>::optional(sql!(find, id, body_sha256)).map(|found| found.is_some())
}

pub fn insert_transaction(transaction: &mut Transaction, id: &str, body_sha256: &str) {
    let insert = "INSERT INTO bridge_transactions VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
    transaction.write(sql!(insert, id, body_sha256, transaction.now));
}

/// Of those that have a tombstone.
pub fn fingerprints(events: &[&Event]) -> Query<HashMap<EventId, String>> {
    let known = "SELECT matrix_event_id, fingerprint FROM bridge_events
        WHERE matrix_event_id IN (SELECT value FROM json_each($1))";
    let ids = Json(Vec::from_iter(events.iter().map(|event| &event.id)));
    Query::<Vec<(EventId, String)>>::all(sql!(known, ids)).map(HashMap::from_iter)
}

pub fn insert_tombstones(transaction: &mut Transaction, events: &[&Event]) {
    let insert =
        "INSERT INTO bridge_events (matrix_event_id, room_id, sender_mxid, fingerprint, thread_root, replies_to,
        replaces, retained_from, is_post) VALUES {rows} ON CONFLICT DO NOTHING";
    let now = transaction.now;
    let tombstone = |event @ Event { id, room, sender, fingerprint, relation, sent_at, .. }: &&Event| {
        // An event dated in the future could otherwise outlive its tombstone and run again.
        values![
            id,
            room,
            sender,
            fingerprint,
            relation.thread,
            relation.replies_to,
            relation.replaces,
            now.max(*sent_at),
            i64::from(event.is_post())
        ]
    };
    for insert in Sql::batches(insert, events.iter().map(tombstone).collect()) {
        transaction.write(insert);
    }
}

pub fn tombstone(room: &RoomId, event: &EventId) -> Query<Option<Tombstone>> {
    Query::optional(sql!("SELECT * FROM bridge_events WHERE matrix_event_id = $1 AND room_id = $2", event, room))
}

/// The event's place in the order of arrival.
pub fn arrival(event: &EventId) -> Query<i64> {
    Query::one(sql!("SELECT id FROM bridge_events WHERE matrix_event_id = $1", event)).map(|(id,)| id)
}

/// An open job's message counts even before the homeserver has pushed it back.
pub fn antecedents(room: &RoomId, event: &EventId) -> Query<Vec<Antecedent>> {
    Query::all(sql!(
        "SELECT e.sender_mxid, j.ghost_mxid FROM bridge_events e
         LEFT JOIN bridge_delegations j ON j.matrix_event_id = e.matrix_event_id WHERE e.matrix_event_id = $2 AND e.room_id = $1
         UNION SELECT o.ghost_mxid, NULL FROM bridge_delegations j JOIN bridge_outbox o ON o.job_id = j.id
         WHERE j.ended_at IS NULL AND j.room_id = $1 AND o.event_id = $2",
        room,
        event,
    ))
}

/// The ghosts whose open question to the sender of `origin` is the last that anyone else has posted in that place.
pub fn asking_last(origin: &Origin, thread: Option<&EventId>) -> Query<Vec<UserId>> {
    let asking = "SELECT DISTINCT j.ghost_mxid FROM bridge_delegations j
        JOIN bridge_outbox o ON o.job_id = j.id AND o.kind = 'question' AND o.turn = j.turn - 1
        JOIN bridge_events question ON question.matrix_event_id = o.event_id
        JOIN bridge_events answer ON answer.matrix_event_id = $3 AND answer.id > question.id
        WHERE j.ended_at IS NULL AND j.room_id = $1 AND j.sender_mxid = $2 AND j.state = 'awaiting_input'
        AND COALESCE(j.thread_root, '') = $4 AND NOT EXISTS (
            SELECT 1 FROM bridge_events e WHERE e.id > question.id AND e.id < answer.id AND e.room_id = $1
            AND e.is_post = 1 AND COALESCE(e.thread_root, '') = $4 AND e.sender_mxid NOT IN ($2, j.ghost_mxid))";
    let ghosts = Query::all(sql!(asking, origin.room, origin.sender, origin.event, thread.map_or("", |root| &**root)));
    ghosts.map(|ghosts| ghosts.into_iter().map(|(ghost,)| ghost).collect())
}

/// What came in the thread before `origin`, latest first.
pub fn thread_before(origin: &Origin, thread: &EventId) -> Query<Vec<ThreadEvent>> {
    Query::all(sql!(
        "SELECT e.id AS arrival, e.sender_mxid, j.ghost_mxid FROM bridge_events e
         LEFT JOIN bridge_delegations j ON j.matrix_event_id = e.matrix_event_id
         WHERE e.thread_root = $1 AND e.room_id = $2 AND e.id < (SELECT id FROM bridge_events WHERE matrix_event_id = $3)
         ORDER BY e.id DESC LIMIT $4",
        thread,
        origin.room,
        origin.event,
        MAX_THREAD_EVENTS,
    ))
}

/// The open jobs of the room or of `ghost` there, and the sender's live envelopes, from before `origin`. Latest first.
pub fn open_prompts_before(origin: &Origin, ghost: Option<&UserId>) -> Query<Vec<OpenPrompt>> {
    Query::all(sql!(
        "SELECT * FROM bridge_events WHERE matrix_event_id IN (
             SELECT matrix_event_id FROM bridge_delegations WHERE ended_at IS NULL AND room_id = $1 AND terminal_reason IS NULL
                 AND $4 IN ('', ghost_mxid)
             UNION SELECT matrix_event_id FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1 AND sender_mxid = $3
         ) AND id < (SELECT id FROM bridge_events WHERE matrix_event_id = $2) ORDER BY id DESC",
        origin.room,
        origin.event,
        origin.sender,
        ghost.map_or("", |ghost| &**ghost),
    ))
}
