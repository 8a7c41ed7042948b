//! The third stage: each job's agent is called at most once, and its task is followed to an outcome.

mod access;
mod call;
pub mod commits;
mod controls;
mod ending;
mod files;
mod follow;
mod history;
mod quotes;
mod request;

use std::{sync::Arc, time::Duration};

pub use access::Access;
use commits::Commits;
use sotto_common::{
    fail_point,
    trace::{self, Parent},
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    backend::{Backends, Exchange},
    clock,
    dispatch::{Nudges, Parked, Stage},
    homeserver::Homeserver,
    ledger::{Durable, Leased, Ledger, jobs},
    memory::{Allowance, Budget},
    model::{
        Private, Timestamp,
        agent::Timeouts,
        failure::Failure,
        job::{Job, JobEnd, JobState, Mention, StateName},
        retries::Cause,
    },
    policy::{
        Rules,
        delivery::MAX_BUGS,
        job::{JobPlan, Planned},
        presentation::Presentation,
    },
    readiness::Readiness,
    retry::{RetryReason, retry_commit},
    rollback::RollbackGuard,
    sidecar::Sidecar,
};

const TYPING_AFTER: Duration = Duration::from_secs(1);
const TYPING_FOR: Duration = Duration::from_secs(1);
/// What a parked job takes besides its texts.
const JOB_BYTES: usize = 2 << 10;

pub struct Delegation {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub backends: Arc<Backends>,
    pub rollbacks: Arc<RollbackGuard>,
    pub access: Access,
    pub budget: Arc<Budget>,
    /// For an agent that has been removed.
    pub timeouts: Timeouts,
    pub readiness: Arc<Readiness>,
    pub draining: CancellationToken,
}

struct Worker {
    stage: Arc<Delegation>,
    job: Leased<Job>,
    nudges: Nudges,
    may_have_control: bool,
    allowance: Allowance,
    /// When the oldest message was written that this worker has shown the agent, or that its context holds.
    context_began_at: Timestamp,
}

/// Why a worker goes no further.
enum Stop {
    /// The job ends, and the room is told this.
    End(JobEnd),
    /// The same, for a file of the message. The room is told the cause.
    Refuse(JobEnd, Private<String>),
    /// The same, with a cause for the operator.
    Fail(Failure),
    /// It is tried again later, and meanwhile the placeholder says if the agent is away.
    AgentFailed(Cause, Failure),
    Retry(RetryReason),
}

impl<E: Into<RetryReason>> From<E> for Stop {
    fn from(reason: E) -> Self {
        Self::Retry(reason.into())
    }
}

type Step<T = ()> = Result<T, Stop>;

impl Stage for Delegation {
    type Work = Job;

    async fn work(self: Arc<Self>, job: Leased<Job>, mut nudges: Nudges) -> Result<Option<Parked<Job>>, RetryReason> {
        let mention = job.work.mention.clone();
        if job.work.state == JobState::Pending {
            // A cancel would have ended it.
            nudges.mark_unchanged();
        }
        let starts_a_turn = matches!(job.work.state, JobState::Pending | JobState::AwaitingInput { .. });
        let typing = starts_a_turn.then(|| tokio::spawn(self.clone().type_while_silent(mention.clone(), job.lease.id)));
        let allowance = Allowance::new(self.budget.clone(), mention.ghost_mxid.clone());
        let context_began_at = mention.written_at();
        let mut worker = Worker { stage: self, job, nudges, may_have_control: false, allowance, context_began_at };

        let began = Instant::now();
        let advanced = trace::span("agent", Parent::Event(Some(&mention.matrix_event_id)), worker.advance()).await;
        let Job { state, turn, .. } = &worker.job.work;
        // A task goes on without its worker.
        if began.elapsed() < TYPING_AFTER && !matches!(state, JobState::AwaitingTask(_)) {
            typing.inspect(|typing| typing.abort());
        }
        let bytes = JOB_BYTES
            + turn.placeholder.draft.0.len()
            + turn.prompt.as_ref().map_or(0, |prompt| prompt.said.text.0.len());
        Ok(advanced?.map(|pause| Parked { leased: worker.job, pause, bytes }))
    }
}

impl Delegation {
    /// Bridges the time until the placeholder takes over.
    async fn type_while_silent(self: Arc<Self>, mention: Mention, job: i64) {
        sleep(TYPING_AFTER).await;
        let state = self.ledger.read(jobs::state_name(job)).await;
        if matches!(state, Ok(StateName::Pending | StateName::A2aPrepared | StateName::AwaitingTask)) {
            let room = self.homeserver.room(&mention.room_id, &mention.ghost_mxid);
            let _ = room.show_typing(true).await;
            sleep(TYPING_FOR).await;
            let _ = room.show_typing(false).await;
        }
    }
}

impl Worker {
    /// Returns the pause until the next poll, or `None` once the lease has ended.
    async fn advance(&mut self) -> Result<Option<Duration>, RetryReason> {
        let (stop, exchange) = match self.begin().await {
            Ok(None) => return Ok(None),
            Ok(Some(mut exchange)) => match self.follow(&mut exchange).await {
                Ok(pause) => return Ok(pause),
                Err(stop) => (stop, Some(exchange)),
            },
            Err(stop) => (stop, None),
        };
        self.stop(stop, exchange).await?;
        Ok(None)
    }

    /// The turn to follow, unless the job has gone back to waiting.
    async fn begin(&mut self) -> Step<Option<Exchange>> {
        if matches!(self.job.work.state, JobState::Prepared { .. }) {
            // An earlier worker got this far and no further.
            return Err(Stop::End(JobEnd::AcknowledgementLost));
        } else if self.job.lease.retries.count(Cause::Bug) >= MAX_BUGS {
            // Whatever it was may lie in the draft.
            self.job.work.turn.placeholder = Default::default();
            return Err(Stop::End(JobEnd::InternalError));
        }
        fail_point("job_begun").await;
        match self.job.work.state {
            JobState::AwaitingTask(_) => Ok(Some(self.exchange(self.backend_of_task().await?, None, None))),
            JobState::AwaitingInput { .. } => self.await_input().await,
            _ => self.call().await.map(Some),
        }
    }

    /// For a step that is taken again if this fails.
    async fn commit(&mut self, step: impl FnOnce(&mut JobPlan) -> Planned) -> Result<(), RetryReason> {
        self.job.work = self.commits().lazy(&self.job, clock::now(), step).await?;
        Ok(())
    }

    /// For a step that records what only this worker knows.
    async fn record(&mut self, step: impl Fn(&mut JobPlan) -> Planned) -> Result<(), RetryReason> {
        self.job.work = retry_commit(|| self.commits().lazy(&self.job, clock::now(), &step)).await?;
        Ok(())
    }

    /// For a step after which something is sent to the agent.
    async fn prepare(&mut self, step: impl FnOnce(&mut JobPlan) -> Planned) -> Result<Durable, RetryReason> {
        let (job, durable) = self.commits().durable(&self.job, clock::now(), step).await?;
        self.job.work = job;
        Ok(durable)
    }

    fn commits(&self) -> Commits<'_> {
        Commits { ledger: &self.stage.ledger, conduct: &self.stage.rules.conduct }
    }

    fn presentation(&self) -> Presentation {
        let Job { mention, turn, .. } = &self.job.work;
        Presentation::new(self.stage.rules.agent(&mention.ghost_mxid).as_deref(), turn.number > 0)
    }

    fn timeouts(&self) -> Timeouts {
        self.stage.rules.agent(&self.job.work.mention.ghost_mxid).map_or(self.stage.timeouts, |agent| agent.timeouts)
    }
}
