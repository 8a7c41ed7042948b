//! Tells an agent of a cancel, or of the answer to its question: at most once, and truthfully to the room.

use std::time::Duration;

use super::{MAX_FAILED_CONNECTS, Step, Stop, Worker};
use crate::{
    backend::Exchange,
    clock,
    dispatch::insist,
    ledger::ControlEnd,
    model::{
        catalogue,
        failure::Failure,
        job::{Control, JobEnd, Prompt},
        update::TaskState,
    },
};

/// How soon a question is looked at again while its time cannot run.
const RECHECK_QUESTION: Duration = Duration::from_secs(5);

impl Worker {
    /// For a job whose question is open. Returns the next turn, if the asker has answered.
    pub(super) async fn await_input(&mut self) -> Step<Option<Exchange>> {
        let context = self.context.clone();
        while let Some(control) = context.ledger.next_control(&self.job).await? {
            let Some(answer) = &control.answer else { return Err(self.cancel_question(&control).await) };
            if let Some(exchange) = self.answer(&control, answer).await? {
                return Ok(Some(exchange));
            }
        }
        // Time during which Sotto is down does not count: the answer may have been given, and not have been read yet.
        let since = context.ledger.unanswered_since(&self.job).await?.filter(|_| *context.is_caught_up.borrow());
        let until = since.map_or(clock::now() + RECHECK_QUESTION, |since| since + self.timeouts().input_wait);
        if until <= clock::now() {
            return Err(Stop::End(JobEnd::InputTimeout));
        }
        context.ledger.rest(&self.job, until, clock::now()).await?;
        Ok(None)
    }

    /// For a task that is working.
    pub(super) async fn apply(&mut self, control: &Control, exchange: &mut Exchange) -> Step {
        if control.answer.is_some() {
            // An earlier worker may have sent it. Polling the task will show whether it arrived.
            return self.end_control(control, ControlEnd::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await;
        }
        if control.was_prepared {
            return self.uncancelled(control, ControlEnd::Ambiguous, catalogue::CANCEL_UNCONFIRMED, exchange).await;
        }
        self.context.ledger.prepare_control(&mut self.job, control, clock::now()).await?;
        let Err(failure) = exchange.cancel().await else {
            self.end_control(control, ControlEnd::Done, None).await?;
            let is_idle = exchange.transcript.state() == TaskState::InputRequired;
            return if is_idle { Err(Stop::End(JobEnd::Cancelled)) } else { Ok(()) };
        };
        let (end, remark) = match failure.end {
            JobEnd::TaskLost => return Err(Stop::Fail(failure)),
            JobEnd::AgentUnreachable if self.job.lease.failures < MAX_FAILED_CONNECTS => {
                return Err(self.never_left(control, failure).await);
            }
            JobEnd::AgentUnreachable => (ControlEnd::Dropped, catalogue::CANCEL_UNCONFIRMED),
            JobEnd::AcknowledgementLost | JobEnd::ResponseUnreadable | JobEnd::ResponseTooLarge => {
                (ControlEnd::Ambiguous, catalogue::CANCEL_UNCONFIRMED)
            }
            _ => (ControlEnd::Done, catalogue::CANCEL_REFUSED),
        };
        self.uncancelled(control, end, remark, exchange).await
    }

    /// `None` if the answer was refused. The question then stays open, so that the asker can try again.
    async fn answer(&mut self, control: &Control, answer: &Prompt) -> Step<Option<Exchange>> {
        let known = self.known_task()?.clone();
        let cleared = async {
            let backend = self.clear_to_send(answer, control.arrived_as).await?;
            Ok((backend, self.request(answer, &control.event, known.context.clone()).await?))
        };
        let (backend, request) = match cleared.await {
            Err(Stop::End(end)) if end.faults_the_message() => {
                self.end_control(control, ControlEnd::Dropped, Some(catalogue::job_ended(end))).await?;
                return Ok(None);
            }
            cleared => cleared?,
        };
        self.context.ledger.prepare_control(&mut self.job, control, clock::now()).await?;
        let updates = match backend.answer(&known.id, &request).await {
            Ok(updates) => Some(updates),
            Err(failure) => match failure.end {
                JobEnd::AgentUnreachable => return Err(self.never_left(control, failure).await),
                JobEnd::AcknowledgementLost | JobEnd::ResponseUnreadable => None,
                _ => return Err(Stop::Fail(failure)),
            },
        };
        match updates {
            Some(_) => self.end_control(control, ControlEnd::Done, None).await?,
            None => self.end_control(control, ControlEnd::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await?,
        }
        Ok(Some(self.exchange(backend, updates, None)))
    }

    /// Nothing is running, so the job ends whatever the agent makes of the cancel.
    async fn cancel_question(&mut self, control: &Control) -> Stop {
        if !control.was_prepared {
            if let Err(error) = self.context.ledger.prepare_control(&mut self.job, control, clock::now()).await {
                return error.into();
            }
            self.abandon_task().await;
        }
        Stop::End(JobEnd::Cancelled)
    }

    /// Looks at the task first: it may have ended after all, and then `remark` would be untrue.
    async fn uncancelled(&self, control: &Control, end: ControlEnd, remark: &str, exchange: &mut Exchange) -> Step {
        exchange.poll_beside_stream().await;
        self.end_control(control, end, Some(remark).filter(|_| !exchange.transcript.state().has_ended())).await
    }

    async fn never_left(&self, control: &Control, failure: Failure) -> Stop {
        match insist(|| self.context.ledger.control_never_left(&self.job, control, clock::now())).await {
            Ok(()) => self.retry_or_fail(failure),
            Err(error) => error.into(),
        }
    }

    async fn end_control(&self, control: &Control, end: ControlEnd, remark: Option<&str>) -> Step {
        Ok(insist(|| self.context.ledger.end_control(&self.job, control, end, remark, clock::now())).await?)
    }
}
