//! A room's state. Each read names only the fields that it needs, because members write the rest.

use std::collections::HashMap;

use reqwest::Method;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sotto_common::homeserver::{bytes, found, json};

use super::{Result, Room};
use crate::model::{EventId, Private, Timestamp, UserId};

/// How many changes of name or avatar are followed back to the join behind them.
const MAX_PROFILE_CHANGES: usize = 16;
const MAX_NAME_CHARS: usize = 256;
const PINS: [&str; 3] = ["state", "m.room.pinned_events", ""];

#[derive(Default, Deserialize)]
#[serde(default)]
struct MemberEvent {
    state_key: String,
    origin_server_ts: i64,
    content: Member,
    unsigned: Unsigned,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Member {
    membership: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unsigned {
    prev_content: Member,
    replaces_state: Option<EventId>,
}

impl Room<'_> {
    /// False only on the homeserver's own word that the room has no encryption event.
    pub async fn is_encrypted(self) -> Result<bool> {
        Ok(found(bytes(self.request(Method::GET, &["state", "m.room.encryption", ""])).await)?.is_some())
    }

    /// The joined and the invited.
    pub async fn members(self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Members {
            chunk: Vec<MemberEvent>,
        }

        let Members { chunk } =
            json(self.request(Method::GET, &["members"]).query(&[("not_membership", "leave")])).await?;
        let present = chunk.into_iter().filter(|event| matches!(&*event.content.membership, "join" | "invite"));
        Ok(present.map(|event| event.state_key).collect())
    }

    pub async fn display_name(self, user: &UserId) -> Result<Option<Private<String>>> {
        #[derive(Deserialize)]
        struct Named {
            displayname: Option<String>,
        }

        let member: Option<Named> = found(json(self.request(Method::GET, &["state", "m.room.member", user])).await)?;
        let one_line = |name: String| name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARS).collect();
        Ok(member.and_then(|member| member.displayname).map(one_line).map(Private))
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

    pub async fn power_of(self, user: &UserId) -> Result<i64> {
        #[derive(Deserialize)]
        struct State<C> {
            sender: String,
            content: C,
        }
        #[derive(Deserialize)]
        struct Create {
            room_version: Option<String>,
            additional_creators: Option<Value>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Levels {
            users: HashMap<String, Value>,
            users_default: Value,
        }

        let (create, levels) = tokio::try_join!(
            self.state_event::<State<Create>>("m.room.create", ""),
            self.state_event::<State<Levels>>("m.room.power_levels", ""),
        )?;
        let Some(State { sender: creator, content: create }) = create else { return Ok(0) };
        // From version 12, creators outrank every level and are not listed among them.
        let creators_outrank =
            create.room_version.is_some_and(|version| version.parse().is_ok_and(|number: u32| number >= 12));
        let is_co_creator =
            create.additional_creators.as_ref().and_then(Value::as_array).is_some_and(|all| all.contains(&json!(user)));
        if creator == **user && (creators_outrank || levels.is_none()) || creators_outrank && is_co_creator {
            return Ok(i64::MAX);
        }
        let Levels { users, users_default } = levels.map(|levels| levels.content).unwrap_or_default();
        let level = users.get(&**user).unwrap_or(&users_default);
        // Old room versions allow a level to be a string.
        Ok(level.as_i64().or_else(|| level.as_str()?.trim().parse().ok()).unwrap_or_default())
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

    async fn state_event<T: DeserializeOwned>(self, event_type: &str, key: &str) -> Result<Option<T>> {
        found(json(self.request(Method::GET, &["state", event_type, key]).query(&[("format", "event")])).await)
    }
}
