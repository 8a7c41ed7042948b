//! The homeserver's client API, called as a ghost.

mod media;
mod power;
mod state;
mod timeline;
mod withdrawals;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use reqwest::{
    Method, RequestBuilder,
    header::{DATE, SERVER},
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
pub use sotto_common::homeserver::Error;
use sotto_common::{
    body::read_capped,
    homeserver::{Transport, bytes, json, send},
};
use tokio::sync::OnceCell;

use crate::{
    ledger::Durable,
    model::{EventId, RoomId, Timestamp, UserId, catalogue::JOIN_REASON, event::Invite},
};

const CLIENT: &str = "client/v3";
const DELAYED_EVENTS: &str = "client/unstable/org.matrix.msc4140/delayed_events";
const MAX_VERSIONS_BYTES: usize = 1 << 20;
/// It has no keys, so nobody sees it or sends it any.
const INVITE_READER: &str = "SOTTO_INVITES";
const TYPING_LASTS_MS: u32 = 4_000;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Homeserver {
    transport: Transport,
    appservice_id: String,
    own_user: Arc<OnceCell<UserId>>,
}

/// An event to send. The homeserver deduplicates a repeat durably only under a device.
pub struct Event<'a> {
    pub event_type: &'a str,
    pub content: Value,
    pub transaction: &'a str,
    pub device: Option<&'a str>,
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
        Self { transport, appservice_id, own_user: Arc::default() }
    }

    pub fn room<'a>(&'a self, id: &'a RoomId, ghost: &'a UserId) -> Room<'a> {
        Room { homeserver: self, ghost, id }
    }

    /// Returns the time by its clock, if it says.
    pub async fn probe(&self) -> Result<Option<Timestamp>> {
        let response = send(self.transport.request(Method::GET, "client", &["versions"])).await?;
        let time = response.headers().get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        // Read to its end, so that the connection is kept.
        read_capped(response, MAX_VERSIONS_BYTES).await?;
        Ok(time.and_then(|time| Some(Timestamp(0) + time.duration_since(UNIX_EPOCH).ok()?)))
    }

    /// What it calls itself, unless a proxy hides that. It needs no token.
    pub async fn software(&self) -> Result<String> {
        let response = send(self.transport.anonymous(Method::GET, "client", &["versions"])).await?;
        Ok(response.headers().get(SERVER).and_then(|name| name.to_str().ok()).unwrap_or_default().into())
    }

    /// A homeserver without delayed events (MSC4140) sends one at once.
    pub async fn has_delayed_events(&self) -> Result<bool> {
        let versions: Value = json(self.transport.request(Method::GET, "client", &["versions"])).await?;
        Ok(versions["unstable_features"]["org.matrix.msc4140"] == true)
    }

    pub async fn may_set_display_name(&self, ghost: &UserId) -> Result<bool> {
        let found: Value = json(self.request(ghost, Method::GET, CLIENT, &["capabilities"])).await?;
        Ok(found["capabilities"]["m.set_displayname"]["enabled"] != false)
    }

    /// Each homeserver has its own error code for a device that it does not know.
    pub async fn knows_device(&self, ghost: &UserId, device: &str) -> Result<bool> {
        match self.who_am_i(Some((ghost, Some(device)))).await {
            Err(error) if error.is_final() || error.is("M_UNKNOWN_DEVICE") => Ok(false),
            known => known.map(|_| true),
        }
    }

    /// Whom it takes the token for, and on which device, when the request names a ghost and a device or nobody.
    pub async fn who_am_i(&self, named: Option<(&UserId, Option<&str>)>) -> Result<(UserId, Option<String>)> {
        #[derive(Deserialize)]
        struct Who {
            user_id: UserId,
            device_id: Option<String>,
        }
        let (ghost, device) = named.unzip();
        let request = self.transport.request(Method::GET, CLIENT, &["account", "whoami"]);
        let who: Who = json(request.query(&[("user_id", ghost)]).query(&[("device_id", device.flatten())])).await?;
        Ok((who.user_id, who.device_id))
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

    pub async fn invites(&self, ghost: &UserId) -> Result<Vec<Invite>> {
        // Each room is parsed by itself, so that one hostile invite cannot hide the others.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Synced {
            rooms: Option<Box<Synced>>,
            invite: HashMap<String, Box<RawValue>>,
        }

        let nothing = json!({ "not_types": ["*"] });
        // Sliding sync would need a device. The made-up room keeps an earlier response from being served again.
        let rooms = json!({
            "timeline": nothing, "state": nothing, "ephemeral": nothing, "account_data": nothing,
            "not_rooms": [format!("!{}:invalid", rand::random::<u64>())],
        });
        let filter = json!({ "room": rooms, "presence": nothing, "account_data": nothing }).to_string();
        let sync = |device: Option<&str>| {
            let query = [("filter", Some(&*filter)), ("set_presence", Some("offline")), ("device_id", device)];
            json::<Synced>(self.request(ghost, Method::GET, CLIENT, &["sync"]).query(&query))
        };
        // A ghost that is not registered yet would be refused in the same words.
        self.who_am_i(Some((ghost, None))).await?;
        let synced = match sync(None).await {
            // Some homeservers want a device, and then delete its to-device messages. So the ghost's own will not do.
            Err(error) if error.is("M_FORBIDDEN") => {
                bytes(self.request(ghost, Method::PUT, CLIENT, &["devices", INVITE_READER]).json(&json!({}))).await?;
                sync(Some(INVITE_READER)).await?
            }
            synced => synced?,
        };
        let invite = |(room, state): (String, Box<RawValue>)| {
            let state: Value = serde_json::from_str(state.get()).ok()?;
            // The last is the homeserver's own copy of the invite. The inviter's server wrote those before it.
            let invite =
                state["invite_state"]["events"].as_array()?.last().filter(|last| last["state_key"] == **ghost)?;
            let (inviter, is_direct) =
                (invite["sender"].as_str()?.parse().ok()?, invite["content"]["is_direct"] == true);
            Some(Invite { room: room.parse().ok()?, inviter, is_direct })
        };
        Ok(synced.rooms.unwrap_or_default().invite.into_iter().filter_map(invite).collect())
    }

    /// `field` is `displayname` or `avatar_url`.
    pub async fn set_profile(&self, ghost: &UserId, field: &str, value: &str) -> Result<()> {
        bytes(self.request(ghost, Method::PUT, CLIENT, &["profile", ghost, field]).json(&json!({ field: value })))
            .await
            .map(drop)
    }

    /// `action` is `restart` or `cancel`.
    pub async fn update_delayed(&self, delay_id: &str, action: &str) -> Result<()> {
        bytes(self.transport.request(Method::POST, DELAYED_EVENTS, &[delay_id, action]).json(&json!({})))
            .await
            .map(drop)
    }

    fn request(&self, ghost: &UserId, method: Method, api: &str, path: &[&str]) -> RequestBuilder {
        self.transport.request(method, api, path).query(&[("user_id", ghost)])
    }
}

