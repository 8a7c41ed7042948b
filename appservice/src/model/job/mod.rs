//! A job: one prompt for one ghost, from its admission to its one outcome.

mod control;
mod end;
mod state;

pub use control::{Control, ControlKind, ControlState};
pub use end::{AuditOutcome, JobEnd};
use serde::{Deserialize, Serialize};
pub use state::{Conclusion, IllegalTransition, JobState, KnownTask, StateName, Transition};
use strum::Display;
use uuid::Uuid;

use super::{
    EventId, RoomId, Timestamp, UserId, catalogue, digest, event::Origin, file::File, history::Tally, message::Said,
    outbox::StoredMessage, outgoing::Body, placeholder::Placeholder, transcript::Fingerprint,
};

/// Who asked what of whom, and where the answer goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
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

    pub fn origin(&self) -> Origin {
        Origin {
            event: self.matrix_event_id.clone(),
            room: self.room_id.clone(),
            sender: self.sender_mxid.clone(),
            sent_at: self.origin_server_ts,
            received_at: self.received_at,
            arrived_as: self.arrived_as,
        }
    }

    /// When it was written, by whichever of the two clocks says earlier.
    pub fn written_at(&self) -> Timestamp {
        self.origin_server_ts.min(self.received_at)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Prompt {
    #[serde(flatten)]
    pub said: Said,
    /// The message that it replies to, which is fetched for the call and never stored.
    pub quotes: Option<EventId>,
    /// It names no ghost, and counts only because the room is a chat of two.
    pub is_direct: bool,
    /// How many of the latest messages it asks to have shown.
    #[serde(default)]
    pub recap: Option<usize>,
}

impl Prompt {
    pub fn is_only_files(&self) -> bool {
        self.said.text.0.is_empty() && !self.said.attachments.is_empty() && self.recap.is_none()
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    /// `None` until it has been stored.
    pub id: Option<i64>,
    pub mention: Mention,
    pub target_fingerprint: String,
    pub agent_version: Option<String>,
    pub history: Tally,
    pub state: JobState,
    pub turn: Turn,
}

/// From a prompt or an answer to the agent's next question or the outcome. It has at most one placeholder.
#[derive(Clone, Debug)]
pub struct Turn {
    pub number: i64,
    pub began_at: Timestamp,
    /// `None` once the job has its outcome, or if the stored one cannot be read.
    pub prompt: Option<Prompt>,
    pub placeholder: Placeholder,
}

/// A job with all that belongs to it, as one transaction has read it.
#[derive(Clone, Debug)]
pub struct JobSnapshot {
    pub job: Job,
    pub controls: Vec<Control>,
    /// In the order in which they go out.
    pub messages: Vec<StoredMessage>,
}

/// The A2A context that a conversation keeps.
#[derive(Clone, Debug, Deserialize)]
pub struct Context {
    pub a2a_context_id: String,
    /// When the oldest message was written that the agent has been shown in it.
    pub began_at: Timestamp,
    pub asker_mxid: Option<UserId>,
}

/// The last turn of a conversation that ran, or the `!forget` since.
#[derive(Clone, Debug, Default)]
pub struct LastTurn {
    pub prompt: Option<EventId>,
    pub at: Timestamp,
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
