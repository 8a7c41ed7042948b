//! Cancels, and answers to a job's questions: which messages count as one, and the life of each.

use std::time::Duration;

use super::{JobPlan, Planned, first_status};
use crate::model::{
    EventId,
    effect::Effect,
    job::{
        AgentIds, Arrival, Control, ControlKind, ControlState, IllegalTransition, JobEnd, JobSnapshot, JobState,
        Mention, Outcome, Prompt, Transition,
    },
    outbox::StoredMessage,
    outgoing::Kind,
    placeholder::StatusLine,
};

/// For one job. Past the first, its task ends when its question times out.
const MAX_ANSWERS: usize = 100;
const MAX_CANCELS: usize = 5;
/// How far apart the homeserver's clock and this one may be.
const CLOCK_SKEW: Duration = Duration::from_secs(2);

/// How a message bears on a job's question, the surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answering {
    ByReply,
    /// It replies to a question that has been answered, so it must not count for the open one.
    AnEarlierQuestion,
    /// It was written in the same conversation or in a thread on the job, after the question.
    ByPlace,
}

/// `arrival` is the message's place in the order of arrival.
pub fn answering(asking: &JobSnapshot, message: &Mention, prompt: &Prompt, arrival: i64) -> Option<Answering> {
    let JobSnapshot { job, messages, .. } = asking;
    let JobState::AwaitingInput { question_sent_at, .. } = job.state else { return None };
    let is_current = |stored: &StoredMessage| stored.turn == job.turn.number - 1;
    if let Some(quoted) = messages.iter().find(|stored| stored.event_id.is_some() && stored.event_id == prompt.quotes) {
        return Some(if is_current(quoted) { Answering::ByReply } else { Answering::AnEarlierQuestion });
    }
    let question = messages.iter().rfind(|stored| stored.kind == Kind::Question && is_current(stored))?;
    let tried_at = question.first_attempt_at?;
    // The room's order decides, and the clocks only where a lost push may have upset it.
    let came_after = match question.arrival {
        Some(posted) if posted < arrival => message.origin_server_ts + CLOCK_SKEW >= tried_at,
        Some(_) => message.written_at() > tried_at + CLOCK_SKEW,
        None => message.written_at() >= question_sent_at.unwrap_or(tried_at),
    };
    let mut of_job =
        messages.iter().filter_map(|stored| stored.event_id.as_ref()).chain([&job.mention.matrix_event_id]);
    let is_in_place = message.conversation() == job.mention.conversation()
        || of_job.any(|event| message.thread_root.as_ref() == Some(event));
    (came_after && is_in_place).then_some(Answering::ByPlace)
}

