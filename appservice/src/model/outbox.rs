//! A ghost's message, from the commit that decides it to the event that carries it.

use serde::Deserialize;

use super::{
    EventId, RoomId, Timestamp, UserId, digest,
    job::{Arrival, Job},
    outgoing::{Content, EventType, Kind},
    room::MembershipState,
};

/// A message to store. Storing the same one twice changes nothing.
#[derive(Clone, Debug)]
pub struct Draft {
    /// The Matrix transaction ID, and the mark by which the event can be found again.
    pub marker: String,
    pub job_id: Option<i64>,
    pub turn: i64,
    pub room: RoomId,
    pub ghost: UserId,
    pub kind: Kind,
    pub event_type: EventType,
    pub content: Content,
    /// Of the file that has been stored under its marker.
    pub file_bytes: Option<usize>,
    /// Both are now, if `None`.
    pub triggered_at: Option<Timestamp>,
    pub due_at: Option<Timestamp>,
}

impl Draft {
    /// `name` tells it from the turn's other messages of its kind.
    pub fn reply(job: &Job, kind: Kind, name: &str, content: Content) -> Self {
        Self::of_job(job, kind, name, content.replying(&job.mention.matrix_event_id, job.mention.thread_root.as_ref()))
    }

    /// The same, for a further part, which does not quote the prompt again.
    pub fn sequel(job: &Job, kind: Kind, name: &str, content: Content) -> Self {
        Self::of_job(job, kind, name, content.following(&job.mention.matrix_event_id, job.mention.thread_root.as_ref()))
    }

    /// The message for one of an outcome's files.
    pub fn file(job: &Job, place: usize, content: Content, bytes: usize) -> Self {
        Self { file_bytes: Some(bytes), ..Self::sequel(job, Kind::Sequel, &format!("file {place}"), content) }
    }

    /// A message that belongs to no job.
    pub fn announcement(room: &RoomId, ghost: &UserId, kind: Kind, about: &str, content: Content) -> Self {
        Self {
            marker: digest(&[ghost, &kind.to_string(), about]),
            job_id: None,
            turn: 0,
            room: room.clone(),
            ghost: ghost.clone(),
            kind,
            event_type: EventType::Message,
            content,
            file_bytes: None,
            triggered_at: None,
            due_at: None,
        }
    }

    pub fn due(self, due_at: Timestamp) -> Self {
        Self { due_at: Some(due_at), ..self }
    }

    fn of_job(job: &Job, kind: Kind, name: &str, content: Content) -> Self {
        let mention = &job.mention;
        // A job has one outcome, though a restored ledger may have missed some of its turns.
        let named_turn = if matches!(kind, Kind::Outcome | Kind::Sequel) { 0 } else { job.turn.number };
        let about = digest(&[&mention.matrix_event_id, &named_turn.to_string(), name]);
        Self {
            job_id: job.id,
            turn: job.turn.number,
            triggered_at: Some(job.turn.began_at),
            ..Self::announcement(&mention.room_id, &mention.ghost_mxid, kind, &about, content)
        }
    }
}

/// One of a job's messages, without its content.
#[derive(Clone, Debug, Deserialize)]
pub struct StoredMessage {
    pub id: i64,
    pub marker: String,
    pub job_id: i64,
    pub turn: i64,
    pub kind: Kind,
    /// `None` once it has been sent or given up.
    pub due_at: Option<Timestamp>,
    pub first_attempt_at: Option<Timestamp>,
    pub event_id: Option<EventId>,
    /// Its event's place in the order of arrival, once the homeserver has pushed it back.
    pub arrival: Option<i64>,
}

/// A message that is being sent, and all that its sender must know.
#[derive(Debug, Deserialize)]
pub struct Outgoing {
    pub id: i64,
    pub marker: String,
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub kind: Kind,
    pub event_type: EventType,
    pub turn: i64,
    #[serde(rename = "content")]
    pub encrypted_content: String,
    pub file_bytes: Option<usize>,
    pub triggered_at: Timestamp,
    pub created_at: Timestamp,
    claims: i64,
    pub first_attempt_at: Timestamp,
    pinned_device_id: Option<String>,
    restored_at: Timestamp,

    pub device_id: Option<String>,
    pub encrypted_since: Option<Timestamp>,
    pub settings_version: Option<String>,
    pub membership: Option<MembershipState>,
    /// The other member, if the room is a direct chat.
    direct_with: Option<UserId>,

    pub job_id: Option<i64>,
    job_turn: Option<i64>,
    pub prompt_id: Option<EventId>,
    /// It differs from `room_id` once the message has followed an upgrade.
    pub prompt_room: Option<RoomId>,
    pub asker: Option<UserId>,
    pub arrived_as: Option<Arrival>,
    /// Those of the message's turn. All that was ahead of it is settled, so every attempt sees the same.
    pub placeholder: Option<EventId>,
    pub armed: Option<String>,
}

impl Outgoing {
    /// When it may first have been sent, and under which device if that is known.
    pub fn earlier_attempt(&self, connected_at: Timestamp) -> Option<(Timestamp, Option<&str>)> {
        if self.triggered_at < self.restored_at.max(connected_at) {
            // The ledger may have forgotten attempts, in a rollback that has not even been noticed yet.
            return Some((self.triggered_at, None));
        }
        (self.claims > 1).then_some((self.first_attempt_at, self.pinned_device_id.as_deref()))
    }

    /// The turn's placeholder, if this message is an edit of it.
    pub fn replaces(&self) -> Option<&EventId> {
        self.placeholder.as_ref().filter(|_| matches!(self.kind, Kind::Status | Kind::Outcome))
    }

    /// The placeholder, if this is its last edit.
    pub fn ends_placeholder(&self) -> Option<&EventId> {
        self.replaces().filter(|_| self.kind == Kind::Outcome || self.job_turn > Some(self.turn))
    }

    /// The prompt's room, if the message is now for its successor.
    pub fn moved_from(&self) -> Option<&RoomId> {
        self.prompt_room.as_ref().filter(|room| **room != self.room_id)
    }

    /// Its stored content, as it is sent.
    pub fn as_sent(&self, mut content: Content, agent_notifies: bool) -> Content {
        // An edit notifies nobody, so the placeholder has to.
        let is_answer = matches!(self.kind, Kind::Status | Kind::Outcome | Kind::Sequel);
        if is_answer && (agent_notifies || self.direct_with.is_some()) {
            content = content.noticeable();
        }
        match self.replaces() {
            Some(placeholder) => content.replacing(placeholder),
            None if self.moved_from().is_some() => content.without_relation(),
            None => content,
        }
    }
}

/// What became of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    Sent(EventId),
    /// With the homeserver's name for the delayed event.
    Armed(String),
    /// Done, with no event to show for it.
    Done,
    /// Its room has been upgraded to this one, where it is tried next.
    Moved(RoomId),
    /// It may not be shown in the room that it has moved to.
    Withheld,
    /// Its stored content cannot be read.
    Unreadable,
    /// It can never be sent.
    Impossible,
}
