//! The messages that ghosts send.

use serde::Deserialize;
use serde_json::{Value, json};
use strum::Display;

use super::{EventId, Private, UserId, file::File, message::AUTOMATED_FLAGS};

/// The key, beside the content and outside its encryption, by which a sent event can be found again.
pub const MARKER_KEY: &str = "sotto.marker";
/// Beside the marker: when the message was first claimed. The two together are the event's stamp.
pub const CLAIMED_AT_KEY: &str = "sotto.claimed_at";
/// Inside the encryption, on what an agent has said. Placeholders and Sotto's own words lack it.
pub const FROM_AGENT_KEY: &str = "sotto.from_agent";
/// An edit repeats this much of its text for clients that do not apply edits.
const EDIT_FALLBACK_CHARS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// The turn's placeholder, or an edit of it.
    Status,
    /// A note in a thread, which only version 0.1.0 has stored.
    Progress,
    Question,
    /// The truth about a control that did not go as asked.
    Remark,
    /// The start of the answer, or the failure. It replaces the placeholder, if there is one.
    Outcome,
    /// The rest of the outcome.
    Sequel,
    Pin,
    Unpin,
    /// The delayed event that speaks if Sotto stops.
    Arm,
    Disarm,
    Welcome,
    /// The only kind that is rate-limited, with `Refusal`.
    Notice,
    /// The one message that is knowingly sent in the clear to an encrypted room, when there is no sidecar.
    Refusal,
}

impl Kind {
    /// It only adorns a job, so nothing waits for it.
    pub fn is_extra(self) -> bool {
        matches!(self, Self::Pin | Self::Unpin | Self::Arm | Self::Disarm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
pub enum EventType {
    #[serde(rename = "m.room.message")]
    #[strum(serialize = "m.room.message")]
    Message,
    /// Always sent in the clear, and only with fixed words.
    #[serde(rename = "m.reaction")]
    #[strum(serialize = "m.reaction")]
    Reaction,
    #[serde(rename = "m.key.verification.cancel")]
    #[strum(serialize = "m.key.verification.cancel")]
    VerificationCancel,
}

/// The text of one event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Body {
    pub plain: Private<String>,
    pub html: Option<Private<String>>,
}

impl Body {
    pub fn plain(text: impl Into<String>) -> Self {
        Self { plain: Private(text.into()), html: None }
    }
}

/// The content of an event. A message is always marked automated, and says whom it mentions.
#[derive(Clone, Debug)]
pub struct Content(pub Private<Value>);

impl Content {
    /// An `m.notice`, which notifies nobody.
    pub fn notice(body: &Body) -> Self {
        let mut content = json!({ "msgtype": "m.notice", "body": body.plain, "m.mentions": {} });
        for flag in AUTOMATED_FLAGS {
            content[flag] = true.into();
        }
        if let Some(html) = &body.html {
            content["format"] = "org.matrix.custom.html".into();
            content["formatted_body"] = json!(html);
        }
        Self(Private(content))
    }

    pub fn words(text: &str) -> Self {
        Self::notice(&Body::plain(text))
    }

    pub fn reaction(to: &EventId, key: &'static str) -> Self {
        Self(Private(json!({ "m.relates_to": { "rel_type": "m.annotation", "event_id": to, "key": key } })))
    }

    pub fn verification_cancel(request: &EventId, reason: &str) -> Self {
        let relation = json!({ "rel_type": "m.reference", "event_id": request });
        Self(Private(json!({ "code": "m.user", "reason": reason, "m.relates_to": relation })))
    }

    /// Without its address, which the upload gives it.
    pub fn file(file: &File) -> Self {
        let mut info = json!({ "mimetype": file.media_type, "size": file.bytes.0.len() });
        // A drawing may hold scripts, so it is offered as a download.
        let is_image = file.media_type.0.starts_with("image/") && file.media_type.0 != "image/svg+xml";
        // Without these, a client shows a picture as a thumbnail.
        if is_image && let Ok(size) = imagesize::blob_size(&file.bytes.0) {
            info["w"] = size.width.into();
            info["h"] = size.height.into();
        }
        let is_audio = file.media_type.0.starts_with("audio/");
        let msgtype = if is_image {
            "m.image"
        } else if is_audio {
            "m.audio"
        } else {
            "m.file"
        };
        Self::words(&file.name.0).with("msgtype", msgtype).with("filename", json!(file.name)).with("info", info)
    }

    pub fn by_agent(self) -> Self {
        self.with(FROM_AGENT_KEY, true)
    }

    pub fn notifying(self, user: &UserId) -> Self {
        self.with("msgtype", "m.text").with("m.mentions", json!({ "user_ids": [user] }))
    }

    pub fn replying(self, event: &EventId, thread: Option<&EventId>) -> Self {
        let mut relation = json!({ "m.in_reply_to": { "event_id": event } });
        if let Some(root) = thread {
            relation["rel_type"] = "m.thread".into();
            relation["event_id"] = json!(root);
            relation["is_falling_back"] = false.into();
        }
        self.with("m.relates_to", relation)
    }

    /// Stays in the prompt's thread, if it has one, and quotes nothing.
    pub fn following(self, event: &EventId, thread: Option<&EventId>) -> Self {
        let Some(root) = thread else { return self };
        let mut content = self.replying(event, Some(root));
        content.0.0["m.relates_to"]["is_falling_back"] = true.into();
        content
    }

    /// An `m.text` in place of an `m.notice`, so that clients notify.
    pub fn noticeable(self) -> Self {
        if self.0.0["msgtype"] == "m.notice" { self.with("msgtype", "m.text") } else { self }
    }

    /// An edit that makes this the content of `original`, which keeps its own relation.
    pub fn replacing(self, original: &EventId) -> Self {
        let fallback: String =
            self.0.0["body"].as_str().unwrap_or_default().chars().take(EDIT_FALLBACK_CHARS).collect();
        let relation = json!({ "rel_type": "m.replace", "event_id": original });
        Self::words(&format!("* {fallback}"))
            .with("m.new_content", self.without_relation().0.0)
            .with("m.relates_to", relation)
    }

    pub fn without_relation(mut self) -> Self {
        self.0.0.as_object_mut().and_then(|content| content.remove("m.relates_to"));
        self
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.0[key] = value.into();
        self
    }
}
