//! Reading a room's past.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use sotto_common::homeserver::{Error, found, json};

use super::{Result, Room};
use crate::model::{EventId, UserId, event::Event, outgoing::MARKER_KEY};

const PAGE_SIZE: u32 = 100;
/// Enough to reach past what has been deleted, or sent since a rollback.
const LATEST_STAMPS: u32 = 10;
const MESSAGE_TYPES: [&str; 2] = ["m.room.message", "m.room.encrypted"];

#[derive(Deserialize)]
pub struct Page {
    chunk: Vec<Box<RawValue>>,
    start: String,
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

    /// Whether the event has been redacted or purged.
    pub async fn is_deleted(self, id: &EventId) -> Result<bool> {
        let event = found(json::<Value>(self.request(Method::GET, &["event", id])).await)?;
        Ok(event.is_none_or(|event| event["content"].get(MARKER_KEY).is_none()))
    }

    /// The event as it was sent and, if its sender has edited it, the latest edit. Both are JSON.
    pub async fn event_and_edit(self, id: &EventId) -> Result<Option<(Value, Option<Value>)>> {
        let Some(mut event) = found(json::<Value>(self.request(Method::GET, &["event", id])).await)? else {
            return Ok(None);
        };
        let edits = match event.pointer_mut("/unsigned/m.relations/m.replace").map(Value::take) {
            Some(bundled) => vec![bundled],
            // Not every homeserver bundles them.
            None => self.edits(id).await?,
        };
        let valid = edits.into_iter().filter(|edit| edit["sender"] == event["sender"] && edit["type"] == event["type"]);
        let edit = valid.max_by_key(|edit| edit["origin_server_ts"].as_i64());
        Ok(Some((event, edit)))
    }

    /// The latest page of them.
    async fn edits(self, id: &EventId) -> Result<Vec<Value>> {
        #[derive(Deserialize)]
        struct Related {
            chunk: Vec<Value>,
        }
        let request = self.homeserver.request(
            self.ghost,
            Method::GET,
            "client/v1",
            &["rooms", self.id, "relations", id, "m.replace"],
        );
        Ok(json::<Related>(request.query(&[("limit", PAGE_SIZE)])).await?.chunk)
    }

    /// A cursor just before the room's latest event. Only Synapse makes a cursor of a first page's `start`.
    pub async fn latest_position(self) -> Result<String> {
        let page = self.page("b", None, json!({}), 1).await?;
        Ok(page.end.unwrap_or(page.start))
    }

    /// The latest few messages of these senders.
    pub async fn latest_from(self, senders: &[&UserId]) -> Result<Page> {
        self.page("b", None, json!({ "types": MESSAGE_TYPES, "senders": senders }), LATEST_STAMPS).await
    }

    pub async fn messages_after(self, cursor: &str) -> Result<Page> {
        self.page("f", Some(cursor), json!({ "types": MESSAGE_TYPES }), PAGE_SIZE).await
    }

    /// Messages and membership events, newest first.
    pub async fn history_before(self, cursor: Option<&str>) -> Result<Page> {
        self.page("b", cursor, json!({ "types": [MESSAGE_TYPES[0], MESSAGE_TYPES[1], "m.room.member"] }), PAGE_SIZE)
            .await
    }

    /// The ghost's own messages and reactions, newest first.
    pub async fn own_messages_before(self, cursor: Option<&str>) -> Result<Page> {
        let types = [MESSAGE_TYPES[0], MESSAGE_TYPES[1], "m.reaction"];
        self.page("b", cursor, json!({ "types": types, "senders": [self.ghost] }), PAGE_SIZE).await
    }

    async fn page(self, direction: &str, from: Option<&str>, filter: Value, limit: u32) -> Result<Page> {
        let query = [("dir", Some(direction)), ("from", from), ("filter", Some(&filter.to_string()))];
        json(self.request(Method::GET, &["messages"]).query(&query).query(&[("limit", limit)])).await
    }
}
