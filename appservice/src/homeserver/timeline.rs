//! Reading a room's past.

use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use sotto_common::homeserver::{Error, found, json};

use super::{Result, Room};
use crate::model::{EventId, UserId, event::Event, outgoing::MARKER_KEY, posted::Posted};

const PAGE_SIZE: u32 = 100;
/// Enough to reach past what has been deleted, or sent since a rollback.
const LATEST_STAMPS: u32 = 10;
const MESSAGE_TYPES: [&str; 2] = ["m.room.message", "m.room.encrypted"];

#[derive(Deserialize)]
pub struct Page {
    chunk: Vec<Box<RawValue>>,
    #[serde(default)]
    start: String,
    /// Where the next page starts. `None` at the end of the room.
    #[serde(alias = "next_batch")]
    pub end: Option<String>,
}

impl Page {
    /// The well-formed events, in the page's order.
    pub fn events(&self) -> Vec<Event> {
        self.chunk.iter().filter_map(|event| Event::parse(event.get())).collect()
    }

    /// Its messages and edits, in the page's order.
    pub fn posts(&self) -> Vec<Posted> {
        self.chunk.iter().filter_map(|event| Posted::read(serde_json::from_str(event.get()).ok()?)).collect()
    }

    pub fn bytes(&self) -> usize {
        self.chunk.iter().map(|event| event.get().len()).sum()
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

    /// The message as last edited. `None` if the event is no message, or is deleted, purged or hidden from this ghost.
    pub async fn post(self, id: &EventId) -> Result<Option<Posted>> {
        let Some(mut event) = found(json::<Value>(self.request(Method::GET, &["event", id])).await)? else {
            return Ok(None);
        };
        let bundled = event.pointer_mut("/unsigned/m.relations/m.replace").map(Value::take);
        let Some(posted) = Posted::read(event) else { return Ok(None) };
        let edits = match bundled {
            Some(bundled) => Vec::from_iter(Posted::read(bundled)),
            // Not every homeserver bundles them.
            None => json::<Page>(self.related(&[id, "m.replace"]).query(&[("limit", PAGE_SIZE)])).await?.posts(),
        };
        Ok(Some(posted.with_last_edit(edits)))
    }

    /// Messages and their edits, newest first: of the whole room, or of one thread without its root.
    pub async fn posts_before(self, thread: Option<&EventId>, cursor: Option<&str>, limit: u32) -> Result<Page> {
        let Some(root) = thread else { return self.page("b", cursor, json!({ "types": MESSAGE_TYPES }), limit).await };
        let query = [("from", cursor), ("recurse", Some("true"))];
        json(self.related(&[root]).query(&query).query(&[("limit", limit)])).await
    }

    fn related(self, path: &[&str]) -> RequestBuilder {
        self.homeserver.request(
            self.ghost,
            Method::GET,
            "client/v1",
            &[&["rooms", self.id, "relations"], path].concat(),
        )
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
