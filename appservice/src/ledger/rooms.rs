//! What is known of each room.

use std::collections::HashMap;

use sotto_common::sql::{self, IntoQuery};

use super::{Query, Transaction, columns::Json, history};
use crate::model::{
    EventId, RoomId,
    envelope::Episode,
    room::{RoomFacts, RoomGhost},
};

/// A room that the ledger has never heard of has facts too.
pub fn facts_of(rooms: &[&RoomId]) -> Query<HashMap<RoomId, RoomFacts>> {
    let facts = "SELECT value AS id, encrypted_since, COALESCE(settings_version, '') AS settings_version,
            COALESCE(members_version, '') AS members_version, refused_at, welcomed_at, paused_at,
            COALESCE(is_for_verification, 0) AS is_for_verification, recaps_from, standing_from,
            (SELECT is_on FROM bridge_history_choices c WHERE c.room_id = value AND holder = value) AS history_is_on,
            (SELECT COUNT(*) FROM bridge_delegations
             WHERE ended_at IS NULL AND room_id = value AND state = 'awaiting_input') AS open_questions,
            (SELECT floor_at FROM bridge_ledger) AS restored_at,
            (SELECT COUNT(*) FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = value)
            + (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND room_id = value) AS used_slots
        FROM json_each($1) LEFT JOIN bridge_rooms r ON r.room_id = value";
    let ghosts = "SELECT * FROM bridge_memberships WHERE room_id IN (SELECT value FROM json_each($1))
        AND state <> 'declining' ORDER BY state DESC, id";
    let facts = Query::<Vec<RoomFacts>>::all(sql!(facts, Json(rooms)));
    let ghosts = Query::<Vec<RoomGhost>>::readable(sql!(ghosts, Json(rooms)));
    (facts, ghosts).into_query().map(|(facts, ghosts)| {
        let mut rooms = HashMap::from_iter(facts.into_iter().map(|room| (room.id.clone(), room)));
        for ghost in ghosts {
            rooms.entry(ghost.room_id.clone()).and_modify(|room: &mut RoomFacts| room.ghosts.push(ghost));
        }
        rooms
    })
}

pub fn facts(room: &RoomId) -> Query<RoomFacts> {
    facts_of(&[room]).try_map(|rooms| rooms.into_values().next().ok_or(sql::Error::Damaged))
}

pub fn cursor(room: &RoomId) -> Query<Option<String>> {
    Query::optional(sql!("SELECT catch_up_cursor FROM bridge_rooms WHERE room_id = $1", room))
        .map(|row| row.and_then(|(cursor,)| cursor))
}

/// Those from before causes were recorded are left out.
pub fn episodes(room: &RoomId) -> Query<Vec<Episode>> {
    Query::readable(sql!("SELECT * FROM bridge_episodes WHERE room_id = $1", room))
}

pub(super) fn insert(transaction: &mut Transaction, room: &RoomId) {
    transaction.write(sql!("INSERT INTO bridge_rooms (room_id) VALUES ($1) ON CONFLICT DO NOTHING", room));
}

pub fn set_cursor(transaction: &mut Transaction, room: &RoomId, cursor: &str) {
    transaction.write(sql!("UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1", room, cursor));
}

/// Gives the room a cursor, if it has none.
pub fn start_cursor(transaction: &mut Transaction, room: &RoomId, cursor: &str) {
    let start = "UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1 AND catch_up_cursor IS NULL";
    transaction.write(sql!(start, room, cursor));
}

/// After a later join the room is welcomed again, and what was said meanwhile is not caught up on.
pub fn reset(transaction: &mut Transaction, room: &RoomId) {
    let reset =
        "UPDATE bridge_rooms SET catch_up_cursor = NULL, welcomed_at = NULL, paused_at = NULL WHERE room_id = $1";
    transaction.write(sql!(reset, room));
    history::end_standing(transaction, room);
}

pub fn set_for_verification(transaction: &mut Transaction, room: &RoomId) {
    insert(transaction, room);
    transaction.write(sql!("UPDATE bridge_rooms SET is_for_verification = 1 WHERE room_id = $1", room));
}

pub fn set_settings_version(transaction: &mut Transaction, room: &RoomId, event: &EventId) {
    let set = "INSERT INTO bridge_rooms (room_id, settings_version) VALUES ($1, $2)
        ON CONFLICT (room_id) DO UPDATE SET settings_version = $2";
    transaction.write(sql!(set, room, event));
}

pub fn set_members_version(transaction: &mut Transaction, room: &RoomId, event: &EventId) {
    transaction.write(sql!("UPDATE bridge_rooms SET members_version = $2 WHERE room_id = $1", room, event));
}

pub fn set_encrypted(transaction: &mut Transaction, room: &RoomId) {
    let set = "UPDATE bridge_rooms SET encrypted_since = $2 WHERE room_id = $1 AND encrypted_since IS NULL";
    transaction.write(sql!(set, room, transaction.now));
}

pub(super) fn set_welcomed(transaction: &mut Transaction, room: &RoomId, is_welcomed: bool) {
    let welcomed_at = is_welcomed.then_some(transaction.now);
    let update = "UPDATE bridge_rooms SET welcomed_at = $2, paused_at = CASE WHEN $2 IS NULL THEN paused_at END
        WHERE room_id = $1";
    transaction.write(sql!(update, room, welcomed_at));
}

pub(super) fn set_paused(transaction: &mut Transaction, room: &RoomId) {
    let pause = "UPDATE bridge_rooms SET paused_at = $2, welcomed_at = NULL WHERE room_id = $1";
    transaction.write(sql!(pause, room, transaction.now));
}

pub(super) fn set_refused(transaction: &mut Transaction, room: &RoomId) {
    transaction.write(sql!("UPDATE bridge_rooms SET refused_at = $2 WHERE room_id = $1", room, transaction.now));
}

pub(super) fn save_episode(
    transaction: &mut Transaction,
    room: &RoomId,
    Episode { cause, began_at, last_at }: Episode,
) {
    let save = "INSERT INTO bridge_episodes VALUES ($1, $2, $3, $4)
        ON CONFLICT (room_id, cause) DO UPDATE SET began_at = $3, last_at = $4";
    transaction.write(sql!(save, room, cause, began_at, last_at));
}
