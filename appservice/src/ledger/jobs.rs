//! A job's transitions. Each names the state that it leaves, and fails whole if the job is in another.

use std::time::Duration;

use serde::Deserialize;
use sotto_common::sql::{self, Sql};

use super::{Error, Lease, Leased, Ledger, Queue, Result, Work, columns::Json, commit::Commit, outbox::Draft};
use crate::model::{
    EventId, Private, Timestamp,
    audit::Record,
    catalogue,
    job::{AgentIds, Job, JobEnd, JobState, KnownTask, Mention, Outcome, Prompt, Question},
    outgoing::{Body, Content, Kind},
    placeholder::{Placeholder, StatusLine},
};

#[derive(Deserialize)]
pub struct JobRow {
    pub id: i64,
    #[serde(flatten)]
    pub mention: Mention,
    pub state: String,
    pub turn: i64,
    pub turn_began_at: Timestamp,
    conversation: String,
    target_fingerprint: String,
    prompt: Option<Json<Option<Prompt>>>,
    placeholder: Option<Json<Placeholder>>,
    agent_version: Option<String>,
    a2a_context_id: Option<String>,
    a2a_task_id: Option<String>,
    reply_event_id: Option<EventId>,
    called_at: Option<Timestamp>,

    question_id: Option<String>,
}

impl JobRow {
    pub fn prompt(&self) -> Option<&Prompt> {
        self.prompt.as_ref()?.0.as_ref()
    }

    pub fn placeholder(&self) -> Placeholder {
        self.placeholder.as_ref().map(|json| json.0.clone()).unwrap_or_default()
    }

    pub fn into_job(self) -> Result<Job> {
        let placeholder = self.placeholder();
        let (context, question_id) = (self.a2a_context_id, self.question_id);
        let task = self.a2a_task_id.zip(self.called_at).map(|(id, called_at)| KnownTask {
            id,
            context,
            called_at,
            question_id,
        });
        let state = match (self.state.as_str(), task) {
            ("pending", ..) => JobState::Pending,
            ("awaiting_task", Some(task)) => JobState::AwaitingTask(task),
            ("awaiting_input", Some(task)) => JobState::AwaitingInput(task),
            _ => JobState::Prepared,
        };
        let prompt = self.prompt.and_then(|json| json.0).ok_or(sql::Error::Damaged)?;
        let (mention, target_fingerprint, turn_began_at) = (self.mention, self.target_fingerprint, self.turn_began_at);
        Ok(Job { mention, target_fingerprint, prompt, state, turn_began_at, placeholder })
    }
}

impl Work for Job {
    const QUEUE: Queue = Queue::Jobs;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        commit.job(lease.id).await?.into_job()
    }
}

impl Ledger {
    /// `pending` to `a2a_prepared`. From here on the job is never sent again, unless [`Self::never_left`].
    pub async fn prepare_call(&self, job: &mut Leased<Job>, agent_version: &str, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let prepare = sql!(
            "UPDATE bridge_delegations SET state = 'a2a_prepared', a2a_message_id = $2, agent_version = $3, called_at = $4
             WHERE id = $1 AND state = 'pending' RETURNING *",
            job.lease.id,
            job.work.mention.a2a_message_id(&job.work.mention.matrix_event_id).to_string(),
            agent_version,
            now,
        );
        let row = commit.transition(prepare).await?;
        let placeholder = row.placeholder().with_line(StatusLine::Working);
        commit.show(&row, &placeholder).await?;
        commit.finish().await?;
        job.work.state = JobState::Prepared;
        job.work.placeholder = placeholder;
        Ok(())
    }

    /// `a2a_prepared` back to `pending`, on proof that no byte of the call was sent.
    pub async fn never_left(&self, job: &Leased<Job>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let undo = "UPDATE bridge_delegations SET state = 'pending', called_at = NULL WHERE id = $1 AND state = 'a2a_prepared'";
        moved(commit.run(sql!(undo, job.lease.id)).await?)?;
        if commit.has_pending_control(job.lease.id).await? {
            commit.conclude(job.lease.id, &Outcome::ended(JobEnd::Cancelled), &AgentIds::default()).await?;
        }
        commit.finish().await
    }

