//! The third stage: each job's agent is called at most once, and its task is followed to an outcome.

mod call;
mod controls;
mod follow;
mod request;
mod results;

use std::{fmt::Display, sync::Arc, time::Duration};

use sotto_common::trace::{self, Parent};
use tokio::time::{Instant, sleep};

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Leased,
    model::job::{AgentIds, Job, JobEnd, JobState, Mention, Outcome},
};

const TYPING_AFTER: Duration = Duration::from_secs(1);
const TYPING_FOR: Duration = Duration::from_secs(1);
/// About 25 seconds of backoff: enough for an agent to restart, short enough for a person to wait.
const MAX_FAILED_CONNECTS: u32 = 8;

struct Worker {
    context: Arc<Context>,
    job: Leased<Job>,
}

/// Why a worker goes no further.
enum Stop {
    /// The job ends, and the room is told this.
    End(JobEnd),
    /// The same, with a cause that only the operator is told.
    Fail(JobEnd, String),
    /// Nothing was sent, so it is tried again for a while.
    Unreachable(String),
    Setback(Setback),
}

impl<E: Into<Setback>> From<E> for Stop {
    fn from(setback: E) -> Self {
        Self::Setback(setback.into())
    }
}

impl Stop {
    fn fail(end: JobEnd, cause: impl Display) -> Self {
        Self::Fail(end, cause.to_string())
    }
}

/// `Ok` once the worker has ended its lease.
type Step<T = ()> = Result<T, Stop>;

pub async fn advance(context: Arc<Context>, job: Leased<Job>) -> Result<(), Setback> {
    let mention = job.work.mention.clone();
    let starts_a_turn = matches!(job.work.state, JobState::Pending | JobState::AwaitingInput(_));
    let typing = starts_a_turn.then(|| tokio::spawn(type_while_silent(context.clone(), mention.clone(), job.lease.id)));
    let (mut worker, began) = (Worker { context, job }, Instant::now());
    let advanced = trace::span("agent", Parent::Event(Some(&mention.matrix_event_id)), worker.advance()).await;
    // A task goes on without its worker.
    if began.elapsed() < TYPING_AFTER && !matches!(worker.job.work.state, JobState::AwaitingTask(_)) {
        typing.inspect(|typing| typing.abort());
    }
    advanced
}

/// Bridges the time until the placeholder takes over.
async fn type_while_silent(context: Arc<Context>, mention: Mention, job: i64) {
    sleep(TYPING_AFTER).await;
    if context.ledger.is_working(job).await.unwrap_or_default() {
        let room = context.homeserver.room(&mention.room_id, &mention.ghost_mxid);
        let _ = room.show_typing(true).await;
        sleep(TYPING_FOR).await;
        let _ = room.show_typing(false).await;
    }
}

impl Worker {
    async fn advance(&mut self) -> Result<(), Setback> {
        let step = match self.job.work.state {
            JobState::Pending => self.call().await,
            // An earlier worker got this far and no further.
            JobState::Prepared => Err(Stop::End(JobEnd::AcknowledgementLost)),
            JobState::AwaitingTask(_) | JobState::AwaitingInput(_) => self.follow(None).await,
        };
        let (end, cause) = match step {
            Ok(()) => return Ok(()),
            Err(Stop::Setback(setback)) => return Err(setback),
            Err(Stop::Unreachable(cause)) if self.job.lease.failures < MAX_FAILED_CONNECTS => {
                return Err(Setback::Waiting(cause));
            }
            Err(Stop::Unreachable(cause)) => (JobEnd::AgentUnreachable, Some(cause)),
            Err(Stop::Fail(end, cause)) => (end, Some(cause)),
            Err(Stop::End(end)) => (end, None),
        };
        if let Some(cause) = cause {
            let mention = &self.job.work.mention;
            tracing::warn!(event = %mention.matrix_event_id, ghost = %mention.ghost_mxid, %end, "{cause}");
        }
        self.conclude(&Outcome::Ended(end), &AgentIds::default()).await?;
        let is_left_waiting = matches!(self.job.work.state, JobState::AwaitingInput(_)) && end != JobEnd::Cancelled;
        if end == JobEnd::TaskTimeout || is_left_waiting {
            self.abandon_task().await;
        }
        Ok(())
    }

    async fn conclude(&self, outcome: &Outcome, ids: &AgentIds) -> Result<(), Setback> {
        Ok(insist(|| self.context.ledger.conclude(&self.job, outcome, ids, clock::now())).await?)
    }
}
