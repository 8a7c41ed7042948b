//! What a seal needs to know about a room, and the room in which a verification runs.

use http::Method;
use ruma::{
    OwnedEventId, OwnedRoomId, OwnedUserId, RoomId, TransactionId, UserId, events::AnyMessageLikeEvent, serde::Raw,
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use sotto_common::{
    homeserver::{Error, bytes, found, json},
    namespace::VERIFICATION_ROOM_KEY,
};

use super::{CLIENT, Homeserver};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Membership {
    Join,
    Invite,
    #[serde(other)]
    Other,
}

pub struct Member {
    pub user: OwnedUserId,
    pub membership: Membership,
    pub event_id: String,
}

impl Homeserver {
    /// The joined and the invited.
    pub async fn members(&self, room: &RoomId) -> Result<Vec<Member>, Error> {
        #[derive(Deserialize)]
        struct Members {
            chunk: Vec<Event>,
        }
        #[derive(Deserialize)]
        struct Event {
            event_id: String,
            state_key: String,
            content: Content,
        }
        #[derive(Deserialize)]
        struct Content {
            membership: Membership,
        }

        let request = self.user_request(Method::GET, CLIENT, &["rooms", room.as_str(), "members"]);
        let Members { chunk } = json(request.query(&[("not_membership", "leave")])).await?;
        let present = chunk.into_iter().filter(|event| event.content.membership != Membership::Other);
        let member = |Event { event_id, state_key, content }| {
            Some(Member { user: UserId::parse(state_key).ok()?, membership: content.membership, event_id })
        };
        Ok(present.filter_map(member).collect())
    }

    /// An encrypted chat of two, in which only the ghost has power.
    pub async fn create_verification_room(&self, user: &UserId) -> Result<OwnedRoomId, Error> {
        #[derive(Deserialize)]
        struct Created {
            room_id: OwnedRoomId,
        }
        let room = json!({
            "preset": "private_chat", "is_direct": true, "invite": [user], "name": "Verification",
            "creation_content": { VERIFICATION_ROOM_KEY: true },
            "initial_state": [{ "type": "m.room.encryption", "content": { "algorithm": "m.megolm.v1.aes-sha2" } }],
        });
        Ok(json::<Created>(self.user_request(Method::POST, CLIENT, &["createRoom"]).json(&room)).await?.room_id)
    }

    pub async fn send_encrypted(&self, room: &RoomId, content: &RawValue) -> Result<OwnedEventId, Error> {
        #[derive(Deserialize)]
        struct Sent {
            event_id: OwnedEventId,
        }
        let transaction = TransactionId::new();
        let path = ["rooms", room.as_str(), "send", "m.room.encrypted", transaction.as_str()];
        Ok(json::<Sent>(self.request(Method::PUT, CLIENT, &path).json(content)).await?.event_id)
    }

    /// Newest first.
    pub async fn latest_events(&self, room: &RoomId) -> Result<Vec<Raw<AnyMessageLikeEvent>>, Error> {
        #[derive(Deserialize)]
        struct Page {
            chunk: Vec<Raw<AnyMessageLikeEvent>>,
        }
        let request = self.user_request(Method::GET, CLIENT, &["rooms", room.as_str(), "messages"]);
        Ok(json::<Page>(request.query(&[("dir", "b"), ("limit", "100")])).await?.chunk)
    }

    pub async fn leave(&self, room: &RoomId) -> Result<(), Error> {
        bytes(self.user_request(Method::POST, CLIENT, &["rooms", room.as_str(), "leave"]).json(&json!({})))
            .await
            .map(drop)
    }

    /// The content of a state event, or null if the room has none.
    pub async fn state(&self, room: &RoomId, event_type: &str) -> Result<Value, Error> {
        let request = self.user_request(Method::GET, CLIENT, &["rooms", room.as_str(), "state", event_type, ""]);
        Ok(found(json(request).await)?.unwrap_or_default())
    }
}
