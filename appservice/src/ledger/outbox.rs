//! Everything that ghosts say, until it is sent.

use sotto_common::sql::{Durability, IntoQuery, Sql};

use super::{ContentKey, Durable, Query, Queue, Transaction, Work, columns::Json, content_key::Column};
use crate::model::{
    Private, RoomId, Timestamp, UserId,
    event::Stamp,
    job::Mention,
    outbox::{Delivery, Draft, Outgoing, StoredMessage},
    outgoing::Content,
};
use crate::policy::rollback::Claims;

/// The order of the queue. A job's messages go out one after another, but only an extra waits for an extra. A room's
/// welcome goes before them all, unless it is another ghost's and keeps failing.
pub(super) const IS_NEXT: &str = "NOT EXISTS (SELECT 1 FROM bridge_outbox ahead
        WHERE ahead.job_id = q.job_id AND ahead.id < q.id AND ahead.due_at IS NOT NULL
        AND (ahead.kind NOT IN ('pin', 'unpin', 'arm', 'disarm') OR q.kind IN ('pin', 'unpin', 'arm', 'disarm')))
    AND NOT EXISTS (SELECT 1 FROM bridge_outbox w
        WHERE w.kind = 'welcome' AND w.due_at IS NOT NULL AND w.room_id = q.room_id AND q.kind <> 'welcome'
        AND (w.ghost_mxid = q.ghost_mxid OR w.failures < 5))";

/// The send follows the claim with no other commit, so the claim must be on the disk first.
#[derive(Debug)]
pub struct ClaimedMessage {
    pub message: Outgoing,
    /// `None` if it is damaged, or its key is lost.
    pub content: Option<Content>,
    pub claim: Durable,
}

impl Work for ClaimedMessage {
    type Row = Outgoing;

    const QUEUE: Queue = Queue::Outbox;
    const DURABILITY: Durability = Durability::Durable;
    /// `$4` is now. The first claim pins the device, under which the homeserver drops a repeat.
    const ALSO_SET: &str = ", claims = claims + 1, first_attempt_at = COALESCE(first_attempt_at, $4),
        pinned_device_id = CASE WHEN first_attempt_at IS NOT NULL THEN pinned_device_id
            ELSE (SELECT device_id FROM bridge_ghosts g WHERE g.ghost_mxid = bridge_outbox.ghost_mxid) END";
    const ALSO_RETURN: &str = ", (SELECT floor_at FROM bridge_ledger) AS restored_at,
        (SELECT device_id FROM bridge_ghosts g WHERE g.ghost_mxid = bridge_outbox.ghost_mxid) AS device_id,
        (SELECT encrypted_since FROM bridge_rooms r WHERE r.room_id = bridge_outbox.room_id) AS encrypted_since,
        (SELECT settings_version FROM bridge_rooms r WHERE r.room_id = bridge_outbox.room_id) AS settings_version,
        (SELECT state FROM bridge_memberships m
         WHERE m.room_id = bridge_outbox.room_id AND m.ghost_mxid = bridge_outbox.ghost_mxid) AS membership,
        (SELECT direct_with FROM bridge_memberships m WHERE crowded_at IS NULL
         AND m.room_id = bridge_outbox.room_id AND m.ghost_mxid = bridge_outbox.ghost_mxid) AS direct_with,
        (SELECT j.turn FROM bridge_delegations j WHERE j.id = bridge_outbox.job_id) AS job_turn,
        (SELECT j.matrix_event_id FROM bridge_delegations j WHERE j.id = bridge_outbox.job_id) AS prompt_id,
        (SELECT j.room_id FROM bridge_delegations j WHERE j.id = bridge_outbox.job_id) AS prompt_room,
        (SELECT j.sender_mxid FROM bridge_delegations j WHERE j.id = bridge_outbox.job_id) AS asker,
        (SELECT j.arrived_as FROM bridge_delegations j WHERE j.id = bridge_outbox.job_id) AS arrived_as,
        (SELECT s.event_id FROM bridge_outbox s WHERE s.job_id = bridge_outbox.job_id AND s.turn = bridge_outbox.turn
         AND s.room_id = bridge_outbox.room_id AND s.kind = 'status' AND s.event_id IS NOT NULL ORDER BY s.id LIMIT 1) AS placeholder,
        (SELECT a.delay_id FROM bridge_outbox a
         WHERE a.job_id = bridge_outbox.job_id AND a.turn = bridge_outbox.turn AND a.kind = 'arm') AS armed";

