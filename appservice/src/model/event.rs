//! A room event, reduced to what Sotto acts on.

use std::panic::catch_unwind;

use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use sotto_common::namespace::VERIFICATION_ROOM_KEY;

use super::{
    EventId, Private, RoomId, Timestamp, UserId, digest,
    job::{Arrival, Mention},
    message::{Message, Relation},
    outgoing::{CLAIMED_AT_KEY, MARKER_KEY},
};

const MEGOLM: &str = "m.megolm.v1.aes-sha2";
/// Twice the limit of the protocol, for the fields that a homeserver adds.
const MAX_CONTENT_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub struct Event {
    pub id: EventId,
    pub room: RoomId,
    pub sender: UserId,
    pub sent_at: Timestamp,
    /// Over the fields that stay the same when the homeserver renders the event again.
    pub fingerprint: String,
    pub relation: Relation,
    pub body: Body,
    pub stamp: Option<Stamp>,
}

/// What a ghost's event says of the commit that let it be sent.
#[derive(Debug)]
pub struct Stamp {
    pub marker: String,
    pub claimed_at: Timestamp,
    pub sent_at: Timestamp,
}

impl Stamp {
    fn read(content: &Value, sent_at: Timestamp) -> Option<Self> {
        let marker =
            content[MARKER_KEY].as_str().filter(|marker| marker.bytes().all(|byte| byte.is_ascii_graphic()))?;
        Some(Self { marker: marker.into(), claimed_at: Timestamp(content[CLAIMED_AT_KEY].as_i64()?), sent_at })
    }
}

#[derive(Debug)]
pub enum Body {
    Message(Box<Message>),
    /// `None` if it is not Megolm, or names no session.
    Encrypted(Option<Ciphertext>),
    /// A redaction or a ❌, with its target.
    Cancel(EventId),
    /// The room was replaced by this one.
    Upgrade(RoomId),
    Membership {
        user: UserId,
        membership: Membership,
    },
    EncryptionSettings,
    HistorySettings,
    PowerLevels,
    /// The creation of a room that says that it is for comparing emoji.
    VerificationRoom,
    /// A message or a reaction that can invoke nothing: a notice, say, or one that was redacted.
    Inert,
    /// Of no interest, and not recorded.
    Other,
}

#[derive(Clone, Debug)]
pub struct Ciphertext {
    pub session_hash: String,
    /// The whole event, as the sidecar takes it.
    pub json: Private<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Invite {
        is_direct: bool,
    },
    Join,
    Left,
    /// Kicked or banned.
    Removed,
}

#[derive(Deserialize)]
struct Wire<'a> {
    event_id: EventId,
    room_id: RoomId,
    sender: UserId,
    origin_server_ts: Timestamp,
    r#type: String,
    state_key: Option<String>,
    redacts: Option<Value>,
    #[serde(borrow)]
    content: &'a RawValue,
}

/// The event that carried a message.
#[derive(Clone, Debug)]
pub struct Origin {
    pub event: EventId,
    pub room: RoomId,
    pub sender: UserId,
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
    pub arrived_as: Arrival,
}

impl Origin {
    pub fn mention(&self, ghost: &UserId, thread: Option<&EventId>) -> Mention {
        Mention {
            matrix_event_id: self.event.clone(),
            room_id: self.room.clone(),
            sender_mxid: self.sender.clone(),
            ghost_mxid: ghost.clone(),
            thread_root: thread.cloned(),
            arrived_as: self.arrived_as,
            origin_server_ts: self.sent_at,
            received_at: self.received_at,
        }
    }
}

/// The ledger's note that an event has been seen.
#[derive(Clone, Debug, Deserialize)]
pub struct Tombstone {
    pub sender_mxid: UserId,
    pub thread_root: Option<EventId>,
    pub replies_to: Option<EventId>,
    pub replaces: Option<EventId>,
}

/// An earlier event of a thread, once for each ghost that it asked.
#[derive(Clone, Debug, Deserialize)]
pub struct ThreadEvent {
    pub arrival: i64,
    pub sender_mxid: UserId,
    pub ghost_mxid: Option<UserId>,
}

/// An event that a message replies to, or that starts its thread. A prompt has one for each ghost that it asked.
#[derive(Clone, Debug, Deserialize)]
pub struct Antecedent {
    pub sender_mxid: UserId,
    pub ghost_mxid: Option<UserId>,
}

/// A prompt whose job has no outcome yet, or an envelope that may turn out to be one.
#[derive(Clone, Debug, Deserialize)]
pub struct OpenPrompt {
    pub matrix_event_id: EventId,
    pub sender_mxid: UserId,
    pub thread_root: Option<EventId>,
}

