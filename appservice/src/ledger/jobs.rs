//! Jobs: how their states are stored, and the ways in which they are looked up.

use serde::Deserialize;
use sotto_common::sql::{self, IntoQuery, Sql};

use super::{
    ContentKey, Query, Queue, Transaction, Work,
    columns::Json,
    content_key::{Cell, Column},
    controls, outbox,
};
use crate::{
    model::{
        EventId, RoomId, Timestamp, UserId,
        history::Tally,
        job::{AgentIds, Arrival, Conclusion, Job, JobEnd, JobSnapshot, JobState, KnownTask, Mention, StateName, Turn},
        placeholder::Placeholder,
    },
    policy::admission::ConversationFacts,
};

const OPEN: &str = "SELECT id FROM bridge_delegations j WHERE ended_at IS NULL AND terminal_reason IS NULL";

#[derive(Deserialize)]
pub struct JobRow {
    id: i64,
    matrix_event_id: EventId,
    room_id: RoomId,
    sender_mxid: UserId,
    ghost_mxid: UserId,
    thread_root: Option<EventId>,
    arrived_as: Arrival,
    origin_server_ts: Timestamp,
    received_at: Timestamp,
    target_fingerprint: String,
    agent_version: Option<String>,
    history_shown: i64,
    history_left_out: Option<i64>,
    turn: i64,
    turn_began_at: Timestamp,
    prompt: Option<String>,
    placeholder: Option<String>,
    state: StateName,
    called_at: Option<Timestamp>,
    a2a_task_id: Option<String>,
    a2a_context_id: Option<String>,
    question_id: Option<String>,
    asked_at: Option<Timestamp>,
    question_sent_at: Option<Timestamp>,
    terminal_reason: Option<JobEnd>,
    terminal_stage: Option<StateName>,
    reply_event_id: Option<EventId>,
    ended_at: Option<Timestamp>,
}

impl JobRow {
    fn state(&self) -> Option<JobState> {
        let task = || {
            Some(KnownTask {
                id: self.a2a_task_id.clone()?,
                context: self.a2a_context_id.clone(),
                called_at: self.called_at?,
                question_id: self.question_id.clone(),
            })
        };
        let conclusion = || {
            Some(Conclusion {
                end: self.terminal_reason?,
                stage: self.terminal_stage?,
                called_at: self.called_at,
                ids: AgentIds { task: self.a2a_task_id.clone(), context: self.a2a_context_id.clone() },
                reply: self.reply_event_id.clone(),
            })
        };
        Some(match self.state {
            StateName::Pending => JobState::Pending,
            StateName::A2aPrepared => JobState::Prepared { called_at: self.called_at? },
            StateName::AwaitingTask => JobState::AwaitingTask(task()?),
            StateName::AwaitingInput => JobState::AwaitingInput {
                task: task()?,
                asked_at: self.asked_at?,
                question_sent_at: self.question_sent_at,
            },
            StateName::ReplyPending => JobState::ReplyPending(conclusion()?),
            _ => JobState::Ended(conclusion()?, self.ended_at?),
        })
    }
}

impl Work for Job {
    type Row = JobRow;

    const QUEUE: Queue = Queue::Jobs;

    /// Content that cannot be read is left out, so that its job can still be ended.
    fn from_row(row: JobRow, key: &ContentKey) -> Option<Self> {
        let cell = |column: Column| column.of(&row.matrix_event_id, &row.ghost_mxid);
        Some(Self {
            id: Some(row.id),
            state: row.state()?,
            target_fingerprint: row.target_fingerprint,
            agent_version: row.agent_version,
            history: Tally { shown: row.history_shown, left_out: row.history_left_out },
            turn: Turn {
                number: row.turn,
                began_at: row.turn_began_at,
                prompt: key.decrypt_json(&cell(Column::PROMPT), row.prompt.as_deref()),
                placeholder: key
                    .decrypt_json(&cell(Column::PLACEHOLDER), row.placeholder.as_deref())
                    .unwrap_or_default(),
            },
            mention: Mention {
                matrix_event_id: row.matrix_event_id,
                room_id: row.room_id,
                sender_mxid: row.sender_mxid,
                ghost_mxid: row.ghost_mxid,
                thread_root: row.thread_root,
                arrived_as: row.arrived_as,
                origin_server_ts: row.origin_server_ts,
                received_at: row.received_at,
            },
        })
    }
}

pub fn find(key: &ContentKey, id: i64) -> Query<Option<JobSnapshot>> {
    snapshots(key, sql!("$1", id)).map(|mut jobs| jobs.pop())
}

pub fn get(key: &ContentKey, id: i64) -> Query<JobSnapshot> {
    find(key, id).try_map(|job| job.ok_or(sql::Error::Damaged))
}

pub fn state_name(id: i64) -> Query<StateName> {
    Query::one(sql!("SELECT state FROM bridge_delegations WHERE id = $1", id)).map(|(state,)| state)
}