    fn from_row(message: Outgoing, key: &ContentKey) -> Option<Self> {
        let cell = Column::MESSAGE.of(&message.marker, &message.ghost_mxid);
        let object = key.decrypt_json(&cell, Some(&message.encrypted_content));
        let content = object.map(|object| Content(Private(serde_json::Value::Object(object))));
        Some(Self { message, content, claim: Durable(()) })
    }
}

/// `jobs` selects their IDs. A claim takes no room's lock, so the rows are locked against it.
pub(super) fn of_jobs(jobs: &Sql) -> Query<Vec<StoredMessage>> {
    let text = format!(
        "SELECT id, marker, job_id, turn, kind, due_at, first_attempt_at, event_id,
             (SELECT e.id FROM bridge_events e WHERE o.kind = 'question' AND e.matrix_event_id = o.event_id) AS arrival
         FROM bridge_outbox o WHERE job_id IN ({}) ORDER BY id FOR UPDATE",
        jobs.text
    );
    Query::readable(Sql { text: text.into(), parameters: jobs.parameters.clone() })
}

pub fn claims(stamps: &[&Stamp]) -> Query<Claims> {
    let claimed = "SELECT marker, first_attempt_at FROM bridge_outbox
        WHERE marker IN (SELECT value FROM json_each($1)) AND first_attempt_at IS NOT NULL";
    let markers = Json(Vec::from_iter(stamps.iter().map(|stamp| &stamp.marker)));
    let claimed = Query::<Vec<(String, Timestamp)>>::all(sql!(claimed, markers));
    (claimed, Query::one(sql!("SELECT forgotten_at FROM bridge_ledger")))
        .into_query()
        .map(|(claimed, (forgotten_at,))| Claims { first_claimed_at: claimed.into_iter().collect(), forgotten_at })
}

pub fn has(marker: &str) -> Query<bool> {
    Query::<Option<(i64,)>>::optional(sql!("SELECT id FROM bridge_outbox WHERE marker = $1", marker))
        .map(|row| row.is_some())
}

/// The delayed events that must be kept from firing.
pub fn armed() -> Query<Vec<String>> {
    Query::all(sql!("SELECT delay_id FROM bridge_outbox WHERE delay_id IS NOT NULL"))
        .map(|armed| armed.into_iter().map(|(delay,)| delay).collect())
}

/// Whether a due message has yet to be sent, or to fail, for the first time.
pub fn has_untried(now: Timestamp) -> Query<bool> {
    let untried = format!("SELECT id FROM bridge_outbox q WHERE due_at <= $1 AND failures = 0 AND {IS_NEXT} LIMIT 1");
    Query::<Option<(i64,)>>::optional(sql!(untried, now)).map(|found| found.is_some())
}

/// `new_job` names the draft's job if this transaction has inserted it, so that it has no number yet.
pub(super) fn insert(transaction: &mut Transaction, draft: Draft, new_job: Option<&Mention>) {
    let now = transaction.now;
    let due_at = draft.due_at.unwrap_or(now);
    let job = match new_job {
        Some(_) => "COALESCE($2, (SELECT id FROM bridge_delegations WHERE matrix_event_id = $13 AND ghost_mxid = $14))",
        None => "$2",
    };
    let mut insert = sql!(
        format!(
            "INSERT INTO bridge_outbox (marker, job_id, turn, room_id, ghost_mxid, kind, content, file_bytes, triggered_at,
                 created_at, due_at, event_type)
             VALUES ($1, {job}, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) ON CONFLICT DO NOTHING"
        ),
        draft.marker,
        draft.job_id,
        draft.turn,
        draft.room,
        draft.ghost,
        draft.kind,
        transaction.key().encrypt_json(&Column::MESSAGE.of(&draft.marker, &draft.ghost), &draft.content.0),
        draft.file_bytes.map(|bytes| bytes as i64),
        draft.triggered_at.unwrap_or(now),
        now,
        due_at,
        draft.event_type,
    );
    insert.parameters.extend(new_job.into_iter().flat_map(|job| values![job.matrix_event_id, job.ghost_mxid]));
    transaction.write(insert);
    transaction.wakes.queue_at(Queue::Outbox, due_at);
}