pub fn session_hash(session_id: &str) -> String {
    digest(&[session_id])
}

impl Body {
    /// Of a message or a reaction, whether it came in the clear or was decrypted.
    pub fn read(event_type: &str, content: &Value) -> Self {
        let body = match event_type {
            // Anyone's text reaches two parsers here, and a panic in either would stall every room.
            "m.room.message" => catch_unwind(|| Message::read(content)).ok().flatten().map(Box::new).map(Self::Message),
            "m.reaction" => Relation::of(content).crosses_out.map(Self::Cancel),
            _ => None,
        };
        body.unwrap_or(Self::Inert)
    }
}

impl Event {
    /// Whether a client shows it as a message of its own.
    pub fn is_post(&self) -> bool {
        matches!(self.body, Body::Message(_) | Body::Encrypted(_))
            && self.relation.replaces.is_none()
            && !self.relation.is_reaction
    }

    pub fn origin(&self, received_at: Timestamp) -> Origin {
        Origin {
            event: self.id.clone(),
            room: self.room.clone(),
            sender: self.sender.clone(),
            sent_at: self.sent_at,
            received_at,
            arrived_as: if matches!(self.body, Body::Encrypted(_)) { Arrival::Encrypted } else { Arrival::Clear },
        }
    }

    /// `None` if the event is malformed.
    pub fn parse(json: &str) -> Option<Self> {
        let wire: Wire = serde_json::from_str(json).ok()?;
        let content = Some(wire.content.get()).filter(|content| content.len() <= MAX_CONTENT_BYTES)?;
        let content = Value::Object(serde_json::from_str(content).ok()?);
        let relation = Relation::of(&content);
        let body = match (wire.r#type.as_str(), wire.state_key.as_deref()) {
            ("m.room.message", None) => Body::read(&wire.r#type, &content),
            ("m.room.encrypted", None) if content.as_object()?.is_empty() => Body::Inert,
            ("m.room.encrypted", None) => Body::Encrypted(ciphertext(&wire, &content)),
            ("m.reaction", None) => Body::read(&wire.r#type, &content),
            ("m.room.tombstone", Some("")) => Body::Upgrade(content["replacement_room"].as_str()?.parse().ok()?),
            ("m.room.redaction", None) => {
                Body::Cancel(wire.redacts.as_ref().unwrap_or(&content["redacts"]).as_str()?.parse().ok()?)
            }
            ("m.room.member", Some(user)) => {
                let membership = match content["membership"].as_str()? {
                    "invite" => Membership::Invite { is_direct: content["is_direct"] == true },
                    "join" => Membership::Join,
                    _ if *wire.sender == *user => Membership::Left,
                    _ => Membership::Removed,
                };
                Body::Membership { user: user.parse().ok()?, membership }
            }
            ("m.room.encryption", Some("")) => Body::EncryptionSettings,
            ("m.room.history_visibility", Some("")) => Body::HistorySettings,
            ("m.room.power_levels", Some("")) => Body::PowerLevels,
            ("m.room.create", Some("")) if content[VERIFICATION_ROOM_KEY] == true => Body::VerificationRoom,
            _ => Body::Other,
        };
        let Wire { event_id: id, room_id: room, sender, origin_server_ts: sent_at, .. } = wire;
        let fingerprint = digest(&[&id, &room, &sender, &wire.r#type, &sent_at.0.to_string()]);
        Some(Self { id, room, sender, sent_at, fingerprint, relation, body, stamp: Stamp::read(&content, sent_at) })
    }
}

/// Without `unsigned`, whose bundled events the sidecar would decrypt too.
#[derive(Serialize)]
struct Sealed<'a> {
    r#type: &'a str,
    event_id: &'a EventId,
    sender: &'a UserId,
    origin_server_ts: Timestamp,
    content: &'a Value,
}

fn ciphertext(wire: &Wire, content: &Value) -> Option<Ciphertext> {
    let session = content["session_id"].as_str().filter(|_| content["algorithm"] == MEGOLM)?;
    let (Wire { r#type, event_id, sender, .. }, origin_server_ts) = (wire, wire.origin_server_ts);
    let json = serde_json::to_string(&Sealed { r#type, event_id, sender, origin_server_ts, content }).ok()?;
    Some(Ciphertext { session_hash: session_hash(session), json: Private(json) })
}

#[derive(Clone, Debug)]
pub struct Invite {
    pub room: RoomId,
    pub inviter: UserId,
    pub is_direct: bool,
}
