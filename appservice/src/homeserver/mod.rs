//! The homeserver's client API, called as a ghost.

mod timeline;

use std::collections::HashSet;

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};
pub use sotto_common::homeserver::Error;
use sotto_common::homeserver::{Transport, bytes, found, json};

use crate::model::{EventId, RoomId, UserId};

const CLIENT: &str = "client/v3";

pub type Result<T> = std::result::Result<T, Error>;

pub struct Homeserver {
    transport: Transport,
    appservice_id: String,
}

/// One ghost in one room.
#[derive(Clone, Copy)]
pub struct Room<'a> {
    homeserver: &'a Homeserver,
    ghost: &'a UserId,
    id: &'a RoomId,
}

impl Homeserver {
    pub fn new(transport: Transport, appservice_id: String) -> Self {
        Self { transport, appservice_id }
    }

    pub fn room<'a>(&'a self, id: &'a RoomId, ghost: &'a UserId) -> Room<'a> {
        Room { homeserver: self, ghost, id }
    }

    pub async fn probe(&self) -> Result<()> {
        bytes(self.transport.request(Method::GET, "client", &["versions"])).await.map(drop)
    }

    /// Ends the homeserver's backoff towards this appservice.
    pub async fn ping(&self) -> Result<()> {
        let request = self.transport.request(Method::POST, "client/v1", &["appservice", &self.appservice_id, "ping"]);
        bytes(request.json(&json!({}))).await.map(drop)
    }

    /// Creates the user, with no login and no device. It is fine if the user exists.
    pub async fn register(&self, ghost: &UserId) -> Result<()> {
        let body =
            json!({ "type": "m.login.application_service", "username": ghost.localpart(), "inhibit_login": true });
        match bytes(self.transport.request(Method::POST, CLIENT, &["register"]).json(&body)).await {
            Err(error) if !error.is("M_USER_IN_USE") => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn joined_rooms(&self, ghost: &UserId) -> Result<HashSet<RoomId>> {
        #[derive(Deserialize)]
        struct Joined {
            joined_rooms: HashSet<RoomId>,
        }
        Ok(json::<Joined>(self.request(ghost, Method::GET, CLIENT, &["joined_rooms"])).await?.joined_rooms)
    }

    /// The rooms that the ghost is invited to, each with its inviter.
    pub async fn invites(&self, ghost: &UserId) -> Result<Vec<(RoomId, UserId)>> {
        let nothing = json!({ "not_types": ["*"] });
        // Sliding sync would need a device. The made-up room keeps an earlier response from being served again.
        let rooms = json!({
            "timeline": nothing, "state": nothing, "ephemeral": nothing, "account_data": nothing,
            "not_rooms": [format!("!{}:invalid", rand::random::<u64>())],
        });
        let filter = json!({ "room": rooms, "presence": nothing, "account_data": nothing }).to_string();
        let request = self.request(ghost, Method::GET, CLIENT, &["sync"]);
        let synced: Value = json(request.query(&[("filter", &*filter), ("set_presence", "offline")])).await?;
        let invite = |(room, state): (&String, &Value)| {
            // The last is the homeserver's own copy of the invite. The inviter's server wrote those before it.
            let invite =
                state["invite_state"]["events"].as_array()?.last().filter(|last| last["state_key"] == **ghost)?;
            Some((room.parse().ok()?, invite["sender"].as_str()?.parse().ok()?))
        };
        Ok(synced["rooms"]["invite"].as_object().into_iter().flatten().filter_map(invite).collect())
    }

    fn request(&self, ghost: &UserId, method: Method, api: &str, path: &[&str]) -> RequestBuilder {
        self.transport.request(method, api, path).query(&[("user_id", ghost)])
    }
}

impl Room<'_> {
    pub async fn join(self, via: &str) -> Result<()> {
        let request = self.homeserver.request(self.ghost, Method::POST, CLIENT, &["join", self.id]);
        bytes(request.query(&[("via", via)]).json(&json!({}))).await.map(drop)
    }

    pub async fn leave(self, reason: &str) -> Result<()> {
        bytes(self.request(Method::POST, &["leave"]).json(&json!({ "reason": reason }))).await.map(drop)
    }

    /// False only on the homeserver's own word that the room has no encryption event.
    pub async fn is_encrypted(self) -> Result<bool> {
        Ok(found(bytes(self.request(Method::GET, &["state", "m.room.encryption", ""])).await)?.is_some())
    }

    /// The homeserver deduplicates a repeat durably only under a device.
    pub async fn send(
        self,
        event_type: &str,
        transaction: &str,
        device: Option<&str>,
        content: &Value,
    ) -> Result<EventId> {
        #[derive(Deserialize)]
        struct Sent {
            event_id: EventId,
        }
        let request = self.request(Method::PUT, &["send", event_type, transaction]).query(&[("device_id", device)]);
        Ok(json::<Sent>(request.json(content)).await?.event_id)
    }

    fn request(self, method: Method, path: &[&str]) -> RequestBuilder {
        self.homeserver.request(self.ghost, method, CLIENT, &[&["rooms", self.id], path].concat())
    }
}