pub(super) fn rewrite(
    transaction: &mut Transaction,
    marker: &str,
    ghost: &UserId,
    content: Content,
    due_at: Timestamp,
) {
    let rewrite =
        "UPDATE bridge_outbox SET content = $2, file_bytes = NULL, due_at = $3, lease_owner = NULL, failures = 0,
        retries = NULL WHERE marker = $1";
    let content = transaction.key().encrypt_json(&Column::MESSAGE.of(marker, ghost), &content.0);
    transaction.write(sql!(rewrite, marker, content, due_at));
    transaction.wakes.queue_at(Queue::Outbox, due_at);
}

pub(super) fn hurry(transaction: &mut Transaction, ids: &[i64]) {
    let hurry = "UPDATE bridge_outbox SET due_at = $2
        WHERE id IN (SELECT CAST(value AS BIGINT) FROM json_each($1)) AND due_at > $2";
    transaction.write(sql!(hurry, Json(ids), transaction.now));
    transaction.wakes.queue(Queue::Outbox);
}

pub(super) fn delete(transaction: &mut Transaction, ids: &[i64]) {
    let delete = "DELETE FROM bridge_outbox WHERE id IN (SELECT CAST(value AS BIGINT) FROM json_each($1))";
    transaction.write(sql!(delete, Json(ids)));
}

/// One that has been claimed keeps its row, since it may be on its way, and its stamp must stay known.
pub fn drop_unsent_welcome(transaction: &mut Transaction, room: &RoomId, ghost: &UserId) {
    let unsent = "kind = 'welcome' AND due_at IS NOT NULL AND room_id = $1 AND ghost_mxid = $2";
    let drop = "UPDATE bridge_outbox SET content = NULL, due_at = NULL, lease_owner = NULL";
    transaction.write(sql!(
        format!("DELETE FROM bridge_outbox WHERE {unsent} AND first_attempt_at IS NULL"),
        room,
        ghost
    ));
    transaction.write(sql!(format!("{drop} WHERE {unsent} AND first_attempt_at IS NOT NULL"), room, ghost));
    transaction.wakes.queue(Queue::Outbox);
}

pub(super) fn settle(transaction: &mut Transaction, id: i64, delivery: &Delivery) {
    let clear =
        "UPDATE bridge_outbox SET content = NULL, due_at = NULL, lease_owner = NULL, event_id = $2, delay_id = $3
        WHERE id = $1";
    let (no_event, no_delay) = (None::<&str>, None::<&str>);
    transaction.write(match delivery {
        Delivery::Sent(event) => sql!(clear, id, event, no_delay),
        Delivery::Armed(delay) => sql!(clear, id, no_event, delay),
        Delivery::Done | Delivery::Withheld | Delivery::Unreadable | Delivery::Impossible => {
            sql!(clear, id, no_event, no_delay)
        }
        Delivery::Moved(room) => sql!(
            "UPDATE bridge_outbox SET room_id = $2, lease_owner = NULL, failures = 0, retries = NULL WHERE id = $1",
            id,
            room
        ),
    });
    transaction.wakes.scrub = true;
    transaction.wakes.queue(Queue::Outbox);
}

pub(super) fn forget_delay(transaction: &mut Transaction, job: i64, turn: i64) {
    transaction.write(sql!("UPDATE bridge_outbox SET delay_id = NULL WHERE job_id = $1 AND turn = $2", job, turn));
}
