//! What a seal needs to know about a room, and the room in which a verification runs.

use http::Method;
use ruma::{
    OwnedEventId, OwnedRoomId, OwnedUserId, RoomId, TransactionId, UserId,
    events::{AnyMessageLikeEvent, MessageLikeEventContent},
    serde::Raw,
};
use serde::Deserialize;
use serde_json::{Value, json};
use sotto_common::homeserver::{Error, bytes, found, json};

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

        let request = self.request(Method::GET, CLIENT, &["rooms", room.as_str(), "members"]);
        let Members { chunk } = json(request.query(&[("not_membership", "leave")])).await?;
        let present = chunk.into_iter().filter(|event| event.content.membership != Membership::Other);
        let member = |Event { event_id, state_key, content }| {
            Some(Member { user: UserId::parse(state_key).ok()?, membership: content.membership, event_id })
        };
        Ok(present.filter_map(member).collect())
    }

    /// A chat of two, in which only the ghost has power.
    pub async fn create_chat(&self, user: &UserId) -> Result<OwnedRoomId, Error> {
        #[derive(Deserialize)]
        struct Created {
            room_id: OwnedRoomId,
        }
        let room = json!({ "preset": "private_chat", "is_direct": true, "invite": [user], "name": "Verification" });
        Ok(json::<Created>(self.request(Method::POST, CLIENT, &["createRoom"]).json(&room)).await?.room_id)
    }

    pub async fn send(&self, room: &RoomId, content: &impl MessageLikeEventContent) -> Result<OwnedEventId, Error> {
        #[derive(Deserialize)]
        struct Sent {
            event_id: OwnedEventId,
        }
        let (event_type, transaction) = (content.event_type().to_string(), TransactionId::new());
        let request =
            self.request(Method::PUT, CLIENT, &["rooms", room.as_str(), "send", &event_type, transaction.as_str()]);
        Ok(json::<Sent>(request.json(content)).await?.event_id)
    }

    /// The next events of the room, from its start if there is no cursor, and the cursor after them.
    pub async fn events_after(
        &self,
        room: &RoomId,
        cursor: Option<&str>,
    ) -> Result<(Vec<AnyMessageLikeEvent>, Option<String>), Error> {
        #[derive(Deserialize)]
        struct Page {
            chunk: Vec<Raw<AnyMessageLikeEvent>>,
            end: Option<String>,
        }
        let request = self.request(Method::GET, CLIENT, &["rooms", room.as_str(), "messages"]);
        let Page { chunk, end } =
            json(request.query(&[("dir", Some("f")), ("limit", Some("100")), ("from", cursor)])).await?;
        Ok((chunk.iter().filter_map(|event| event.deserialize().ok()).collect(), end))
    }

    pub async fn leave(&self, room: &RoomId) -> Result<(), Error> {
        bytes(self.request(Method::POST, CLIENT, &["rooms", room.as_str(), "leave"]).json(&json!({}))).await.map(drop)
    }

    /// The content of a state event, or null if the room has none.
    pub async fn state(&self, room: &RoomId, event_type: &str) -> Result<Value, Error> {
        let request = self.request(Method::GET, CLIENT, &["rooms", room.as_str(), "state", event_type, ""]);
        Ok(found(json(request).await)?.unwrap_or_default())
    }
}
