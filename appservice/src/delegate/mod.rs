//! The third stage: each job's agent is called at most once, and its task is followed to an outcome.

mod call;
mod controls;
mod follow;
mod names;
mod request;

use std::{sync::Arc, time::Duration};

pub use names::DisplayNames;
use sotto_common::trace::{self, Parent};
use tokio::time::{Instant, sleep};

use crate::{
    backend::{Exchange, Task},
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Leased,
    model::{
        agent::Timeouts,
        failure::Failure,
        job::{AgentIds, Job, JobEnd, JobState, Mention, Outcome},
        placeholder::{Placeholder, StatusLine},
    },
    policy::presentation::Presentation,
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
    /// The same, with a cause for the operator.
    Fail(Failure),
    /// It is tried again later, and meanwhile the placeholder says that the agent is away.
    Retry(Failure),
    Setback(Setback),
}

impl<E: Into<Setback>> From<E> for Stop {
    fn from(setback: E) -> Self {
        Self::Setback(setback.into())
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
        let mut exchange = match self.begin().await {
            Ok(Some(exchange)) => exchange,
            Ok(None) => return Ok(()),
            Err(stop) => return self.stop(stop, None).await,
        };
        match self.follow(&mut exchange).await {
            Ok(()) => Ok(()),
            Err(stop) => self.stop(stop, Some(exchange)).await,
        }
    }

    /// The turn to follow, unless the job has gone back to waiting.
    async fn begin(&mut self) -> Step<Option<Exchange>> {
        match self.job.work.state {
            JobState::Pending => self.call().await.map(Some),
            // An earlier worker got this far and no further.
            JobState::Prepared => Err(Stop::End(JobEnd::AcknowledgementLost)),
            JobState::AwaitingTask(_) => Ok(Some(self.exchange(self.backend_of_task().await?, None, None))),
            JobState::AwaitingInput(_) => self.await_input().await,
        }
    }

    async fn stop(&mut self, stop: Stop, exchange: Option<Exchange>) -> Result<(), Setback> {
        let (end, failure) = match stop {
            Stop::Setback(setback) => return Err(setback),
            Stop::Retry(failure) => {
                let mut placeholder = self.placeholder(exchange.as_ref());
                if failure.is_outage() && !matches!(self.job.work.state, JobState::AwaitingInput(_)) {
                    placeholder.line = StatusLine::Unreachable;
                }
                self.show(placeholder).await?;
                return Err(Setback::Waiting(failure.detail));
            }
            Stop::Fail(failure) => (failure.end, Some(failure)),
            Stop::End(end) => (end, None),
        };
        if let Some(failure) = &failure {
            let mention = &self.job.work.mention;
            tracing::warn!(event = %mention.matrix_event_id, ghost = %mention.ghost_mxid, %end, "{failure}");
        }
        // Dropping the rest hangs up.
        let transcript = exchange.map(|exchange| exchange.transcript);
        let draft = transcript.as_ref().map_or_else(|| self.job.work.placeholder.draft.clone(), |said| said.draft());
        let error = failure.and_then(|failure| failure.words);
        let outcome = self.presentation().interruption(end, &draft, error.as_ref());
        self.conclude(&outcome, &transcript.map(|said| said.ids).unwrap_or_default()).await?;
        if !matches!(end, JobEnd::Cancelled | JobEnd::TaskLost | JobEnd::Quarantined) {
            self.abandon_task().await;
        }
        Ok(())
    }

    /// Tells the agent to drop a task whose job has already ended, which is why it cannot be told twice.
    async fn abandon_task(&self) {
        if let (Ok(known), Ok(backend)) = (self.known_task(), self.backend_of_task().await) {
            let _ = backend.cancel(Task { id: &known.id, asker: &self.job.work.mention.sender_mxid }).await;
        }
    }

    /// A call that never left is tried again for a while.
    fn retry_or_fail(&self, failure: Failure) -> Stop {
        let never_left = failure.end == JobEnd::AgentUnreachable;
        if never_left {
            self.context.backends.forget(&self.job.work.mention.ghost_mxid);
        }
        if never_left && self.job.lease.failures < MAX_FAILED_CONNECTS {
            Stop::Retry(failure)
        } else {
            Stop::Fail(failure)
        }
    }

    fn placeholder(&self, exchange: Option<&Exchange>) -> Placeholder {
        let current = &self.job.work.placeholder;
        exchange
            .map_or_else(|| current.clone(), |exchange| self.presentation().placeholder(&exchange.transcript, current))
    }

    async fn show(&mut self, placeholder: Placeholder) -> Result<(), Setback> {
        if placeholder != self.job.work.placeholder {
            self.context.ledger.show(&self.job, &placeholder, clock::now()).await?;
            self.job.work.placeholder = placeholder;
        }
        Ok(())
    }

    async fn conclude(&self, outcome: &Outcome, ids: &AgentIds) -> Result<(), Setback> {
        Ok(insist(|| self.context.ledger.conclude(&self.job, outcome, ids, clock::now())).await?)
    }

    fn presentation(&self) -> Presentation<'_> {
        Presentation::new(self.context.agent(&self.job.work.mention.ghost_mxid).as_deref(), &self.context.config.files)
    }

    fn timeouts(&self) -> Timeouts {
        self.context
            .agent(&self.job.work.mention.ghost_mxid)
            .map_or(self.context.config.timeouts, |agent| agent.timeouts)
    }
}
