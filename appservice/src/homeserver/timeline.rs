//! Reading a room's past.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use sotto_common::homeserver::{Error, found, json};

use super::{Result, Room};
use crate::model::{EventId, Timestamp, UserId, event::Event, outgoing::MARKER_KEY};

const PAGE_SIZE: u32 = 100;
const MESSAGE_TYPES: [&str; 2] = ["m.room.message", "m.room.encrypted"];
/// How many changes of name or avatar are followed back to the join behind them.
const MAX_PROFILE_CHANGES: usize = 16;

#[derive(Deserialize)]
pub struct Page {
    chunk: Vec<Box<RawValue>>,
    pub start: String,
    /// Where the next page starts. `None` at the end of the room.
    pub end: Option<String>,
}

impl Page {
    /// The well-formed events, in the page's order.
    pub fn events(&self) -> Vec<Event> {
        self.chunk.iter().filter_map(|event| Event::parse(event.get())).collect()
    }

    /// The event that carries `marker`.
    pub fn marked(&self, marker: &str) -> Option<EventId> {
        let mut events = self.chunk.iter().filter_map(|event| serde_json::from_str::<Value>(event.get()).ok());
        events.find(|event| event["content"][MARKER_KEY] == marker)?["event_id"].as_str()?.parse().ok()
    }
}

impl Room<'_> {
    /// `None` if the event is purged or hidden from this ghost.
    pub async fn event(self, id: &EventId) -> Result<Option<Event>> {
        let event = found(json::<Box<RawValue>>(self.request(Method::GET, &["event", id])).await)?;
        event.map(|event| Event::parse(event.get()).ok_or(Error::Malformed)).transpose()
    }

    pub async fn messages_after(self, cursor: &str) -> Result<Page> {
        self.page("f", Some(cursor), json!({ "types": MESSAGE_TYPES })).await
    }

    /// Messages and membership events, newest first.
    pub async fn history_before(self, cursor: Option<&str>) -> Result<Page> {
        self.page("b", cursor, json!({ "types": [MESSAGE_TYPES[0], MESSAGE_TYPES[1], "m.room.member"] })).await
    }

    /// The ghost's own messages, newest first.
    pub async fn own_messages_before(self, cursor: Option<&str>) -> Result<Page> {
        self.page("b", cursor, json!({ "types": MESSAGE_TYPES, "senders": [self.ghost] })).await
    }

    /// Since when `user` has been in the room without a break. In doubt the answer is too late, never too early.
    pub async fn joined_at(self, user: &UserId) -> Result<Option<Timestamp>> {
        let current = self.request(Method::GET, &["state", "m.room.member", user]).query(&[("format", "event")]);
        let (mut next, mut joined_at) = (Some(current), None);
        for _ in 0..MAX_PROFILE_CHANGES {
            let Some(request) = next.take() else { break };
            let event: Value = found(json(request).await)?.unwrap_or_default();
            if event["content"]["membership"] != "join" {
                break;
            }
            joined_at = event["origin_server_ts"].as_i64().map(Timestamp);
            if event["unsigned"]["prev_content"]["membership"] == "join" {
                next = event["unsigned"]["replaces_state"].as_str().map(|id| self.request(Method::GET, &["event", id]));
            }
        }
        Ok(joined_at)
    }

    async fn page(self, direction: &str, from: Option<&str>, filter: Value) -> Result<Page> {
        let query = [("dir", Some(direction)), ("from", from), ("filter", Some(&filter.to_string()))];
        json(self.request(Method::GET, &["messages"]).query(&query).query(&[("limit", PAGE_SIZE)])).await
    }
}
