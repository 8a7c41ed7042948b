//! A job's states, each with its data, and the one function that moves between them.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::{AgentIds, JobEnd};
use crate::model::{EventId, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The agent has certainly not been called.
    Pending,
    /// The agent may have been called.
    Prepared {
        called_at: Timestamp,
    },
    AwaitingTask(KnownTask),
    AwaitingInput {
        task: KnownTask,
        asked_at: Timestamp,
        question_sent_at: Option<Timestamp>,
    },
    /// The outcome is in the outbox.
    ReplyPending(Conclusion),
    Ended(Conclusion, Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownTask {
    pub id: String,
    pub context: Option<String>,
    /// When its clock started. It is moved forward by each wait for input, which does not count against the task.
    pub called_at: Timestamp,
    /// The agent's name for the question that was last put to the asker.
    pub question_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conclusion {
    pub end: JobEnd,
    /// The state in which it was decided.
    pub stage: StateName,
    pub called_at: Option<Timestamp>,
    pub ids: AgentIds,
    /// The event that shows the outcome.
    pub reply: Option<EventId>,
}

/// As the ledger, the audit records and the commands spell them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum StateName {
    /// No state: the stage at which a job is refused before it has one.
    Admission,
    Pending,
    A2aPrepared,
    AwaitingTask,
    AwaitingInput,
    ReplyPending,
    Delivered,
    Denied,
    Ambiguous,
    Dead,
}

#[derive(Clone, Debug, IntoStaticStr)]
pub enum Transition {
    Refuse(JobEnd),
    Prepare,
    /// No byte of the call was sent.
    CallNeverLeft,
    Accept {
        task: String,
        context: Option<String>,
    },
    Ask {
        question_id: String,
    },
    QuestionSent,
    Answer,
    /// No byte of the answer was sent.
    AnswerNeverLeft,
    Conclude(JobEnd, AgentIds),
    Replied(EventId),
    /// The stored outcome cannot be read.
    LoseReply,
    /// Nothing is left to send.
    End {
        was_posted_whole: bool,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{transition}` is not possible for a job that is {from}")]
pub struct IllegalTransition {
    pub from: StateName,
    pub transition: &'static str,
}

impl JobState {
    pub fn after(self, transition: Transition, now: Timestamp) -> Result<Self, IllegalTransition> {
        let from = self.name();
        let illegal = IllegalTransition { from, transition: (&transition).into() };
        Ok(match (self, transition) {
            (Self::Pending, Transition::Refuse(end)) => {
                let ids = AgentIds::default();
                Self::Ended(Conclusion { end, stage: StateName::Admission, called_at: None, ids, reply: None }, now)
            }
            (Self::Pending, Transition::Prepare) => Self::Prepared { called_at: now },
            (Self::Prepared { .. }, Transition::CallNeverLeft) => Self::Pending,
            (Self::Prepared { called_at }, Transition::Accept { task, context }) => {
                Self::AwaitingTask(KnownTask { id: task, context, called_at, question_id: None })
            }
            (Self::AwaitingTask(task), Transition::Ask { question_id }) => {
                let task = KnownTask { question_id: Some(question_id), ..task };
                Self::AwaitingInput { task, asked_at: now, question_sent_at: None }
            }
            (Self::AwaitingInput { task, asked_at, .. }, Transition::QuestionSent) => {
                Self::AwaitingInput { task, asked_at, question_sent_at: Some(now) }
            }
            (Self::AwaitingInput { task, asked_at, .. }, Transition::Answer) => {
                Self::AwaitingTask(KnownTask { called_at: task.called_at + now.since(asked_at), ..task })
            }
            (Self::AwaitingTask(task), Transition::AnswerNeverLeft) => {
                Self::AwaitingInput { task, asked_at: now, question_sent_at: Some(now) }
            }
            (state, Transition::Conclude(end, heard)) if state.is_open() => {
                let known = state.ids();
                let ids = AgentIds { task: known.task.or(heard.task), context: known.context.or(heard.context) };
                Self::ReplyPending(Conclusion { end, stage: from, called_at: state.called_at(), ids, reply: None })
            }
            (Self::ReplyPending(conclusion), Transition::Replied(event)) => {
                Self::ReplyPending(Conclusion { reply: conclusion.reply.or(Some(event)), ..conclusion })
            }
            (Self::ReplyPending(conclusion), Transition::LoseReply) => {
                Self::ReplyPending(Conclusion { end: JobEnd::ContentLost, ..conclusion })
            }
            (Self::ReplyPending(mut conclusion), Transition::End { was_posted_whole }) => {
                // An unknown outcome or a refusal matters more to the operator than the lost notice of it.
                if !was_posted_whole && conclusion.end.state() == StateName::Delivered {
                    conclusion.end = JobEnd::ReplyUndeliverable;
                }
                if matches!(conclusion.end, JobEnd::Answered | JobEnd::ReplyUndeliverable) {
                    conclusion.stage = StateName::ReplyPending;
                }
                Self::Ended(conclusion, now)
            }
            _ => return Err(illegal),
        })
    }

    pub fn name(&self) -> StateName {
        match self {
            Self::Pending => StateName::Pending,
            Self::Prepared { .. } => StateName::A2aPrepared,
            Self::AwaitingTask(_) => StateName::AwaitingTask,
            Self::AwaitingInput { .. } => StateName::AwaitingInput,
            Self::ReplyPending(_) => StateName::ReplyPending,
            Self::Ended(conclusion, _) => conclusion.end.state(),
        }
    }

    /// Whether its outcome has yet to be decided.
    pub fn is_open(&self) -> bool {
        self.conclusion().is_none()
    }

    pub fn task(&self) -> Option<&KnownTask> {
        match self {
            Self::AwaitingTask(task) | Self::AwaitingInput { task, .. } => Some(task),
            _ => None,
        }
    }

    pub fn conclusion(&self) -> Option<&Conclusion> {
        match self {
            Self::ReplyPending(conclusion) | Self::Ended(conclusion, _) => Some(conclusion),
            _ => None,
        }
    }

    /// `None` if the prompt has certainly not reached the agent.
    pub fn called_at(&self) -> Option<Timestamp> {
        match self {
            Self::Pending => None,
            Self::Prepared { called_at } => Some(*called_at),
            Self::AwaitingTask(task) | Self::AwaitingInput { task, .. } => Some(task.called_at),
            Self::ReplyPending(conclusion) | Self::Ended(conclusion, _) => conclusion.called_at,
        }
    }

    pub fn ids(&self) -> AgentIds {
        let of_task = self.task().map(|task| AgentIds { task: Some(task.id.clone()), context: task.context.clone() });
        of_task.or(self.conclusion().map(|conclusion| conclusion.ids.clone())).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::{Transition::*, *};

    fn walk(transitions: &[Transition]) -> Result<JobState, IllegalTransition> {
        let mut timed = transitions.iter().cloned().zip((1_000..).step_by(1_000).map(Timestamp));
        timed.try_fold(JobState::Pending, |state, (transition, now)| state.after(transition, now))
    }

    fn accept() -> Transition {
        Accept { task: "t".into(), context: None }
    }

    #[test]
    fn a_call_is_prepared_again_only_if_it_never_left() {
        let conclude = Conclude(JobEnd::Answered, AgentIds::default());
        assert!(walk(&[Prepare, CallNeverLeft, Prepare]).is_ok());
        for (before, from) in [
            (vec![Prepare], StateName::A2aPrepared),
            (vec![Prepare, accept()], StateName::AwaitingTask),
            (vec![conclude.clone()], StateName::ReplyPending),
            (vec![Refuse(JobEnd::Stale)], StateName::Denied),
        ] {
            assert_eq!(walk(&[before, vec![Prepare]].concat()), Err(IllegalTransition { from, transition: "Prepare" }));
        }
        assert!(walk(&[Prepare, accept(), CallNeverLeft]).is_err() && walk(&[conclude.clone(), conclude]).is_err());
    }

    #[test]
    fn a_wait_for_input_does_not_count_against_the_task() {
        let state = walk(&[Prepare, accept(), Ask { question_id: "q".into() }, QuestionSent, Answer]).unwrap();
        assert_eq!(state.called_at(), Some(Timestamp(3_000)));
    }

    #[test]
    fn a_reply_that_is_not_posted_outranks_only_a_delivery() {
        for (decided, was_posted_whole, ended) in [
            (JobEnd::Answered, true, (JobEnd::Answered, StateName::ReplyPending)),
            (JobEnd::Answered, false, (JobEnd::ReplyUndeliverable, StateName::ReplyPending)),
            (JobEnd::AgentFailed, true, (JobEnd::AgentFailed, StateName::A2aPrepared)),
            (JobEnd::AcknowledgementLost, false, (JobEnd::AcknowledgementLost, StateName::A2aPrepared)),
        ] {
            let state = walk(&[Prepare, Conclude(decided, AgentIds::default()), End { was_posted_whole }]).unwrap();
            assert_eq!(state.conclusion().map(|conclusion| (conclusion.end, conclusion.stage)), Some(ended));
        }
    }
}
