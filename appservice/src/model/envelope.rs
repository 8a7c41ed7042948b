//! An envelope: the content-free record of an encrypted event that has not been opened yet.

use std::{collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};
use sotto_common::backoff::Backoff;
use strum::{Display, IntoStaticStr};

use super::{EventId, RoomId, Timestamp, UserId, event::Origin, job::Arrival};

/// How long a keyless envelope may hold back its sender's later ones.
const HOLD: Duration = Duration::from_secs(2);
/// The sidecar announces a key that lands. This timer is only the backstop.
const BACKSTOP: Backoff = Backoff::millis(15_000, 120_000);
/// Outlasts the backstop, so that the sidecar watches from one attempt to the next.
pub const WATCH_FOR: Duration = Duration::from_secs(150);
const MAX_ATTEMPTS: i64 = 1_000;

const EPISODE_QUIET: Duration = Duration::from_hours(1);
const EPISODE_LONGEST: Duration = Duration::from_hours(24);

/// One in the state `awaiting_key`.
#[derive(Clone, Debug, Deserialize)]
pub struct Envelope {
    pub matrix_event_id: EventId,
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    pub origin_server_ts: Timestamp,
    pub intake_fingerprint: String,
    pub session_hash: String,
    pub received_at: Timestamp,
    pub deadline: Timestamp,
    pub attempts: i64,
    pub next_attempt_at: Timestamp,
    /// Set once some of its targets have been admitted, so that a later attempt is no replay.
    pub index_recorded_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    End(EnvelopeEnd),
    /// The key was missing after a completed sync.
    AwaitKey,
    /// A stopped ghost or another homeserver is in the way, which expires nothing.
    AwaitRepair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EnvelopeEnd {
    Opened,
    Cancelled,
    NoGhostInRoom,
    NoAgentInRoom,
    KeyNeverArrived,
    RoomCapacity,
    GlobalCapacity,
    SenderKeylessShare,
    TooOld,
    NoSidecar,
    UnsupportedEncryption,
    Undecryptable,
    EventGone,
    SenderMismatch,
    UnknownDevice,
    UntrustedDevice,
    RestoredKey,
    Replay,
}

impl EnvelopeEnd {
    pub fn state(self) -> &'static str {
        match self {
            Self::Opened | Self::Cancelled | Self::NoGhostInRoom | Self::NoAgentInRoom => "derived",
            Self::KeyNeverArrived => "expired",
            _ => "denied",
        }
    }

    /// The one end that stands for all that a room is told of in the same words.
    pub fn cause(self) -> Self {
        match self {
            Self::SenderKeylessShare => Self::KeyNeverArrived,
            Self::GlobalCapacity => Self::RoomCapacity,
            Self::SenderMismatch => Self::UnknownDevice,
            Self::EventGone => Self::TooOld,
            Self::UnsupportedEncryption => Self::Undecryptable,
            end => end,
        }
    }

    /// Whether a mention may have gone unanswered.
    pub fn is_loss(self) -> bool {
        self.state() != "derived"
    }
}

impl Envelope {
    pub fn origin(&self) -> Origin {
        Origin {
            event: self.matrix_event_id.clone(),
            room: self.room_id.clone(),
            sender: self.sender_mxid.clone(),
            sent_at: self.origin_server_ts,
            received_at: self.received_at,
            arrived_as: Arrival::Encrypted,
        }
    }

    /// The attempt count and the next attempt's time, after one that did not end it.
    pub fn after_attempt(&self, now: Timestamp) -> (i64, Timestamp) {
        let backstop = now + BACKSTOP.delay(self.attempts as u32);
        let next = if now < self.deadline { backstop.min(self.deadline) } else { backstop };
        ((self.attempts + 1).min(MAX_ATTEMPTS), next)
    }
}

/// Tracks, through one room's envelopes in arrival order, which senders are held back and until when.
#[derive(Default)]
pub struct Holds(HashMap<UserId, Timestamp>);

impl Holds {
    pub fn still_waiting(&mut self, envelope: &Envelope) {
        self.0.insert(envelope.sender_mxid.clone(), envelope.received_at + HOLD);
    }

    pub fn due_at(&self, envelope: &Envelope) -> Timestamp {
        let held_until = self.0.get(&envelope.sender_mxid).filter(|_| envelope.attempts == 0);
        held_until.map_or(envelope.next_attempt_at, |until| envelope.next_attempt_at.max(*until))
    }
}

/// Of one room's envelopes in arrival order: those to try now, and when the first of the rest is due.
pub fn due(waiting: Vec<Envelope>, most: usize, now: Timestamp) -> (Vec<Envelope>, Option<Timestamp>) {
    let (mut holds, mut batch, mut later) = (Holds::default(), Vec::new(), Vec::new());
    for envelope in waiting {
        let due_at = holds.due_at(&envelope);
        if due_at <= now && batch.len() < most {
            batch.push(envelope);
            continue;
        }
        later.push(due_at);
        if envelope.attempts > 0 {
            holds.still_waiting(&envelope);
        }
    }
    (batch, later.into_iter().min())
}

/// A run of envelopes that one room has lost for one cause, which gets one notice.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Episode {
    pub cause: EnvelopeEnd,
    pub began_at: Timestamp,
    pub last_at: Timestamp,
}

impl Episode {
    pub fn is_open(self, now: Timestamp) -> bool {
        now < self.last_at + EPISODE_QUIET && now < self.began_at + EPISODE_LONGEST
    }
}
