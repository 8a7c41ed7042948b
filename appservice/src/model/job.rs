//! A job: one prompt for one ghost, from its admission to its one outcome.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};
use uuid::Uuid;

use super::{EventId, Private, RoomId, Timestamp, UserId, agent::Agent, digest, limits::Limits, outgoing::Body};

/// Who asked what of whom, and where the answer goes.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Mention {
    pub matrix_event_id: EventId,
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    pub ghost_mxid: UserId,
    pub thread_root: Option<EventId>,
    pub arrived_as: Arrival,
    pub origin_server_ts: Timestamp,
    pub received_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Arrival {
    Clear,
    Encrypted,
}

impl Mention {
    /// (room, ghost, thread), or outside threads (room, ghost, sender).
    pub fn conversation(&self) -> String {
        digest(&[&self.room_id, &self.ghost_mxid, self.thread_root.as_deref().unwrap_or(&self.sender_mxid)])
    }

    /// The same on every attempt, so that an agent can recognise a request.
    pub fn a2a_message_id(&self) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_URL, digest(&[&self.matrix_event_id, &self.ghost_mxid]).as_bytes())
    }

    /// The checks that are made at admission and again before the call.
    pub fn vet<'a>(&self, agent: Option<&'a Agent>, limits: &Limits, now: Timestamp) -> Result<&'a Agent, JobEnd> {
        match agent {
            None => Err(JobEnd::AgentRemoved),
            Some(agent) if !agent.allows(&self.sender_mxid) => Err(JobEnd::SenderNotAllowed),
            Some(_) if self.origin_server_ts.min(self.received_at) + limits.max_prompt_age < now => Err(JobEnd::Stale),
            Some(agent) => Ok(agent),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub text: Private<String>,
}

/// A job that a worker can advance.
#[derive(Clone, Debug)]
pub struct Job {
    pub mention: Mention,
    pub target_fingerprint: String,
    pub prompt: Prompt,
    pub state: JobState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The agent has certainly not been called.
    Pending,
    /// The agent may have been called.
    Prepared,
    AwaitingTask {
        task_id: String,
        called_at: Timestamp,
    },
}

/// The A2A context that a conversation keeps.
#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Context {
    pub a2a_context_id: String,
    pub began_at: Timestamp,
    pub asker_mxid: Option<UserId>,
}

/// The names that an agent gave to a call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentIds {
    pub context: Option<String>,
    pub task: Option<String>,
}

pub enum Outcome {
    Answer(Vec<Body>),
    /// Told in Sotto's own words.
    Ended(JobEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum JobEnd {
    Answered,
    EmptyAnswer,

    AgentFailed,
    AgentRejected,
    AgentCancelled,
    AuthRequired,
    InputRequired,

    SenderNotAllowed,
    AgentRemoved,
    TargetChanged,
    GhostNotInRoom,
    ClearInEncryptedRoom,
    Stale,
    TooOld,
    BeforeRestore,
    UnknownOriginal,
    RoomCapacity,
    GlobalCapacity,
    SenderRate,
    RoomRate,

    AcknowledgementLost,
    Restored,

    AgentUnreachable,
    CardUnusable,
    AgentRefused,
    ResponseUnreadable,
    ResponseTooLarge,
    TaskLost,
    TaskTimeout,
    ReplyUndeliverable,
}

impl JobEnd {
    /// The job's terminal state, and the `outcome` of its audit record.
    pub fn verdict(self) -> (&'static str, &'static str) {
        use JobEnd::*;
        match self {
            Answered | EmptyAnswer => ("delivered", "ok"),
            AgentFailed | AgentRejected | AuthRequired | InputRequired => ("delivered", "failed"),
            AgentCancelled => ("delivered", "cancelled"),
            SenderNotAllowed | AgentRemoved | TargetChanged | GhostNotInRoom | ClearInEncryptedRoom | Stale
            | TooOld | BeforeRestore | UnknownOriginal | RoomCapacity | GlobalCapacity | SenderRate | RoomRate => {
                ("denied", "denied")
            }
            AcknowledgementLost | Restored => ("ambiguous", "ambiguous"),
            AgentUnreachable | CardUnusable | AgentRefused | ResponseUnreadable | ResponseTooLarge | TaskLost
            | TaskTimeout | ReplyUndeliverable => ("dead", "dead"),
        }
    }
}
