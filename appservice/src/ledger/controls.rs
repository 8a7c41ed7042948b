//! A job's outbox toward its agent: cancels, and answers to its questions.

use std::time::Duration;

use strum::Display;

use super::{
    Leased, Ledger, Queue, Result,
    columns::Json,
    commit::Commit,
    jobs::{JobRow, moved},
    outbox::Draft,
};
use crate::model::{
    EventId, Timestamp,
    job::{AgentIds, Arrival, Control, Job, JobEnd, Mention, Outcome, Prompt},
    outgoing::{Content, Kind},
    placeholder::StatusLine,
};

/// For one job. Past the first, its task ends when its question times out.
const MAX_ANSWERS: i64 = 100;
const MAX_CANCELS: i64 = 5;
const CLOCK_SKEW: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Display)]
#[strum(serialize_all = "snake_case")]
pub enum ControlEnd {
    Done,
    Ambiguous,
    Dropped,
}

impl Ledger {
    /// One that may have been sent comes first, then a cancel, then an answer.
    pub async fn next_control(&self, job: &Leased<Job>) -> Result<Option<Control>> {
        let next = "SELECT id, matrix_event_id, arrived_as, state, prompt FROM bridge_delegation_controls
            WHERE job_id = $1 AND state IN ('a2a_prepared', 'pending') ORDER BY state, kind, id LIMIT 1";
        let next: Option<(_, _, _, String, Option<Json<Prompt>>)> = self.read(sql!(next, job.lease.id)).await?.pop();
        Ok(next.map(|(id, event, arrived_as, state, prompt)| Control {
            id,
            event,
            arrived_as,
            was_prepared: state == "a2a_prepared",
            answer: prompt.map(|json| json.0),
        }))
    }

    /// From here on the control is never sent again, unless [`Self::control_never_left`].
    /// An answer also takes the job back to `awaiting_task`, and restarts its clock.
    pub async fn prepare_control(&self, job: &mut Leased<Job>, control: &Control, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let prepare =
            "UPDATE bridge_delegation_controls SET state = 'a2a_prepared' WHERE id = $1 AND state = 'pending'";
        moved(commit.run(sql!(prepare, control.id)).await?)?;
        let mut resumed = None;
        if let Some(answer) = &control.answer {
            let resume = sql!(
                "UPDATE bridge_delegations SET state = 'awaiting_task', called_at = called_at + ($2 - asked_at),
                     turn_began_at = $2, prompt = $3
                 WHERE id = $1 AND state = 'awaiting_input' RETURNING *",
                job.lease.id,
                now,
                Json(answer),
            );
            let row = commit.transition(resume).await?;
            commit.open_turn(&row, &row.placeholder()).await?;
            resumed = Some(row.into_job()?);
        }
        commit.finish().await?;
        resumed.into_iter().for_each(|resumed| job.work = resumed);
        Ok(())
    }

    /// Undoes [`Self::prepare_control`], on proof that no byte was sent.
    pub async fn control_never_left(&self, job: &Leased<Job>, control: &Control, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        commit.run(sql!("UPDATE bridge_delegation_controls SET state = 'pending' WHERE id = $1", control.id)).await?;
        if control.answer.is_some() {
            let undo = "UPDATE bridge_delegations SET state = 'awaiting_input', asked_at = $2 WHERE id = $1";
            commit.run(sql!(undo, job.lease.id, now)).await?;
        }
        commit.finish().await
    }

    /// When the question was posted. `None` while it has not been, or while an envelope could be its answer.
    pub async fn unanswered_since(&self, job: &Leased<Job>) -> Result<Option<Timestamp>> {
        let unanswered = "SELECT question_sent_at FROM bridge_delegations j WHERE id = $1 AND NOT EXISTS (
            SELECT 1 FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = j.room_id
            AND sender_mxid = j.sender_mxid AND attempts = 0)";
        Ok(self.read(sql!(unanswered, job.lease.id)).await?.into_iter().find_map(|(sent_at,)| sent_at))
    }

    /// Ends a control, and tells the room `remark` if there is something to tell.
    pub async fn end_control(
        &self,
        job: &Leased<Job>,
        control: &Control,
        end: ControlEnd,
        remark: Option<&str>,
        now: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let finish = "UPDATE bridge_delegation_controls SET state = $2, prompt = NULL WHERE id = $1";
        commit.run(sql!(finish, control.id, end.to_string())).await?;
        commit.wakes.scrub = true;
        if let Some(remark) = remark {
            let row = commit.job(job.lease.id).await?;
            let hurry =
                "UPDATE bridge_outbox SET due_at = $2 WHERE job_id = $1 AND due_at > $2 AND first_attempt_at IS NULL";
            commit.run(sql!(hurry, row.id, now)).await?;
            commit.enqueue(Draft::reply(&row, Kind::Remark, &control.event, Content::words(remark))).await?;
        }
        commit.finish().await
    }
}

