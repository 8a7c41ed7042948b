//! The third stage: each job's agent is called at most once, and its task is followed to an outcome.

mod call;
mod follow;

use std::sync::Arc;

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Leased,
    model::{
        answer::{Task, TaskState},
        job::{AgentIds, Job, JobEnd, JobState, Outcome},
        render,
    },
};

/// Past this many events an answer is refused.
const MAX_EVENTS_PER_ANSWER: usize = 10;

struct Worker {
    context: Arc<Context>,
    job: Leased<Job>,
}

pub async fn advance(context: Arc<Context>, job: Leased<Job>) -> Result<(), Setback> {
    let mut worker = Worker { context, job };
    match worker.job.work.state.clone() {
        JobState::Pending => worker.call().await,
        // An earlier worker got this far and no further.
        JobState::Prepared => worker.end(JobEnd::AcknowledgementLost).await,
        JobState::AwaitingTask { task_id, called_at } => worker.follow(&task_id, called_at).await,
    }
}

impl Worker {
    /// What a task comes to, unless the agent is still working on it.
    fn outcome(&self, task: &Task) -> Option<Outcome> {
        Some(Outcome::Ended(match task.state {
            TaskState::Working => return None,
            TaskState::Completed => {
                let answer = task.answer(&self.job.work.prompt.text.0);
                let bodies: Vec<_> = render::split(&answer).take(MAX_EVENTS_PER_ANSWER + 1).collect();
                if bodies.len() <= MAX_EVENTS_PER_ANSWER {
                    return Some(Outcome::Answer(bodies));
                }
                JobEnd::ResponseTooLarge
            }
            TaskState::Failed => JobEnd::AgentFailed,
            TaskState::Rejected => JobEnd::AgentRejected,
            TaskState::Cancelled => JobEnd::AgentCancelled,
            TaskState::InputRequired => JobEnd::InputRequired,
            TaskState::AuthRequired => JobEnd::AuthRequired,
        }))
    }

    async fn end(&self, end: JobEnd) -> Result<(), Setback> {
        self.conclude(&Outcome::Ended(end), &AgentIds::default()).await
    }

    /// Ends the job, and tells the operator the cause that the room is not told.
    async fn fail(&self, end: JobEnd, cause: impl std::fmt::Display) -> Result<(), Setback> {
        let mention = &self.job.work.mention;
        tracing::warn!(event = %mention.matrix_event_id, ghost = %mention.ghost_mxid, %end, "{cause}");
        self.end(end).await
    }

    async fn conclude(&self, outcome: &Outcome, ids: &AgentIds) -> Result<(), Setback> {
        Ok(insist(|| self.context.ledger.conclude(&self.job, outcome, ids, clock::now())).await?)
    }
}