    /// `a2a_prepared` to `awaiting_task`. From here on the task is resumed, whatever happens.
    pub async fn task_accepted(&self, job: &Leased<Job>, ids: &AgentIds, now: Timestamp) -> Result<Job> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let accept = sql!(
            "UPDATE bridge_delegations SET state = 'awaiting_task', a2a_task_id = $2, a2a_context_id = $3
             WHERE id = $1 AND state = 'a2a_prepared' RETURNING *",
            job.lease.id,
            &ids.task,
            &ids.context,
        );
        let accepted = commit.transition(accept).await?.into_job()?;
        commit.keep_context(&job.work, ids).await?;
        commit.finish().await.map(|()| accepted)
    }

    /// Whether its asker is waiting for the agent.
    pub async fn is_working(&self, job: i64) -> Result<bool> {
        let working =
            "SELECT 1 FROM bridge_delegations WHERE id = $1 AND state IN ('pending', 'a2a_prepared', 'awaiting_task')";
        Ok(!self.read::<(i64,)>(sql!(working, job)).await?.is_empty())
    }

    /// Gives the job back until `until`, or until it has a control.
    pub async fn rest(&self, job: &Leased<Job>, until: Timestamp, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.rest(job.lease, until).await?;
        commit.finish_lazily().await
    }

    /// `awaiting_task` to `awaiting_input`: the turn ends with the question, and the task's clock stops.
    pub async fn ask(
        &self,
        job: &Leased<Job>,
        question: &Question,
        input_wait: Duration,
        now: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.rest(job.lease, now + input_wait).await?;
        let row = commit.job(job.lease.id).await?;
        let ask =
            "UPDATE bridge_delegations SET state = 'awaiting_input', asked_at = $2, question_id = $3, turn = turn + 1,
            question_sent_at = NULL, placeholder = $4 WHERE id = $1 AND state = 'awaiting_task'";
        let next = Placeholder {
            draft: Private::default(),
            line: StatusLine::Working,
            shown_before_questions: question.shown.clone(),
        };
        moved(commit.run(sql!(ask, row.id, now, &question.id, Json(next))).await?)?;

        let turn = commit.close_turn(&row).await?;
        let waiting = Body::plain(catalogue::WAITING_FOR_REPLY);
        if let Some(last_status) = question.preamble.first().or(turn.has_placeholder.then_some(&waiting)) {
            commit.enqueue(Draft::reply(&row, Kind::Status, "last", Content::notice(last_status))).await?;
        }
        let bodies = Vec::from_iter(question.preamble.iter().skip(1).chain(&question.bodies));
        for (part, body) in bodies.iter().enumerate() {
            let (name, content) = (part.to_string(), Content::notice(body));
            let draft = match part + 1 == bodies.len() {
                true => Draft::reply(&row, Kind::Question, &name, content.notifying(&row.mention.sender_mxid)),
                false => Draft::sequel(&row, Kind::Question, &name, content),
            };
            commit.enqueue(draft).await?;
        }
        commit.undo_extras(&row, turn).await?;
        commit.finish().await
    }

    /// Any working state to `reply_pending`: the prompt goes, and the plaintext reply is stored.
    pub async fn conclude(&self, job: &Leased<Job>, outcome: &Outcome, ids: &AgentIds, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        // A known task's context was kept when it was accepted, and may have been forgotten on purpose since.
        if job.work.state == JobState::Prepared {
            commit.keep_context(&job.work, ids).await?;
        }
        commit.conclude(job.lease.id, outcome, ids).await?;
        // An agent may be told to drop the task of a job that has ended without an answer.
        if outcome.end != JobEnd::Answered { commit.finish().await } else { commit.finish_lazily().await }
    }

    /// After a restore: nothing sent before `now` starts, and a job that might have run since the backup is ambiguous.
    pub async fn set_restore_floor(&self, now: Timestamp) -> Result<usize> {
        let mut commit = self.begin(now).await?;
        commit.run(sql!("UPDATE bridge_ledger SET floor_at = $1", now)).await?;
        // A control that waits may have been sent since.
        commit
            .run(sql!("UPDATE bridge_delegation_controls SET state = 'a2a_prepared' WHERE state = 'pending'"))
            .await?;
        let uncertain =
            "SELECT id FROM bridge_delegations WHERE ended_at IS NULL AND state IN ('pending', 'a2a_prepared')";
        let uncertain: Vec<(i64,)> = commit.all(sql!(uncertain)).await?;
        for (id,) in &uncertain {
            commit.conclude(*id, &Outcome::ended(JobEnd::Restored), &AgentIds::default()).await?;
        }
        commit.finish().await.map(|()| uncertain.len())
    }
}

