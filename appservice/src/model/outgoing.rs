//! The messages that ghosts send.

use serde_json::{Value, json};
use strum::{Display, EnumString};

use super::{Private, job::Mention, message::AUTOMATED_FLAGS};

/// The key, beside the content and outside its encryption, by which a sent event can be found again.
pub const MARKER_KEY: &str = "sotto.marker";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// An admitted job's answer or failure. Never rate-limited.
    Outcome,
    Notice,
    /// The one clear message that an encrypted room ever gets, when there is no sidecar.
    Refusal,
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

    /// An automated `m.notice` that mentions nobody, as a reply to `prompt` if there is one.
    pub fn content(&self, prompt: Option<&Mention>) -> Private<Value> {
        let mut content = json!({ "msgtype": "m.notice", "body": self.plain, "m.mentions": {} });
        for flag in AUTOMATED_FLAGS {
            content[flag] = true.into();
        }
        if let Some(html) = &self.html {
            content["format"] = "org.matrix.custom.html".into();
            content["formatted_body"] = json!(html);
        }
        if let Some(prompt) = prompt {
            let mut relation = json!({ "m.in_reply_to": { "event_id": prompt.matrix_event_id } });
            if let Some(root) = &prompt.thread_root {
                relation["rel_type"] = "m.thread".into();
                relation["event_id"] = json!(root);
                relation["is_falling_back"] = false.into();
            }
            content["m.relates_to"] = relation;
        }
        Private(content)
    }
}
