//! A room's state. Each read names only the fields that it needs, because members write the rest.

use reqwest::Method;
use ruma::events::room::create::RoomCreateEventContent;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};
use sotto_common::{
    homeserver::{bytes, found, json},
    namespace::VERIFICATION_ROOM_KEY,
};

use super::{Result, Room};
use crate::model::{EventId, Private, RoomId, Timestamp, UserId};

/// How many changes of name or avatar are followed back to the join behind them.
const MAX_PROFILE_CHANGES: usize = 16;
const MAX_NAME_CHARS: usize = 256;
const PINS: [&str; 3] = ["state", "m.room.pinned_events", ""];

#[derive(Default, Deserialize)]
#[serde(default)]
struct MemberEvent {
    state_key: String,
    sender: String,
    origin_server_ts: i64,
    content: MemberContent,
    unsigned: Unsigned,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MemberContent {
    membership: String,
    #[serde(deserialize_with = "text_or_nothing")]
    displayname: Option<String>,
}

/// Members write their own names, so one that is no text must not fail a whole list.
fn text_or_nothing<'de, D: Deserializer<'de>>(json: D) -> std::result::Result<Option<String>, D::Error> {
    Ok(serde_json::from_str(<&RawValue>::deserialize(json)?.get()).ok())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unsigned {
    prev_content: MemberContent,
    replaces_state: Option<EventId>,
}

/// Someone who has joined, or is invited.
pub struct Member {
    pub user: String,
    pub has_joined: bool,
}

pub struct MemberState {
    pub name: Option<Private<String>>,
    /// By a kick or a ban.
    pub was_removed: bool,
}

impl Room<'_> {
    /// False only on the homeserver's own word that the room has no encryption event.
    pub async fn is_encrypted(self) -> Result<bool> {
        Ok(found(bytes(self.request(Method::GET, &["state", "m.room.encryption", ""])).await)?.is_some())
    }

    /// The joined and the invited.
    pub async fn members(self) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        struct Members {
            chunk: Vec<MemberEvent>,
        }

        let Members { chunk } =
            json(self.request(Method::GET, &["members"]).query(&[("not_membership", "leave")])).await?;
        let present = chunk.into_iter().filter(|event| matches!(&*event.content.membership, "join" | "invite"));
        Ok(present
            .map(|event| Member { has_joined: event.content.membership == "join", user: event.state_key })
            .collect())
    }

    pub async fn member(self, user: &UserId) -> Result<MemberState> {
        let MemberEvent { sender, content, .. } = self.state_event("m.room.member", user).await?.unwrap_or_default();
        let one_line = |name: &str| name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
        Ok(MemberState {
            name: content.displayname.as_deref().map(one_line).map(Private),
            was_removed: matches!(&*content.membership, "leave" | "ban") && sender != **user,
        })
    }

    /// Since when `user` has been in the room without a break. In doubt the answer is too late, never too early.
    pub async fn joined_at(self, user: &UserId) -> Result<Option<Timestamp>> {
        let (mut event, mut joined_at) = (self.state_event::<MemberEvent>("m.room.member", user).await?, None);
        for _ in 0..MAX_PROFILE_CHANGES {
            let Some(join) = event.take().filter(|event| event.content.membership == "join") else { break };
            joined_at = Some(Timestamp(join.origin_server_ts));
            if let Some(earlier) =
                join.unsigned.replaces_state.filter(|_| join.unsigned.prev_content.membership == "join")
            {
                event = found(json(self.request(Method::GET, &["event", &earlier])).await)?;
            }
        }
        Ok(joined_at)
    }

    /// Its name, or else its address.
    pub async fn name(self) -> Result<Option<String>> {
        for (event_type, field) in [("m.room.name", "name"), ("m.room.canonical_alias", "alias")] {
            let content: Option<Value> = found(json(self.request(Method::GET, &["state", event_type, ""])).await)?;
            if let Some(name) = content.unwrap_or_default()[field].as_str().filter(|name| !name.is_empty()) {
                return Ok(Some(name.chars().take(MAX_NAME_CHARS).collect()));
            }
        }
        Ok(None)
    }

    /// Whether this ghost made it to compare emoji in.
    pub async fn is_for_verification(self) -> Result<bool> {
        let create: Value = self.state_event("m.room.create", "").await?.unwrap_or_default();
        Ok(create["sender"] == **self.ghost && create["content"][VERIFICATION_ROOM_KEY] == true)
    }

    /// The room that has replaced this one.
    pub async fn successor(self) -> Result<Option<RoomId>> {
        #[derive(Deserialize)]
        struct Tombstone {
            replacement_room: RoomId,
        }

        let tombstone: Option<Tombstone> =
            found(json(self.request(Method::GET, &["state", "m.room.tombstone", ""])).await)?;
        Ok(tombstone.map(|tombstone| tombstone.replacement_room))
    }

    /// The room that this one says that it has replaced.
    pub async fn predecessor(self) -> Result<Option<RoomId>> {
        let create: RoomCreateEventContent = json(self.request(Method::GET, &["state", "m.room.create", ""])).await?;
        Ok(create.predecessor.and_then(|previous| previous.room_id.as_str().parse().ok()))
    }

    /// Leaves the room's other pins as they are. Repeating it changes nothing.
    pub async fn set_pinned(self, event: &EventId, is_pinned: bool) -> Result<()> {
        let current: Value = found(json(self.request(Method::GET, &PINS)).await)?.unwrap_or_default();
        let mut pinned = current["pinned"].as_array().cloned().unwrap_or_default();
        if pinned.contains(&json!(event)) == is_pinned {
            return Ok(());
        }
        pinned.retain(|other| *other != **event);
        pinned.extend(is_pinned.then(|| json!(event)));
        bytes(self.request(Method::PUT, &PINS).json(&json!({ "pinned": pinned }))).await.map(drop)
    }

    pub(super) async fn state_event<T: DeserializeOwned>(self, event_type: &str, key: &str) -> Result<Option<T>> {
        found(json(self.request(Method::GET, &["state", event_type, key]).query(&[("format", "event")])).await)
    }
}
