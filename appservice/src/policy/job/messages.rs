//! What the fate of a message means for its job.

use super::{JobPlan, Planned};
use crate::{
    model::{
        catalogue,
        effect::Effect,
        job::{AgentIds, IllegalTransition, JobEnd, JobState, Mention, Outcome, Transition},
        outbox::{Delivery, Outgoing},
        outgoing::{Content, Kind},
    },
    policy::delivery::withheld_notice,
};

impl JobPlan<'_> {
    pub fn settle(&mut self, message: &Outgoing, delivery: Delivery) -> Planned {
        if let Some(content) = self.notice_in_place_of(message, &delivery)? {
            let (marker, ghost) = (message.marker.clone(), message.ghost_mxid.clone());
            self.effects.push(Effect::Rewrite { marker, ghost, content, due_at: self.now });
            return Ok(());
        }
        self.effects.push(Effect::Settle { id: message.id, delivery: delivery.clone() });
        if delivery == Delivery::Unreadable && message.kind == Kind::Question && self.job().state.is_open() {
            return self.conclude(&Outcome::ended(JobEnd::ContentLost), &AgentIds::default());
        }
        let event = match delivery {
            Delivery::Moved(_) => return Ok(()),
            Delivery::Withheld => {
                self.effects.extend(withheld_notice(message).map(Effect::from));
                None
            }
            Delivery::Sent(event) => Some(event),
            Delivery::Armed(_) | Delivery::Done | Delivery::Unreadable | Delivery::Impossible => None,
        };
        for stored in self.snapshot.messages.iter_mut().filter(|stored| stored.id == message.id) {
            stored.due_at = None;
            stored.event_id.clone_from(&event);
        }
        let job = self.job();
        match (message.kind, event, &job.state) {
            (Kind::Status, Some(_), state) if state.is_open() && message.turn == job.turn.number => self.add_extras(),
            (Kind::Question, _, JobState::AwaitingInput { .. }) => self.advance(Transition::QuestionSent)?,
            (Kind::Outcome, Some(event), _) => {
                self.advance(Transition::Replied(message.replaces().cloned().unwrap_or(event)))?;
            }
            (Kind::Disarm, ..) => self.effects.push(Effect::Disarmed { job: self.id(), turn: message.turn }),
            _ => {}
        }
        self.end_if_all_is_said()
    }

    /// What the asker is told when a part of the outcome cannot be posted. A lost outcome is told of once.
    fn notice_in_place_of(
        &mut self,
        message: &Outgoing,
        delivery: &Delivery,
    ) -> Result<Option<Content>, IllegalTransition> {
        let Mention { matrix_event_id: prompt, thread_root: thread, .. } = self.job().mention.clone();
        let is_outcome = matches!(message.kind, Kind::Outcome | Kind::Sequel);
        let is_first_loss = self.job().state.conclusion().is_some_and(|concluded| concluded.end != JobEnd::ContentLost);
        Ok(match delivery {
            Delivery::Impossible if message.file_bytes.is_some() => {
                Some(Content::words(catalogue::FILE_UNDELIVERABLE).following(&prompt, thread.as_ref()))
            }
            Delivery::Unreadable if is_outcome && is_first_loss => {
                self.advance(Transition::LoseReply)?;
                Some(Content::words(catalogue::job_ended(JobEnd::ContentLost)).replying(&prompt, thread.as_ref()))
            }
            _ => None,
        })
    }

    /// Gives up what has not been sent of the outcome. Returns whether the job had one to post.
    pub fn drop_reply(&mut self) -> Result<bool, IllegalTransition> {
        if !matches!(self.job().state, JobState::ReplyPending(_)) {
            return Ok(false);
        }
        for message in self.snapshot.messages.iter_mut().filter(|message| !message.kind.is_extra()) {
            if message.due_at.take().is_some() {
                self.effects.push(Effect::Settle { id: message.id, delivery: Delivery::Impossible });
            }
        }
        self.end_if_all_is_said()?;
        Ok(true)
    }

    fn end_if_all_is_said(&mut self) -> Planned {
        let mut messages = self.snapshot.messages.iter().filter(|message| !message.kind.is_extra());
        if !matches!(self.job().state, JobState::ReplyPending(_))
            || messages.clone().any(|message| message.due_at.is_some())
        {
            return Ok(());
        }
        let is_whole =
            messages.all(|message| message.event_id.is_some() || !matches!(message.kind, Kind::Outcome | Kind::Sequel));
        self.end(is_whole)
    }
}
