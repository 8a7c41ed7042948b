//! A job: one prompt for one ghost, from its admission to its one outcome.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};
use uuid::Uuid;

use super::{
    EventId, RoomId, Timestamp, UserId,
    agent::Agent,
    catalogue, digest,
    file::{File, FileProblem},
    limits::Limits,
    message::Said,
    outgoing::Body,
    placeholder::Placeholder,
    transcript::Fingerprint,
};

/// Who asked what of whom, and where the answer goes.
#[derive(Clone, Debug, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
#[serde(rename_all = "snake_case")]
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

    /// For the prompt or a later answer in `event`. The same on every attempt, so that an agent can recognise it.
    pub fn a2a_message_id(&self, event: &EventId) -> Uuid {
        Uuid::new_v5(&Uuid::NAMESPACE_URL, digest(&[event, &self.ghost_mxid]).as_bytes())
    }

    /// The checks that are made at admission and again before the call.
    pub fn vet<'a>(&self, agent: Option<&'a Agent>, limits: &Limits, now: Timestamp) -> Result<&'a Agent, JobEnd> {
        let agent = agent.ok_or(JobEnd::AgentRemoved)?;
        agent.policy.takes(&self.sender_mxid, &self.room_id, self.arrived_as)?;
        let is_stale = self.origin_server_ts.min(self.received_at) + limits.max_prompt_age < now;
        if is_stale { Err(JobEnd::Stale) } else { Ok(agent) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    #[serde(flatten)]
    pub said: Said,
    /// The message that it replies to, which is fetched for the call and never stored.
    pub quotes: Option<EventId>,
    /// It names no ghost, and counts only because the room is a chat of two.
    pub is_direct: bool,
}

/// A job that a worker can advance.
#[derive(Clone, Debug)]
pub struct Job {
    pub mention: Mention,
    pub target_fingerprint: String,
    pub prompt: Prompt,
    pub state: JobState,
    pub turn_began_at: Timestamp,
    pub placeholder: Placeholder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The agent has certainly not been called.
    Pending,
    /// The agent may have been called.
    Prepared,
    AwaitingTask(KnownTask),
    AwaitingInput(KnownTask),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownTask {
    pub id: String,
    pub context: Option<String>,
    /// When its clock started, not counting the waits for input.
    pub called_at: Timestamp,
    /// The question that was last put to the asker.
    pub question_id: Option<String>,
}

/// Something that a job's agent is to be told, at most once.
#[derive(Clone, Debug)]
pub struct Control {
    pub id: i64,
    pub event: EventId,
    pub arrived_as: Arrival,
    /// An earlier worker may have sent it.
    pub was_prepared: bool,
    /// The asker's answer to a question, or `None` for a cancel.
    pub answer: Option<Prompt>,
}

/// The A2A context that a conversation keeps.
#[derive(Clone, Debug, Deserialize)]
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

/// How a job ends, and what its room is shown: at least one body, and then the files.
pub struct Outcome {
    pub end: JobEnd,
    pub bodies: Vec<Body>,
    pub files: Vec<File>,
}

impl Outcome {
    /// Told in Sotto's own words alone.
    pub fn ended(end: JobEnd) -> Self {
        Self { end, bodies: vec![Body::plain(catalogue::job_ended(end))], files: Vec::new() }
    }
}

/// How a turn ends when the agent needs more from the asker.
pub struct Question {
    /// The agent's own name for it.
    pub id: String,
    /// What the agent said before it asked.
    pub preamble: Vec<Body>,
    pub bodies: Vec<Body>,
    pub shown: Vec<Fingerprint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobEnd {
    Answered,
    EmptyAnswer,

    AgentFailed,
    AgentRejected,
    Cancelled,
    AuthRequired,
    InputTimeout,

    SenderNotAllowed,
    RoomNotAllowed,
    EncryptionRequired,
    EncryptionRefused,
    BudgetSpent,
    Quarantined,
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
    FollowUpCap,
    NotDirect,
    FileTooLarge,
    FileType,
    FileUnavailable,
    FileDamaged,

    AcknowledgementLost,
    Restored,

    AgentUnreachable,
    CardUnusable,
    CredentialsRefused,
    WrongAddress,
    AgentRedirected,
    AgentRateLimited,
    ExtensionRequired,
    ContentRefused,
    AgentRefused,
    ResponseUnreadable,
    ResponseTooLarge,
    TaskLost,
    TaskTimeout,
    ReplyUndeliverable,
}

impl From<FileProblem> for JobEnd {
    fn from(problem: FileProblem) -> Self {
        match problem {
            FileProblem::TooLarge => Self::FileTooLarge,
            FileProblem::Type => Self::FileType,
        }
    }
}

impl JobEnd {
    /// Whether another message could succeed where this one failed.
    pub fn faults_the_message(self) -> bool {
        use JobEnd::*;
        matches!(self, NotDirect | ClearInEncryptedRoom | FileTooLarge | FileType | FileUnavailable | FileDamaged)
    }

    /// The job's terminal state, and the `outcome` of its audit record.
    pub fn verdict(self) -> (&'static str, &'static str) {
        use JobEnd::*;
        match self {
            Answered | EmptyAnswer => ("delivered", "ok"),
            AgentFailed | AgentRejected | AuthRequired => ("delivered", "failed"),
            Cancelled | InputTimeout => ("delivered", "cancelled"),
            SenderNotAllowed | RoomNotAllowed | EncryptionRequired | EncryptionRefused | BudgetSpent | Quarantined
            | AgentRemoved | TargetChanged | GhostNotInRoom | ClearInEncryptedRoom | Stale | TooOld | BeforeRestore
            | UnknownOriginal | RoomCapacity | GlobalCapacity | SenderRate | RoomRate | FollowUpCap | NotDirect
            | FileTooLarge | FileType | FileUnavailable | FileDamaged => ("denied", "denied"),
            AcknowledgementLost | Restored => ("ambiguous", "ambiguous"),
            AgentUnreachable | CardUnusable | CredentialsRefused | WrongAddress | AgentRedirected
            | AgentRateLimited | ExtensionRequired | ContentRefused | AgentRefused | ResponseUnreadable
            | ResponseTooLarge | TaskLost | TaskTimeout | ReplyUndeliverable => ("dead", "dead"),
        }
    }
}
