//! Follows a turn to its end, one decided step at a time. A known task is resumed after any interruption, and never
//! sent again.

use std::sync::Arc;

use super::{Step, Stop, Worker};
use crate::{
    backend::{Backend, Exchange, Updates},
    clock,
    dispatch::insist,
    model::{
        failure::Failure,
        job::{AgentIds, JobEnd, JobState, KnownTask},
        transcript::{Earlier, Transcript},
    },
    policy::next_step::{self, Situation, next_step},
};

/// About twelve seconds of backoff, after which polls that the agent answers with an error end the job.
const MAX_FAILED_POLLS: u32 = 7;

impl Worker {
    pub(super) async fn follow(&mut self, exchange: &mut Exchange) -> Step {
        let context = self.context.clone();
        let mut controls = context.ledger.signals.controls.subscribe();
        let mut control = context.ledger.next_control(&self.job).await?;
        let followed_from = clock::now();
        loop {
            let known = self.known_task().ok();
            let called_at = known.map_or(followed_from, |known| known.called_at);
            let situation = Situation {
                has_control: control.is_some(),
                is_draining: context.draining.is_cancelled(),
                ..exchange.situation(known.is_some(), called_at, &self.timeouts())
            };
            match next_step(&situation, clock::now()) {
                next_step::Step::Read(read) => tokio::select! {
                    read = exchange.read(read) => read.map_err(|failure| self.after_failed_read(failure, &situation))?,
                    _ = controls.changed(), if read.is_waiting() => control = context.ledger.next_control(&self.job).await?,
                    () = context.draining.cancelled(), if read.is_waiting() && !situation.is_draining => {}
                },
                next_step::Step::RecordTask => {
                    let ids = exchange.transcript.ids();
                    self.job.work = insist(|| context.ledger.task_accepted(&self.job, &ids, clock::now())).await?;
                }
                next_step::Step::ApplyControl => {
                    if let Some(control) = control.take() {
                        self.apply(&control, exchange).await?;
                    }
                    control = context.ledger.next_control(&self.job).await?;
                }
                next_step::Step::ShowDraft => {
                    let placeholder = self.placeholder(Some(exchange));
                    exchange.draft_was_shown(placeholder.has_news());
                    // A draft is not worth the stream that it came on.
                    if let Err(setback) = self.show(placeholder).await
                        && setback.has_lost_lease()
                    {
                        return Err(setback.into());
                    }
                }
                next_step::Step::Ask => {
                    let question = self.presentation().question(&exchange.transcript);
                    let input_wait = self.timeouts().input_wait;
                    return Ok(insist(|| context.ledger.ask(&self.job, &question, input_wait, clock::now())).await?);
                }
                next_step::Step::Finish => {
                    let outcome = self.presentation().outcome(&exchange.transcript);
                    return Ok(self.conclude(&outcome, &exchange.transcript.ids()).await?);
                }
                next_step::Step::Release { until } => {
                    return Ok(context.ledger.rest(&self.job, until, clock::now()).await?);
                }
                next_step::Step::GiveUp(end) => {
                    return Err(exchange.failure_for(end).map_or(Stop::End(end), Stop::Fail));
                }
            }
        }
    }

    /// The job's current turn, with the response that began it or else by its task's name.
    pub(super) fn exchange(
        &self,
        backend: Arc<dyn Backend>,
        updates: Option<Updates>,
        context_id: Option<String>,
    ) -> Exchange {
        let job = &self.job.work;
        let known = self.known_task().ok();
        let ids = known.map(|known| AgentIds { task: Some(known.id.clone()), context: known.context.clone() });
        let earlier = Earlier {
            prompt: job.prompt.said.text.clone(),
            draft: job.placeholder.draft.clone(),
            shown_before_questions: job.placeholder.shown_before_questions.clone(),
            context_id,
            question_id: known.and_then(|known| known.question_id.clone()),
        };
        // Time in the queue does not count.
        let began_at = known.map_or(clock::now(), |known| known.called_at.max(job.turn_began_at));
        let transcript = Transcript::new(ids.unwrap_or_default(), earlier);
        Exchange::new(backend, job.mention.sender_mxid.clone(), transcript, updates, began_at)
    }

    pub(super) fn known_task(&self) -> Step<&KnownTask> {
        match &self.job.work.state {
            JobState::AwaitingTask(task) | JobState::AwaitingInput(task) => Ok(task),
            JobState::Pending | JobState::Prepared => Err(Stop::End(JobEnd::TaskLost)),
        }
    }

    /// A task whose agent has been removed or moved is as good as unknown.
    pub(super) async fn backend_of_task(&self) -> Step<Arc<dyn Backend>> {
        let agent = self.target().map_err(|_| Stop::End(JobEnd::TaskLost))?;
        let is_overdue = self.known_task()?.called_at + agent.timeouts.task <= clock::now();
        self.context.backends.of(&agent).await.map_err(|failure| match failure.end {
            JobEnd::Quarantined => Stop::Fail(failure),
            _ if is_overdue => Stop::End(JobEnd::TaskTimeout),
            _ => Stop::Retry(failure),
        })
    }

    fn after_failed_read(&self, failure: Failure, situation: &Situation) -> Stop {
        let was_poll = situation.stream.is_none() && situation.needs_poll;
        if !was_poll || matches!(failure.end, JobEnd::TaskLost | JobEnd::ResponseTooLarge) {
            Stop::Fail(failure)
        } else if situation.deadline <= clock::now() {
            Stop::End(JobEnd::TaskTimeout)
        } else if failure.is_outage() || self.job.lease.failures < MAX_FAILED_POLLS {
            Stop::Retry(failure)
        } else {
            Stop::Fail(failure)
        }
    }
}
