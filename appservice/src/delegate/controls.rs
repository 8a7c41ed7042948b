//! Tells an agent of a cancel, or of the answer to its question: at most once, and truthfully to the room.

use super::{MAX_FAILED_CONNECTS, Step, Stop, Worker, call::failed, follow::News};
use crate::{
    a2a::{self, Ask},
    clock,
    dispatch::insist,
    ledger::ControlEnd,
    model::{
        answer::TaskState,
        catalogue,
        job::{Control, JobEnd, JobState, Prompt},
    },
};

impl Worker {
    /// Returns what the agent said of the task, if it said anything.
    pub(super) async fn apply(&mut self, control: &Control) -> Step<Option<News>> {
        match &control.answer {
            Some(_) if control.was_prepared => self.unconfirmed_answer(control).await,
            Some(answer) => self.answer(control, answer).await,
            None if control.was_prepared => {
                self.uncancelled(control, ControlEnd::Ambiguous, catalogue::CANCEL_UNCONFIRMED).await
            }
            None => self.cancel(control).await,
        }
    }

    async fn answer(&mut self, control: &Control, answer: &Prompt) -> Step<Option<News>> {
        let context = self.context.clone();
        let (mention, known) = (self.job.work.mention.clone(), self.known_task()?.clone());
        let cleared = async { Ok((self.clear_to_send(answer, control.arrived_as).await?, self.gather(answer).await?)) };
        let (card, (texts, files)) = match cleared.await {
            // The question stays open, so that the asker can try again.
            Err(Stop::End(end)) if end.faults_the_message() => {
                return self
                    .end_control(control, ControlEnd::Dropped, Some(catalogue::job_ended(end)))
                    .await
                    .map(|()| None);
            }
            cleared => cleared?,
        };
        let (message_id, sender) = (mention.a2a_message_id(&control.event), &mention.sender_mxid);
        let ask =
            Ask { message_id, context_id: known.context.as_deref(), task_id: Some(&known.id), sender, texts, files };

        context.ledger.prepare_control(&mut self.job, control, clock::now()).await?;
        match context.a2a.send(&card, &ask).await {
            Ok((task, updates)) => {
                self.end_control(control, ControlEnd::Done, None).await?;
                // A new stream starts from nothing, where a poll also has what came before the question.
                Ok((updates.is_none() || self.outcome(&task).is_some()).then_some((task, None)))
            }
            Err(error @ a2a::Error::NeverLeft(_)) => self.never_left(control, error).await,
            Err(a2a::Error::Lost(_) | a2a::Error::Unreadable) => self.unconfirmed_answer(control).await,
            Err(error) => Err(failed(error)),
        }
    }

    /// The task is known, so polling it will show whether the answer arrived.
    async fn unconfirmed_answer(&self, control: &Control) -> Step<Option<News>> {
        self.end_control(control, ControlEnd::Ambiguous, Some(catalogue::ANSWER_UNCONFIRMED)).await.map(|()| None)
    }

    async fn cancel(&mut self, control: &Control) -> Step<Option<News>> {
        let (context, known) = (self.context.clone(), self.known_task()?.clone());
        let cancelled = match self.card_of_task().await {
            Ok(card) => {
                context.ledger.prepare_control(&mut self.job, control, clock::now()).await?;
                context.a2a.cancel(&card, &known.id).await
            }
            Err(error) => Err(error),
        };
        match cancelled {
            Ok(task) => {
                self.end_control(control, ControlEnd::Done, None).await?;
                let is_idle = task.status.state == TaskState::InputRequired || self.is_waiting_for_input();
                if is_idle { Err(Stop::End(JobEnd::Cancelled)) } else { Ok(Some((task, None))) }
            }
            Err(error @ a2a::Error::NeverLeft(_)) if self.job.lease.failures < MAX_FAILED_CONNECTS => {
                self.never_left(control, error).await
            }
            Err(a2a::Error::NeverLeft(_)) => {
                self.uncancelled(control, ControlEnd::Dropped, catalogue::CANCEL_UNCONFIRMED).await
            }
            Err(a2a::Error::Refused(_)) => self.uncancelled(control, ControlEnd::Done, catalogue::CANCEL_REFUSED).await,
            Err(error @ a2a::Error::Quarantined(_)) => Err(Stop::fail(JobEnd::Quarantined, error)),
            Err(error @ a2a::Error::TaskNotFound) => Err(Stop::fail(JobEnd::TaskLost, error)),
            Err(_) => self.uncancelled(control, ControlEnd::Ambiguous, catalogue::CANCEL_UNCONFIRMED).await,
        }
    }

    /// Looks at the task first: it may have ended after all, and then `remark` would be untrue.
    async fn uncancelled(&self, control: &Control, end: ControlEnd, remark: &str) -> Step<Option<News>> {
        if self.is_waiting_for_input() {
            return Err(Stop::End(JobEnd::Cancelled));
        }
        let id = &self.known_task()?.id;
        let task = async { self.context.a2a.task(&*self.card_of_task().await?, id).await }.await.ok();
        let has_ended = task.as_ref().is_some_and(|task| self.outcome(task).is_some());
        self.end_control(control, end, Some(remark).filter(|_| !has_ended)).await?;
        Ok(task.map(|task| (task, None)))
    }

    fn is_waiting_for_input(&self) -> bool {
        matches!(self.job.work.state, JobState::AwaitingInput(_))
    }

    async fn never_left(&self, control: &Control, error: a2a::Error) -> Step<Option<News>> {
        insist(|| self.context.ledger.control_never_left(&self.job, control, clock::now())).await?;
        Err(Stop::Unreachable(error.to_string()))
    }

    async fn end_control(&self, control: &Control, end: ControlEnd, remark: Option<&str>) -> Step {
        Ok(insist(|| self.context.ledger.end_control(&self.job, control, end, remark, clock::now())).await?)
    }
}