impl JobPlan<'_> {
    /// Returns false past the bound, or while the job has a control to deal with.
    pub fn add_answer(&mut self, message: &Mention, answer: Prompt) -> bool {
        !self.has_pending_control()
            && self.add_control(&message.matrix_event_id, message.arrived_as, ControlKind::Answer(Some(answer)))
    }

    /// A job that has not been sent ends here, with no call.
    pub fn cancel(&mut self, by: &EventId) -> Planned {
        if self.job().state == JobState::Pending {
            return self.conclude(&Outcome::ended(JobEnd::Cancelled), &AgentIds::default());
        }
        let is_added = self.add_control(by, self.job().mention.arrived_as, ControlKind::Cancel);
        if is_added && matches!(self.job().state, JobState::Prepared { .. }) {
            // The agent cannot be told until it has named its task.
            self.show(self.job().turn.placeholder.with_line(StatusLine::Cancelling));
        }
        Ok(())
    }

    /// From here on the control is never sent again, unless [`Self::control_never_left`]. An answer begins a turn.
    pub fn prepare_control(&mut self, event: &EventId) -> Planned {
        if let ControlKind::Answer(answer) =
            self.move_control(event, &[ControlState::Pending], ControlState::A2aPrepared)?
        {
            self.advance(Transition::Answer)?;
            self.snapshot.job.turn.began_at = self.now;
            self.snapshot.job.turn.prompt = answer;
            self.say(first_status(self.job(), self.now));
        }
        Ok(())
    }

    /// Undoes [`Self::prepare_control`], on proof that no byte was sent.
    pub fn control_never_left(&mut self, event: &EventId) -> Planned {
        match self.move_control(event, &[ControlState::A2aPrepared], ControlState::Pending)? {
            ControlKind::Answer(_) => self.advance(Transition::AnswerNeverLeft),
            ControlKind::Cancel => Ok(()),
        }
    }

    /// Ends a control, and tells the room `remark` if there is something to tell.
    pub fn end_control(&mut self, event: &EventId, end: ControlState, remark: Option<&str>) -> Planned {
        self.move_control(event, &[ControlState::Pending, ControlState::A2aPrepared], end)?;
        if let Some(remark) = remark {
            // The remark would otherwise wait behind an edit that is not due yet.
            let ahead = self.snapshot.messages.iter().filter(|message| message.first_attempt_at.is_none());
            self.effects.push(Effect::Hurry(ahead.map(|message| message.id).collect()));
            self.remark(event, remark);
        }
        Ok(())
    }

    /// After a restore, a control that waits may have been sent since the backup, and so may a prompt.
    pub fn doubt_since_backup(&mut self) -> Planned {
        let waiting = self.snapshot.controls.iter().filter(|control| control.state == ControlState::Pending);
        for event in Vec::from_iter(waiting.map(|control| control.event.clone())) {
            self.move_control(&event, &[ControlState::Pending], ControlState::A2aPrepared)?;
        }
        match self.job().state.task() {
            Some(_) => Ok(()),
            None => self.conclude(&Outcome::ended(JobEnd::Restored), &AgentIds::default()),
        }
    }

    pub fn has_pending_control(&self) -> bool {
        self.snapshot.controls.iter().any(|control| control.state == ControlState::Pending)
    }

    pub(super) fn close_controls(&mut self) {
        let job = self.id();
        for control in self.snapshot.controls.iter_mut().filter(|control| control.is_open()) {
            let was_sent = control.state == ControlState::A2aPrepared;
            control.state = if was_sent { ControlState::Ambiguous } else { ControlState::Dropped };
            self.effects.push(Effect::SaveControl { job, control: Box::new(control.clone()) });
        }
    }

    fn add_control(&mut self, event: &EventId, arrived_as: Arrival, kind: ControlKind) -> bool {
        let control = Control { event: event.clone(), arrived_as, kind, state: ControlState::Pending };
        let controls = &self.snapshot.controls;
        let mut alike = controls.iter().filter(|other| other.is_cancel() == control.is_cancel());
        let most = if control.is_cancel() { MAX_CANCELS } else { MAX_ANSWERS };
        if alike.clone().count() >= most
            || alike.any(Control::is_open)
            || controls.iter().any(|other| other.event == *event)
        {
            return false;
        }
        // Once encrypted, a job stays so.
        if arrived_as == Arrival::Encrypted && self.job().mention.arrived_as == Arrival::Clear {
            self.snapshot.job.mention.arrived_as = arrived_as;
            self.has_changed = true;
        }
        self.effects.push(Effect::SaveControl { job: self.id(), control: Box::new(control.clone()) });
        self.effects.push(Effect::NudgeJob(self.id()));
        self.snapshot.controls.push(control);
        true
    }

    fn move_control(
        &mut self,
        event: &EventId,
        from: &[ControlState],
        to: ControlState,
    ) -> Result<ControlKind, IllegalTransition> {
        let illegal = IllegalTransition { from: self.job().state.name(), transition: "a second use of a control" };
        let job = self.id();
        let mut controls = self.snapshot.controls.iter_mut();
        let control =
            controls.find(|control| control.event == *event && from.contains(&control.state)).ok_or(illegal)?;
        control.state = to;
        self.effects.push(Effect::SaveControl { job, control: Box::new(control.clone()) });
        Ok(control.kind.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::{Answering::*, *};
    use crate::{
        model::{Timestamp, event::Origin},
        policy::fixtures::*,
    };

    #[test]
    fn only_what_was_written_after_the_open_question_answers_it() {
        // The first question is `$q0`. The open one is `$q1`: it went out at `NOW`, and came back as arrival 10.
        for (quotes, thread, arrival, sent_ms_after, has_come_back, expected) in [
            (Some("$q1"), None, 11, 500, true, Some(ByReply)),
            (Some("$q1"), Some("$root"), 11, 500, true, Some(ByReply)),
            (Some("$q0"), None, 11, 500, true, Some(AnEarlierQuestion)),
            (None, None, 11, 500, true, Some(ByPlace)),
            (None, Some("$root"), 11, 500, true, None),
            (None, None, 9, 5, true, None),
            (None, None, 9, 60_000, true, Some(ByPlace)),
            (None, None, 11, -60_000, true, None),
            (None, None, 11, -5, false, None),
            (None, None, 11, 500, false, Some(ByPlace)),
        ] {
            let mut asking = asking_job();
            asking.messages[1].arrival = has_come_back.then_some(10);
            let sent_at = Timestamp(NOW.0 + sent_ms_after);
            let origin = Origin { sent_at, received_at: NOW + Duration::from_mins(1), ..origin(ASKER) };
            let prompt = Prompt { quotes: quotes.map(id), ..asking.job.turn.prompt.clone().unwrap() };
            let found = answering(&asking, &origin.mention(&id(A), thread.map(id).as_ref()), &prompt, arrival);
            assert_eq!(found, expected, "{quotes:?} {thread:?} {arrival} {sent_ms_after}");
        }
    }
}