pub fn all_open(key: &ContentKey) -> Query<Vec<JobSnapshot>> {
    snapshots(key, sql!(OPEN))
}

/// The room's open jobs of which `user` is the asker or the ghost.
pub fn open_of(key: &ContentKey, room: &RoomId, user: &UserId) -> Query<Vec<JobSnapshot>> {
    snapshots(key, sql!(format!("{OPEN} AND room_id = $1 AND $2 IN (sender_mxid, ghost_mxid)"), room, user))
}

/// The open jobs that the event prompted, or that posted it.
pub fn open_behind(key: &ContentKey, room: &RoomId, event: &EventId) -> Query<Vec<JobSnapshot>> {
    let is_behind =
        "matrix_event_id = $2 OR EXISTS (SELECT 1 FROM bridge_outbox WHERE job_id = j.id AND event_id = $2)";
    snapshots(key, sql!(format!("{OPEN} AND room_id = $1 AND ({is_behind})"), room, event))
}

pub fn awaiting_input_from(key: &ContentKey, room: &RoomId, asker: &UserId) -> Query<Vec<JobSnapshot>> {
    snapshots(
        key,
        sql!(format!("{OPEN} AND room_id = $1 AND sender_mxid = $2 AND state = 'awaiting_input'"), room, asker),
    )
}

/// The ghost that asked it, if the event is a question that takes no answer any more.
pub fn closed_question(room: &RoomId, event: &EventId) -> Query<Option<UserId>> {
    let closed =
        "SELECT j.ghost_mxid FROM bridge_events e JOIN bridge_delegations j ON j.matrix_event_id = e.replies_to
        JOIN bridge_outbox o ON o.job_id = j.id AND o.event_id = e.matrix_event_id AND o.kind = 'question'
        WHERE e.matrix_event_id = $2 AND e.room_id = $1 AND (j.state <> 'awaiting_input' OR o.turn <> j.turn - 1)";
    Query::optional(sql!(closed, room, event)).map(|found| found.map(|(ghost,)| ghost))
}

/// The ghosts for which the event is a job or a control.
pub fn ghosts_handling(event: &EventId) -> Query<Vec<UserId>> {
    let ghosts = "SELECT ghost_mxid FROM bridge_delegations WHERE matrix_event_id = $1 UNION ALL SELECT j.ghost_mxid
        FROM bridge_delegation_controls c JOIN bridge_delegations j ON j.id = c.job_id WHERE c.matrix_event_id = $1";
    Query::all(sql!(ghosts, event)).map(|ghosts| ghosts.into_iter().map(|(ghost,)| ghost).collect())
}

pub fn conversations(conversations: &[String]) -> Query<Vec<ConversationFacts>> {
    let facts = "SELECT value AS conversation, latest.follow_ups, latest.ended_at,
            (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = value) AS live_jobs
        FROM json_each($1) LEFT JOIN bridge_delegations latest
            ON latest.id = (SELECT MAX(d.id) FROM bridge_delegations d WHERE d.conversation = value)";
    Query::all(sql!(facts, Json(conversations)))
}

/// `ids` selects the jobs. One whose row cannot be read is left out, so that it holds up nothing else.
fn snapshots(key: &ContentKey, ids: Sql) -> Query<Vec<JobSnapshot>> {
    let (controls, messages) = (controls::of_jobs(key, &ids), outbox::of_jobs(&ids));
    let text = format!("SELECT * FROM bridge_delegations WHERE id IN ({}) ORDER BY id", ids.text);
    let rows = Query::<Vec<JobRow>>::readable(Sql { text: text.into(), parameters: ids.parameters });
    let key = key.clone();
    (rows, controls, messages).into_query().map(move |(rows, mut controls, mut messages)| {
        let snapshot = |row: JobRow| {
            let controls = controls.extract_if(.., |(job, _)| *job == row.id).map(|(_, control)| control).collect();
            let messages = messages.extract_if(.., |message| message.job_id == row.id).collect();
            Some(JobSnapshot { job: Job::from_row(row, &key)?, controls, messages })
        };
        rows.into_iter().filter_map(snapshot).collect()
    })
}

fn cell(column: Column, mention: &Mention) -> Cell {
    column.of(&mention.matrix_event_id, &mention.ghost_mxid)
}