impl Room<'_> {
    pub async fn join(self, via: &str) -> Result<()> {
        let request = self.homeserver.request(self.ghost, Method::POST, CLIENT, &["join", self.id]);
        bytes(request.query(&[("via", via)]).json(&json!({ "reason": JOIN_REASON }))).await.map(drop)
    }

    pub async fn leave(self, reason: &str) -> Result<()> {
        bytes(self.request(Method::POST, &["leave"]).json(&json!({ "reason": reason }))).await.map(drop)
    }

    pub async fn show_typing(self, is_typing: bool) -> Result<()> {
        let typing = json!({ "typing": is_typing, "timeout": TYPING_LASTS_MS });
        bytes(self.request(Method::PUT, &["typing", self.ghost]).json(&typing)).await.map(drop)
    }

    pub async fn send(self, event: &Event<'_>, _claim: Durable) -> Result<EventId> {
        #[derive(Deserialize)]
        struct Sent {
            event_id: EventId,
        }
        Ok(json::<Sent>(self.sending(event)).await?.event_id)
    }

    /// Has the homeserver send the event after `delay` (MSC4140), and returns its name for it.
    pub async fn send_later(self, event: &Event<'_>, delay: Duration, _claim: Durable) -> Result<String> {
        #[derive(Deserialize)]
        struct Delayed {
            delay_id: String,
        }
        let delay = [("org.matrix.msc4140.delay", delay.as_millis() as u64)];
        Ok(json::<Delayed>(self.sending(event).query(&delay)).await?.delay_id)
    }

    fn sending(self, event: &Event) -> RequestBuilder {
        let request = self.request(Method::PUT, &["send", event.event_type, event.transaction]);
        request.query(&[("device_id", event.device)]).json(&event.content)
    }

    fn request(self, method: Method, path: &[&str]) -> RequestBuilder {
        self.homeserver.request(self.ghost, method, CLIENT, &[&["rooms", self.id], path].concat())
    }
}
