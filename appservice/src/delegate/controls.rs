//! Tells an agent of a cancel, or of the answer to its question: at most once, and truthfully to the room.

use std::time::Duration;

use super::{
    Step, Stop, Worker,
    call::Cleared,
    request::{Background, Gathered},
};
use crate::{
    backend::{Exchange, SendPermit},
    clock,
    ledger::{controls, envelopes, rooms},
    model::{
        catalogue,
        failure::Failure,
        job::{Control, ControlKind, ControlState, JobEnd, JobState, Prompt},
        update::TaskState,
    },
    retry::retry_commit,
};

/// How soon a question is looked at again while its time cannot run.
const RECHECK_QUESTION: Duration = Duration::from_secs(5);

impl Worker {
    /// It reads the ledger only if there may be one.
    pub(super) async fn next_control(&mut self) -> Step<Option<Control>> {
        if !self.nudges.borrow_and_update().has_changed() && !self.may_have_control {
            return Ok(None);
        }
        // Through an outage, since giving up would drop a response that only this worker has.
        let read =
            || async { Ok(self.stage.ledger.read(controls::of_job(&self.stage.ledger.key, self.job.lease.id)).await?) };
        let next = Control::next_of(retry_commit(read).await?);
        self.may_have_control = next.is_some();
        Ok(next)
    }

