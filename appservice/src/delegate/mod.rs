//! The third stage: each job's agent is called at most once, and its task is followed to an outcome.

mod call;
mod controls;
mod follow;
mod request;

use std::{fmt::Display, sync::Arc, time::Duration};

use sotto_common::trace::{self, Parent};
use tokio::time::sleep;

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Leased,
    model::job::{AgentIds, Job, JobEnd, JobState, Outcome},
};

const TYPING_AFTER: Duration = Duration::from_secs(1);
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
    let (mut worker, mut is_typing) = (Worker { context: context.clone(), job }, false);
    let room = context.homeserver.room(&mention.room_id, &mention.ghost_mxid);
    // It lapses by itself, by when the placeholder has taken over.
    let typing = async {
        sleep(TYPING_AFTER).await;
        is_typing = true;
        let _ = room.show_typing(true).await;
        std::future::pending().await
    };
    let advanced = tokio::select! {
        advanced = trace::span("agent", Parent::Event(Some(&mention.matrix_event_id)), worker.advance()) => advanced,
        never = typing, if starts_a_turn => never,
    };
    if is_typing {
        tokio::spawn(
            async move { context.homeserver.room(&mention.room_id, &mention.ghost_mxid).show_typing(false).await },
        );
    }
    advanced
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
