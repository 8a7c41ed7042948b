//! What a seal needs to know about a room.

use http::Method;
use ruma::{OwnedUserId, RoomId, UserId};
use serde::Deserialize;
use serde_json::Value;
use sotto_common::homeserver::{Error, found, json};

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

    /// The content of a state event, or null if the room has none.
    pub async fn state(&self, room: &RoomId, event_type: &str) -> Result<Value, Error> {
        let request = self.request(Method::GET, CLIENT, &["rooms", room.as_str(), "state", event_type, ""]);
        Ok(found(json(request).await)?.unwrap_or_default())
    }
}