impl Commit<'_> {
    /// Returns whether `message` was taken as the answer to a question that its ghost put to its sender.
    pub async fn answer_question(&mut self, message: &Mention, prompt: &Prompt) -> Result<bool> {
        let asking = sql!(
            "SELECT * FROM bridge_delegations j
             WHERE ended_at IS NULL AND room_id = $1 AND ghost_mxid = $2 AND sender_mxid = $3
             AND state = 'awaiting_input'
             AND EXISTS (SELECT 1 FROM bridge_outbox WHERE job_id = j.id AND (event_id = $6
                 OR j.conversation = $5 AND kind = 'question' AND turn = j.turn - 1 AND first_attempt_at <= $4))
             AND NOT EXISTS (SELECT 1 FROM bridge_delegation_controls WHERE job_id = j.id AND state = 'pending')
             ORDER BY CASE WHEN conversation = $5 THEN 1 ELSE 0 END LIMIT 1",
            &message.room_id,
            &message.ghost_mxid,
            &message.sender_mxid,
            // What was written before the question went out is no answer to it.
            message.received_at.min(message.origin_server_ts + CLOCK_SKEW),
            message.conversation(),
            &prompt.quotes,
        );
        let Some(job) = self.optional::<JobRow>(asking).await? else { return Ok(false) };
        // The agent needs no reminder of its own question.
        let own = sql!("SELECT id FROM bridge_outbox WHERE job_id = $1 AND event_id = $2", job.id, &prompt.quotes);
        let quotes_question = self.optional::<(i64,)>(own).await?.is_some();
        let answer = Prompt { quotes: prompt.quotes.clone().filter(|_| !quotes_question), ..prompt.clone() };
        self.add_control(&job, &message.matrix_event_id, message.arrived_as, Some(answer)).await
    }

    /// A job that has not been sent ends here, with no call.
    pub async fn cancel_job(&mut self, job: &JobRow, by: &EventId) -> Result<()> {
        if job.state == "pending" {
            return self.conclude(job.id, &Outcome::ended(JobEnd::Cancelled), &AgentIds::default()).await;
        }
        if self.add_control(job, by, job.mention.arrived_as, None).await? && job.state == "a2a_prepared" {
            // The agent cannot be told until it has named its task.
            self.show(job, &job.placeholder().with_line(StatusLine::Cancelling)).await?;
        }
        Ok(())
    }

    pub async fn has_pending_control(&mut self, job: i64) -> Result<bool> {
        let pending = "SELECT id FROM bridge_delegation_controls WHERE job_id = $1 AND state = 'pending'";
        Ok(self.optional::<(i64,)>(sql!(pending, job)).await?.is_some())
    }

    pub async fn drop_controls(&mut self, job: i64) -> Result<()> {
        let drop_all = "UPDATE bridge_delegation_controls SET prompt = NULL,
                state = CASE state WHEN 'pending' THEN 'dropped' ELSE 'ambiguous' END
            WHERE job_id = $1 AND state IN ('pending', 'a2a_prepared')";
        self.run(sql!(drop_all, job)).await.map(drop)
    }

    /// Returns false past the bound, or while one of the same kind is still open.
    async fn add_control(
        &mut self,
        job: &JobRow,
        event: &EventId,
        arrived_as: Arrival,
        answer: Option<Prompt>,
    ) -> Result<bool> {
        let (kind, most) = if answer.is_some() { ("continue", MAX_ANSWERS) } else { ("cancel", MAX_CANCELS) };
        let add = sql!(
            "INSERT INTO bridge_delegation_controls (job_id, matrix_event_id, kind, state, arrived_as, prompt, received_at)
             SELECT $1, $2, $3, 'pending', $4, $5, $6
             WHERE (SELECT COUNT(*) FROM bridge_delegation_controls WHERE job_id = $1 AND kind = $3) < $7
             AND NOT EXISTS (SELECT 1 FROM bridge_delegation_controls WHERE job_id = $1 AND kind = $3 AND state IN ('pending', 'a2a_prepared'))
             ON CONFLICT DO NOTHING",
            job.id,
            event,
            kind,
            arrived_as,
            answer.map(Json),
            self.now,
            most,
        );
        if self.run(add).await? == 0 {
            return Ok(false);
        }
        // It goes to the front of the queue, and once encrypted the job stays so.
        let hurry = "UPDATE bridge_delegations SET due_at = received_at,
            arrived_as = CASE WHEN $2 = 'encrypted' THEN $2 ELSE arrived_as END WHERE id = $1";
        self.run(sql!(hurry, job.id, arrived_as)).await?;
        self.wakes.queue(Queue::Jobs);
        self.wakes.controls = true;
        Ok(true)
    }
}
