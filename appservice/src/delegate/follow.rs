//! Follows a turn to its end, one decided step at a time. A known task is resumed after any interruption, and never
//! sent again.

use std::{sync::Arc, time::Duration};

use super::{Step, Stop, Worker};
use crate::{
    backend::{Backend, Exchange, Updates},
    clock,
    model::{
        Timestamp,
        failure::Failure,
        job::{AgentIds, Job, JobEnd, KnownTask},
        placeholder::Placeholder,
        retries::Cause,
        transcript::{Earlier, Transcript},
    },
    policy::next_step::{self, Situation, next_step},
    retry::RetryReason,
};

/// About twelve seconds of backoff, after which polls that the agent answers with an error end the job.
const MAX_FAILED_POLLS: u32 = 7;

impl Worker {
    /// Returns the pause until the next poll, or `None` once the lease has ended.
    pub(super) async fn follow(&mut self, exchange: &mut Exchange) -> Step<Option<Duration>> {
        let draining = self.stage.draining.clone();
        let followed_from = clock::now();
        let mut control = None;
        loop {
            if control.is_none() {
                control = self.next_control().await?;
            }
            let known = self.job.work.state.task();
            let called_at = known.map_or(followed_from, |known| known.called_at);
            let situation = Situation {
                has_control: control.is_some(),
                is_draining: draining.is_cancelled(),
                ..exchange.situation(known.is_some(), called_at, &self.timeouts())
            };
            match next_step(&situation, clock::now()) {
                next_step::Step::Read(read) => tokio::select! {
                    biased;
                    read = exchange.read(read) => read.map_err(|failure| self.after_failed_read(failure, &situation))?,
                    Ok(()) = self.nudges.changed() => self.may_have_control = true,
                    () = draining.cancelled(), if !situation.is_draining => {}
                },
                next_step::Step::RecordTask => self.record_task(exchange.transcript.ids()).await?,
                next_step::Step::ApplyControl => {
                    if let Some(control) = control.take() {
                        self.apply(&control, exchange).await?;
                    }
                }
                next_step::Step::ShowDraft => {
                    let placeholder = self.placeholder(Some(exchange));
                    exchange.draft_was_shown(placeholder.has_news());
                    // A draft is not worth the stream that it came on.
                    if let Err(reason) = self.show(placeholder).await
                        && reason.has_lost_lease()
                    {
                        return Err(reason.into());
                    }
                }
                next_step::Step::Ask => {
                    let (question, input_wait) =
                        (self.presentation().question(&exchange.transcript), self.timeouts().input_wait);
                    self.record(|plan| plan.ask(&question, input_wait)).await?;
                    return Ok(None);
                }
                next_step::Step::Finish => {
                    self.finish(std::mem::take(&mut exchange.transcript)).await?;
                    return Ok(None);
                }
                next_step::Step::Release { until } if self.job.lease.retries.total() == 0 => {
                    return Ok(Some(until.since(clock::now())));
                }
                // The failures in the ledger are over, which takes a write.
                next_step::Step::Release { until } => {
                    self.stage.backends.note_response(&self.job.work.mention.ghost_mxid);
                    self.rest(until).await?;
                    return Ok(None);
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
        let Job { mention, state, turn, .. } = &self.job.work;
        let earlier = Earlier {
            prompt: turn.prompt.as_ref().map(|prompt| prompt.said.text.clone()).unwrap_or_default(),
            draft: turn.placeholder.draft.clone(),
            shown_before_questions: turn.placeholder.shown_before_questions.clone(),
            context_id,
            question_id: state.task().and_then(|known| known.question_id.clone()),
        };
        // Time in the queue does not count.
        let began_at = state.task().map_or(clock::now(), |known| known.called_at.max(turn.began_at));
        let transcript = Transcript::new(state.ids(), earlier);
        Exchange::new(backend, mention.sender_mxid.clone(), self.allowance.clone(), transcript, updates, began_at)
    }

    pub(super) fn known_task(&self) -> Step<&KnownTask> {
        self.job.work.state.task().ok_or(Stop::End(JobEnd::TaskLost))
    }

    /// A task whose agent has been removed or moved is as good as unknown.
    pub(super) async fn backend_of_task(&self) -> Step<Arc<dyn Backend>> {
        let agent = self.target().map_err(|_| Stop::End(JobEnd::TaskLost))?;
        let is_overdue = self.known_task()?.called_at + agent.timeouts.task <= clock::now();
        self.stage.backends.of(&agent).await.map_err(|failure| match failure.end {
            JobEnd::Quarantined => Stop::Fail(failure),
            _ if is_overdue => Stop::End(JobEnd::TaskTimeout),
            _ => Stop::AgentFailed(Cause::AgentOutage, failure),
        })
    }

    pub(super) fn placeholder(&self, exchange: Option<&Exchange>) -> Placeholder {
        let current = &self.job.work.turn.placeholder;
        exchange
            .map_or_else(|| current.clone(), |exchange| self.presentation().placeholder(&exchange.transcript, current))
    }

    pub(super) async fn show(&mut self, placeholder: Placeholder) -> Result<(), RetryReason> {
        if placeholder == self.job.work.turn.placeholder {
            return Ok(());
        }
        self.commit(|plan| {
            plan.show(placeholder);
            Ok(())
        })
        .await
    }

    /// Ends the lease.
    pub(super) async fn rest(&mut self, until: Timestamp) -> Result<(), RetryReason> {
        self.commit(|plan| {
            plan.rest(until);
            Ok(())
        })
        .await
    }

    async fn record_task(&mut self, ids: AgentIds) -> Result<(), RetryReason> {
        let new_context = self.new_context(&ids);
        self.record(|plan| {
            new_context.iter().for_each(|(context, began_at)| plan.keep_context(context, *began_at));
            plan.accept(ids.task.as_deref().unwrap_or_default(), ids.context.as_deref())
        })
        .await
    }

    fn after_failed_read(&self, failure: Failure, situation: &Situation) -> Stop {
        let was_poll = situation.stream.is_none() && situation.needs_poll;
        if !was_poll || matches!(failure.end, JobEnd::TaskLost | JobEnd::ResponseTooLarge) {
            Stop::Fail(failure)
        } else if situation.deadline <= clock::now() {
            Stop::End(JobEnd::TaskTimeout)
        } else if failure.is_outage() {
            Stop::AgentFailed(Cause::AgentOutage, failure)
        } else if self.job.lease.retries.count(Cause::Poll) < MAX_FAILED_POLLS {
            Stop::AgentFailed(Cause::Poll, failure)
        } else {
            Stop::Fail(failure)
        }
    }
}