impl Commit<'_> {
    pub async fn job(&mut self, id: i64) -> Result<JobRow> {
        self.one(sql!("SELECT * FROM bridge_delegations WHERE id = $1", id)).await
    }

    pub async fn transition(&mut self, update: Sql) -> Result<JobRow> {
        self.optional(update).await?.ok_or(Error::Fenced)
    }

    async fn rest(&mut self, lease: Lease, until: Timestamp) -> Result<()> {
        let until = if self.has_pending_control(lease.id).await? { self.now } else { until };
        self.release(lease, Some(until), 0).await
    }

    /// It also ends the job's lease, whoever holds it.
    pub async fn conclude(&mut self, id: i64, outcome: &Outcome, ids: &AgentIds) -> Result<()> {
        let Outcome { end, bodies, files } = outcome;
        let end = *end;
        let conclude = sql!(
            "UPDATE bridge_delegations SET terminal_stage = state, state = 'reply_pending', terminal_reason = $2,
                 prompt = NULL, placeholder = NULL, due_at = NULL, lease_owner = NULL,
                 a2a_task_id = COALESCE(a2a_task_id, $3), a2a_context_id = COALESCE(a2a_context_id, $4)
             WHERE id = $1 AND terminal_reason IS NULL RETURNING *",
            id,
            end,
            &ids.task,
            &ids.context,
        );
        let job = self.transition(conclude).await?;
        self.wakes.scrub = true;
        self.drop_controls(id).await?;
        let turn = self.close_turn(&job).await?;

        let first = bodies.first().map_or_else(|| Content::words(catalogue::job_ended(end)), Content::notice);
        self.enqueue(Draft::reply(&job, Kind::Outcome, "", first)).await?;
        for (part, body) in bodies.iter().enumerate().skip(1) {
            self.enqueue(Draft::sequel(&job, Kind::Sequel, &format!("text {part}"), Content::notice(body))).await?;
        }
        for (part, file) in files.iter().enumerate() {
            self.enqueue(
                Draft::sequel(&job, Kind::Sequel, &format!("file {part}"), Content::file(file)).carrying(file),
            )
            .await?;
        }
        // Neither an edit nor a notice would tell an asker who has looked away.
        if self.now.since(job.turn_began_at) > self.rules.conduct.notify_after && end != JobEnd::Cancelled {
            let ping = Content::words(catalogue::FINISHED).notifying(&job.mention.sender_mxid);
            self.enqueue(Draft::reply(&job, Kind::Sequel, "ping", ping)).await?;
        }
        self.undo_extras(&job, turn).await
    }

    /// The terminal transition: clears all content, audits the job and frees its conversation.
    pub async fn end_job(&mut self, id: i64, end: JobEnd, stage: &str) -> Result<()> {
        let (state, outcome) = end.verdict();
        let finish = sql!(
            "UPDATE bridge_delegations SET state = $2, terminal_reason = $3, terminal_stage = $4, ended_at = $5,
                 prompt = NULL, due_at = NULL
             WHERE id = $1 RETURNING *",
            id,
            state,
            end,
            stage,
            self.now,
        );
        let row = self.transition(finish).await?;
        self.usage.change(&row.mention.room_id, -1);
        let next_in_turn = sql!(
            "UPDATE bridge_delegations SET due_at = received_at WHERE due_at IS NULL AND state = 'pending'
             AND id = (SELECT MIN(id) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = $1)",
            row.conversation,
        );
        if self.run(next_in_turn).await? == 1 {
            self.wakes.queue(Queue::Jobs);
        }
        self.audit(Record::Delegation {
            duration_ms: self.now.since(row.mention.received_at).as_millis(),
            matrix_event_id: row.mention.matrix_event_id,
            room_id: row.mention.room_id,
            sender_mxid: row.mention.sender_mxid,
            ghost_mxid: row.mention.ghost_mxid,
            target_fingerprint: row.target_fingerprint,
            agent_version: row.agent_version,
            a2a_attempted: row.called_at.is_some(),
            a2a_context_id: row.a2a_context_id,
            a2a_task_id: row.a2a_task_id,
            reply_event_id: row.reply_event_id,
            outcome,
            terminal_stage: stage.into(),
            terminal_reason: end.into(),
        })
        .await
    }
}

pub fn moved(rows: u64) -> Result<()> {
    if rows == 1 { Ok(()) } else { Err(Error::Fenced) }
}