    /// For a job whose question is open. Returns the next turn, if the asker has answered.
    pub(super) async fn await_input(&mut self) -> Step<Option<Exchange>> {
        while let Some(control) = self.next_control().await? {
            let exchange = match &control.kind {
                ControlKind::Cancel => return Err(self.cancel_question(&control).await),
                ControlKind::Answer(Some(answer)) if control.state == ControlState::Pending => {
                    self.answer(&control, answer).await?
                }
                // A restore has left it open whether this was sent.
                ControlKind::Answer(Some(_)) => {
                    self.end_control(&control, ControlState::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await?;
                    None
                }
                ControlKind::Answer(None) => {
                    self.refuse_answer(&control, catalogue::answer_fault(JobEnd::InternalError)).await?
                }
            };
            if exchange.is_some() {
                return Ok(exchange);
            }
        }
        let mention = &self.job.work.mention;
        // The answer may have been given and not been read yet, so time during which Sotto is down does not count.
        let is_behind = self.stage.ledger.read(envelopes::has_untried(&mention.room_id, &mention.sender_mxid)).await?
            || !*self.stage.readiness.is_caught_up.borrow();
        let until = match self.job.work.state {
            JobState::AwaitingInput { question_sent_at: Some(sent_at), .. } if !is_behind => {
                sent_at + self.timeouts().input_wait
            }
            _ => clock::now() + RECHECK_QUESTION,
        };
        if until <= clock::now() {
            return Err(Stop::End(JobEnd::InputTimeout));
        }
        self.rest(until).await?;
        Ok(None)
    }

    /// For a task that is working.
    pub(super) async fn apply(&mut self, control: &Control, exchange: &mut Exchange) -> Step {
        if !control.is_cancel() {
            // An earlier worker may have sent it. Polling the task will show whether it arrived.
            return self.end_control(control, ControlState::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await;
        }
        if control.state == ControlState::A2aPrepared {
            return self.uncancelled(control, ControlState::Ambiguous, catalogue::CANCEL_UNCONFIRMED, exchange).await;
        }
        let prepared = self.prepare(|plan| plan.prepare_control(&control.event)).await?;
        let Err(failure) = exchange.cancel(SendPermit::Recorded(prepared)).await else {
            self.end_control(control, ControlState::Done, None).await?;
            let is_idle = exchange.transcript.state() == TaskState::InputRequired;
            return if is_idle { Err(Stop::End(JobEnd::Cancelled)) } else { Ok(()) };
        };
        let (end, remark) = match failure.end {
            JobEnd::TaskLost => return Err(Stop::Fail(failure)),
            JobEnd::AgentUnreachable if self.may_connect_again() => {
                return Err(self.never_left(control, failure).await);
            }
            JobEnd::AgentUnreachable => (ControlState::Dropped, catalogue::CANCEL_UNCONFIRMED),
            JobEnd::AcknowledgementLost | JobEnd::ResponseUnreadable | JobEnd::ResponseTooLarge => {
                (ControlState::Ambiguous, catalogue::CANCEL_UNCONFIRMED)
            }
            _ => (ControlState::Done, catalogue::CANCEL_REFUSED),
        };
        self.uncancelled(control, end, remark, exchange).await
    }

    /// `None` if the answer was refused. The question then stays open, so that the asker can try again.
    async fn answer(&mut self, control: &Control, answer: &Prompt) -> Step<Option<Exchange>> {
        let known = self.known_task()?.clone();
        let cleared = async {
            let room = self.stage.ledger.read(rooms::facts(&self.job.work.mention.room_id)).await?;
            let Cleared { backend, asker_name } = self.clear_to_send(answer, control.arrived_as, &room).await?;
            self.check_for_rollback(&control.event, None, &room).await?;
            let agent = self.target().map_err(Stop::End)?;
            Ok((backend, self.request(answer, &control.event, Background::default(), &agent, asker_name).await?))
        };
        let (backend, Gathered { mut request, oldest, .. }) = match cleared.await {
            Err(Stop::End(end)) if end.faults_the_message() => {
                return self.refuse_answer(control, catalogue::answer_fault(end)).await;
            }
            Err(Stop::Refuse(_, cause)) => return self.refuse_answer(control, &cause.0).await,
            cleared => cleared?,
        };
        request.context_id = known.context;
        let prepared = self.prepare(|plan| {
            oldest.into_iter().for_each(|written_at| plan.quote(written_at, request.context_id.as_deref()));
            plan.prepare_control(&control.event)
        });
        let permit = SendPermit::Recorded(prepared.await?);
        self.stage.rollbacks.note_call(request.message_id);
        let updates = match backend.answer(&known.id, request, permit).await {
            Ok(updates) => Some(updates),
            Err(failure) => match failure.end {
                JobEnd::AgentUnreachable => return Err(self.never_left(control, failure).await),
                JobEnd::AcknowledgementLost | JobEnd::ResponseUnreadable => None,
                _ => return Err(Stop::Fail(failure)),
            },
        };
        match updates {
            Some(_) => self.end_control(control, ControlState::Done, None).await?,
            None => self.end_control(control, ControlState::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await?,
        }
        Ok(Some(self.exchange(backend, updates, None)))
    }

    async fn refuse_answer(&mut self, control: &Control, why: &str) -> Step<Option<Exchange>> {
        self.end_control(control, ControlState::Dropped, Some(&catalogue::answer_refused(why))).await?;
        Ok(None)
    }

    /// Nothing is running, so the job ends whatever the agent makes of the cancel.
    async fn cancel_question(&mut self, control: &Control) -> Stop {
        if let (ControlState::Pending, Some(task)) = (control.state, self.job.work.state.task().cloned()) {
            match self.prepare(|plan| plan.prepare_control(&control.event)).await {
                Ok(prepared) => self.abandon(&task, prepared).await,
                Err(reason) => return reason.into(),
            }
        }
        Stop::End(JobEnd::Cancelled)
    }

    /// Looks at the task first: it may have ended after all, and then `remark` would be untrue.
    async fn uncancelled(
        &mut self,
        control: &Control,
        end: ControlState,
        remark: &str,
        exchange: &mut Exchange,
    ) -> Step {
        exchange.poll_beside_stream().await;
        self.end_control(control, end, Some(remark).filter(|_| !exchange.transcript.state().has_ended())).await
    }

    async fn never_left(&mut self, control: &Control, failure: Failure) -> Stop {
        self.stage.rollbacks.note_call_never_left(self.job.work.mention.a2a_message_id(&control.event));
        match self.record(|plan| plan.control_never_left(&control.event)).await {
            Ok(()) => self.retry_or_fail(failure),
            Err(reason) => reason.into(),
        }
    }

    async fn end_control(&mut self, control: &Control, end: ControlState, remark: Option<&str>) -> Step {
        Ok(self.record(|plan| plan.end_control(&control.event, end, remark)).await?)
    }
}