pub(super) fn insert(transaction: &mut Transaction, job: &Job, due_at: Option<Timestamp>, follow_ups: i64) {
    let (mention, conclusion) = (&job.mention, job.state.conclusion());
    transaction.write(sql!(
        "INSERT INTO bridge_delegations (matrix_event_id, ghost_mxid, room_id, sender_mxid, thread_root, conversation,
             arrived_as, target_fingerprint, state, prompt, origin_server_ts, received_at, turn_began_at, due_at, follow_ups,
             terminal_reason, terminal_stage, ended_at)
         SELECT matrix_event_id, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $12, $13, $14, $15, $16, $17
         FROM bridge_events WHERE matrix_event_id = $1",
        mention.matrix_event_id,
        mention.ghost_mxid,
        mention.room_id,
        mention.sender_mxid,
        mention.thread_root,
        mention.conversation(),
        mention.arrived_as,
        job.target_fingerprint,
        job.state.name(),
        job.turn.prompt.as_ref().and_then(|prompt| transaction.key().encrypt_json(&cell(Column::PROMPT, mention), prompt)),
        mention.origin_server_ts,
        mention.received_at,
        due_at,
        follow_ups,
        conclusion.map(|conclusion| conclusion.end),
        conclusion.map(|conclusion| conclusion.stage),
        conclusion.map(|_| transaction.now),
    ));
    transaction.slots += i64::from(job.state.is_open());
    due_at.into_iter().for_each(|due_at| transaction.wakes.queue_at(Queue::Jobs, due_at));
}

pub(super) fn save(transaction: &mut Transaction, Job { id, mention, agent_version, history, state, turn, .. }: &Job) {
    let key = transaction.key();
    let (ids, conclusion) = (state.ids(), state.conclusion());
    let (asked_at, question_sent_at, ended_at) = match state {
        JobState::AwaitingInput { asked_at, question_sent_at, .. } => (Some(*asked_at), *question_sent_at, None),
        JobState::Ended(_, ended_at) => (None, None, Some(*ended_at)),
        _ => (None, None, None),
    };
    transaction.write(sql!(
        "UPDATE bridge_delegations SET state = $2, arrived_as = $3, agent_version = $4, turn = $5, turn_began_at = $6,
             prompt = $7, placeholder = $8, called_at = $9, a2a_message_id = COALESCE(a2a_message_id, $10), a2a_task_id = $11,
             a2a_context_id = $12, question_id = $13, asked_at = $14, question_sent_at = $15, terminal_reason = $16,
             terminal_stage = $17, reply_event_id = $18, ended_at = $19, history_shown = $20, history_left_out = $21,
             due_at = CASE WHEN $16 IS NULL THEN due_at END, lease_owner = CASE WHEN $16 IS NULL THEN lease_owner END
         WHERE id = $1",
        id,
        state.name(),
        mention.arrived_as,
        agent_version,
        turn.number,
        turn.began_at,
        state.is_open().then(|| key.encrypt_json(&cell(Column::PROMPT, mention), &turn.prompt)),
        (turn.placeholder != Placeholder::default()).then(|| key.encrypt_json(&cell(Column::PLACEHOLDER, mention), &turn.placeholder)),
        state.called_at(),
        state.called_at().map(|_| mention.a2a_message_id(&mention.matrix_event_id).to_string()),
        ids.task,
        ids.context,
        state.task().and_then(|task| task.question_id.as_ref()),
        asked_at,
        question_sent_at,
        conclusion.map(|conclusion| conclusion.end),
        conclusion.map(|conclusion| conclusion.stage),
        conclusion.and_then(|conclusion| conclusion.reply.as_ref()),
        ended_at,
        history.shown,
        history.left_out,
    ));
    transaction.wakes.scrub |= !state.is_open();
}

pub(super) fn rest(transaction: &mut Transaction, id: i64, until: Timestamp) {
    let rest =
        "UPDATE bridge_delegations SET lease_owner = NULL, due_at = $2, failures = 0, retries = NULL WHERE id = $1";
    transaction.write(sql!(rest, id, until));
    transaction.wakes.queue_at(Queue::Jobs, until);
}

/// It goes to the front of the queue, and whoever holds it is told.
pub(super) fn nudge(transaction: &mut Transaction, id: i64) {
    transaction.write(sql!("UPDATE bridge_delegations SET due_at = received_at WHERE id = $1", id));
    transaction.wakes.nudge(id);
}

pub(super) fn start_next(transaction: &mut Transaction, conversation: &str) {
    let start = "UPDATE bridge_delegations SET due_at = received_at WHERE due_at IS NULL AND state = 'pending'
        AND id = (SELECT MIN(id) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = $1)";
    transaction.write(sql!(start, conversation));
    transaction.wakes.queue(Queue::Jobs);
}

/// Starts the room's jobs that were admitted with a later time.
pub fn start_held(transaction: &mut Transaction, room: &RoomId) {
    let start = "UPDATE bridge_delegations SET due_at = received_at
        WHERE ended_at IS NULL AND room_id = $1 AND state = 'pending' AND failures = 0 AND due_at > $2";
    transaction.write(sql!(start, room, transaction.now));
    transaction.wakes.queue(Queue::Jobs);
}

/// An operator has looked at the ended job.
pub fn dismiss(transaction: &mut Transaction, id: i64) {
    transaction.write(sql!("INSERT INTO bridge_dismissals VALUES ($1) ON CONFLICT DO NOTHING", id));
}
