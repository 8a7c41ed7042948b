//! A job's transitions. Each names the state that it leaves, and fails whole if the job is in another.

use super::{Error, Lease, Leased, Ledger, Queue, Result, Work, columns::Json, commit::Commit, outbox::Draft};
use crate::model::{
    EventId, Timestamp,
    audit::Record,
    catalogue,
    job::{AgentIds, Job, JobEnd, JobState, Mention, Outcome, Prompt},
    outgoing::{Body, Kind},
};

#[derive(sqlx::FromRow)]
struct Row {
    #[sqlx(flatten)]
    mention: Mention,
    conversation: String,
    target_fingerprint: String,
    state: String,
    prompt: Option<Json<Option<Prompt>>>,
    agent_version: Option<String>,
    a2a_context_id: Option<String>,
    a2a_task_id: Option<String>,
    reply_event_id: Option<EventId>,
    called_at: Option<Timestamp>,
}

impl Work for Job {
    const QUEUE: Queue = Queue::Jobs;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        let row: Row = commit.one(sql!("SELECT * FROM bridge_delegations WHERE id = $1", lease.id)).await?;
        let state = match (row.state.as_str(), row.a2a_task_id, row.called_at) {
            ("pending", ..) => JobState::Pending,
            ("awaiting_task", Some(task_id), Some(called_at)) => JobState::AwaitingTask { task_id, called_at },
            _ => JobState::Prepared,
        };
        let prompt = row.prompt.and_then(|json| json.0).ok_or(sqlx::Error::RowNotFound)?;
        Ok(Self { mention: row.mention, target_fingerprint: row.target_fingerprint, prompt, state })
    }
}

impl Ledger {
    /// `pending` to `a2a_prepared`. From here on the job is never sent again, unless [`Self::never_left`].
    pub async fn prepare_call(&self, job: &mut Leased<Job>, agent_version: &str, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let prepare = sql!(
            "UPDATE bridge_delegations SET state = 'a2a_prepared', a2a_message_id = $2, agent_version = $3, called_at = $4
             WHERE id = $1 AND state = 'pending'",
            job.lease.id,
            job.work.mention.a2a_message_id().to_string(),
            agent_version,
            now,
        );
        moved(commit.run(prepare).await?)?;
        commit.finish().await.map(|()| job.work.state = JobState::Prepared)
    }

    /// `a2a_prepared` back to `pending`, on proof that no byte of the call was sent.
    pub async fn never_left(&self, job: &Leased<Job>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let undo = "UPDATE bridge_delegations SET state = 'pending', called_at = NULL WHERE id = $1 AND state = 'a2a_prepared'";
        moved(commit.run(sql!(undo, job.lease.id)).await?)?;
        commit.finish().await
    }

    /// `a2a_prepared` to `awaiting_task`. From here on the task is resumed, whatever happens.
    pub async fn task_accepted(&self, job: &Leased<Job>, ids: &AgentIds, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let accept = sql!(
            "UPDATE bridge_delegations SET state = 'awaiting_task', a2a_task_id = $2, a2a_context_id = $3, failures = 0
             WHERE id = $1 AND state = 'a2a_prepared'",
            job.lease.id,
            &ids.task,
            &ids.context,
        );
        moved(commit.run(accept).await?)?;
        commit.keep_context(&job.work, ids).await?;
        commit.finish().await
    }

    /// Any working state to `reply_pending`: the prompt goes, and the plaintext reply is stored.
    pub async fn conclude(&self, job: &Leased<Job>, outcome: &Outcome, ids: &AgentIds, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.release(job.lease, None, 0).await?;
        commit.keep_context(&job.work, ids).await?;
        commit.conclude(job.lease.id, &job.work.mention, outcome, ids).await?;
        commit.finish().await
    }

    /// After a restore: nothing sent before `now` starts, and a job that might have run since the backup is ambiguous.
    pub async fn set_restore_floor(&self, now: Timestamp) -> Result<usize> {
        #[derive(sqlx::FromRow)]
        struct Uncertain {
            id: i64,
            #[sqlx(flatten)]
            mention: Mention,
        }

        let mut commit = self.begin(now).await?;
        commit.run(sql!("UPDATE bridge_ledger SET floor_at = $1", now)).await?;
        // Any of these may have been sent since, under a deduplication record that has expired.
        commit.distrust_unsent().await?;
        let uncertain =
            "SELECT * FROM bridge_delegations WHERE ended_at IS NULL AND state IN ('pending', 'a2a_prepared')";
        let uncertain: Vec<Uncertain> = commit.all(sql!(uncertain)).await?;
        for Uncertain { id, mention } in &uncertain {
            commit.conclude(*id, mention, &Outcome::Ended(JobEnd::Restored), &AgentIds::default()).await?;
        }
        commit.finish().await.map(|()| uncertain.len())
    }
}

impl Commit<'_> {
    async fn conclude(&mut self, id: i64, mention: &Mention, outcome: &Outcome, ids: &AgentIds) -> Result<()> {
        let (end, bodies) = match outcome {
            Outcome::Answer(bodies) if !bodies.is_empty() => (JobEnd::Answered, &bodies[..]),
            Outcome::Answer(_) => (JobEnd::EmptyAnswer, &[Body::plain(catalogue::job_ended(JobEnd::EmptyAnswer))][..]),
            Outcome::Ended(end) => (*end, &[Body::plain(catalogue::job_ended(*end))][..]),
        };
        let conclude = sql!(
            "UPDATE bridge_delegations SET terminal_stage = state, state = 'reply_pending', terminal_reason = $2,
                 prompt = NULL, due_at = NULL,
                 a2a_task_id = COALESCE(a2a_task_id, $3), a2a_context_id = COALESCE(a2a_context_id, $4)
             WHERE id = $1 AND terminal_reason IS NULL",
            id,
            end,
            &ids.task,
            &ids.context,
        );
        moved(self.run(conclude).await?)?;
        self.wakes.scrub = true;
        for (part, body) in bodies.iter().enumerate() {
            self.enqueue(Draft::reply(id, mention, Kind::Outcome, part, body)).await?;
        }
        Ok(())
    }

    /// The terminal transition: clears all content, audits the job and frees its conversation.
    pub async fn end_job(&mut self, id: i64, end: JobEnd, stage: &str) -> Result<()> {
        let (state, outcome) = end.verdict();
        let row: Row = self
            .one(sql!(
                "UPDATE bridge_delegations SET state = $2, terminal_reason = $3, terminal_stage = $4, ended_at = $5,
                     prompt = NULL, due_at = NULL
                 WHERE id = $1 RETURNING *",
                id,
                state,
                end,
                stage,
                self.now,
            ))
            .await?;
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

fn moved(rows: u64) -> Result<()> {
    if rows == 1 { Ok(()) } else { Err(Error::Fenced) }
}
