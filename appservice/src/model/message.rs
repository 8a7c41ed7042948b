//! A message that could invoke an agent. Clear and decrypted content are both read here.

use std::collections::BTreeSet;

use ruma::{OwnedEventId, events::room::encrypted::Relation as Related};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{EventId, Private, UserId, addressing, file::Attachment};

/// The stable and the unstable name of the flag that marks a program's message (MSC3955).
pub const AUTOMATED_FLAGS: [&str; 2] = ["m.automated", "org.matrix.msc1767.automated"];

#[derive(Clone, Debug)]
pub struct Message {
    pub said: Said,
    pub addressed: BTreeSet<UserId>,
    pub relation: Relation,
    /// Whom it asks to compare emoji, if it is a verification request.
    pub verifies: Option<UserId>,
}

/// The words and the file of any message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Said {
    pub text: Private<String>,
    pub attachment: Option<Attachment>,
}

impl Said {
    pub fn read(content: &Value) -> Option<Self> {
        let (body, attachment) = (content["body"].as_str()?, Attachment::read(content));
        let text = match &attachment {
            // The body of a file is a caption only if it is not the file's name.
            Some(attachment) if attachment.name.0 == body => "",
            _ if content["m.relates_to"]["m.in_reply_to"].is_object() => without_reply_fallback(body),
            _ => body,
        };
        Some(Self { text: Private(text.trim_end().trim_start_matches(['\r', '\n']).into()), attachment })
    }
}

/// Relations travel in the clear, so they may choose a conversation but never authorise anything.
#[derive(Clone, Debug, Default)]
pub struct Relation {
    pub thread: Option<EventId>,
    pub replies_to: Option<EventId>,
    pub replaces: Option<EventId>,
    pub crosses_out: Option<EventId>,
}

impl Relation {
    pub fn of(content: &Value) -> Self {
        let checked = |event: OwnedEventId| event.as_str().parse().ok();
        let mut relation = Self::default();
        match Related::deserialize(&content["m.relates_to"]) {
            Ok(Related::Reply(reply)) => relation.replies_to = checked(reply.in_reply_to.event_id),
            Ok(Related::Replacement(edit)) => relation.replaces = checked(edit.event_id),
            Ok(Related::Annotation(reaction)) if reaction.key.trim_end_matches('\u{fe0f}') == "❌" => {
                relation.crosses_out = checked(reaction.event_id);
            }
            Ok(Related::Thread(thread)) => {
                relation.thread = checked(thread.event_id);
                let reply = thread.in_reply_to.filter(|_| !thread.is_falling_back);
                relation.replies_to = reply.and_then(|reply| checked(reply.event_id));
            }
            _ => {}
        }
        relation
    }
}

impl Message {
    /// `None` for what never invokes anything: notices, automated messages, and what has no text.
    pub fn read(event_content: &Value) -> Option<Self> {
        let relation = Relation::of(event_content);
        let content = if relation.replaces.is_some() { &event_content["m.new_content"] } else { event_content };
        let is_automated = |content: &Value| {
            content["msgtype"] == "m.notice" || AUTOMATED_FLAGS.iter().any(|flag| content[flag] == true)
        };
        if is_automated(event_content) || is_automated(content) {
            return None;
        }
        let said = Said::read(content)?;
        let html = content["formatted_body"].as_str().filter(|_| content["format"] == "org.matrix.custom.html");
        let mut addressed = html.map_or_else(|| addressing::in_plain_text(&said.text.0), addressing::in_html);
        let listed = content["m.mentions"]["user_ids"].as_array().into_iter().flatten();
        addressed.extend(listed.filter_map(|user| user.as_str()?.parse().ok()));
        let verifies = match content["msgtype"] == "m.key.verification.request" {
            true => Some(content["to"].as_str()?.parse().ok()?),
            false => None,
        };
        Some(Self { said, addressed, relation, verifies })
    }
}

/// Older clients start a reply with a copy of the message that it replies to.
fn without_reply_fallback(body: &str) -> &str {
    if !body.starts_with("> <@") && !body.starts_with("> * <@") {
        return body;
    }
    let quoted = body.split_inclusive('\n').take_while(|line| line.starts_with('>'));
    &body[quoted.map(str::len).sum()..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn addressed(content: Value) -> Option<Vec<String>> {
        Message::read(&content).map(|message| message.addressed.iter().map(UserId::to_string).collect())
    }

    #[test]
    fn listed_and_typed_mentions_add_up() {
        let content = json!({"msgtype": "m.text", "body": "@b:x?", "m.mentions": {"user_ids": ["@a:x", 7, "junk"]}});
        assert_eq!(addressed(content).unwrap(), ["@a:x", "@b:x"]);
        assert_eq!(addressed(json!({"msgtype": "m.text", "body": "@b:x", "m.mentions": {}})).unwrap(), ["@b:x"]);
    }

    #[test]
    fn notices_and_automated_messages_invoke_nothing() {
        assert_eq!(addressed(json!({"msgtype": "m.notice", "body": "@a:x"})), None);
        assert_eq!(addressed(json!({"msgtype": "m.text", "body": "@a:x", "m.automated": true})), None);
        assert_eq!(addressed(json!({"msgtype": "m.text", "body": "@a:x", "org.matrix.msc1767.automated": true})), None);
    }

    #[test]
    fn an_edit_is_read_from_its_new_content() {
        let edit = json!({
            "msgtype": "m.text", "body": "* @old:x",
            "m.new_content": {"msgtype": "m.text", "body": "@new:x"},
            "m.relates_to": {"rel_type": "m.replace", "event_id": "$original"},
        });
        assert_eq!(addressed(edit).unwrap(), ["@new:x"]);
    }

    #[test]
    fn a_reply_fallback_is_no_part_of_the_prompt() {
        let reply = json!({
            "msgtype": "m.text", "body": "> <@c:x> a secret\n> of two lines\n\n@a:x why?",
            "m.relates_to": {"m.in_reply_to": {"event_id": "$earlier"}},
        });
        assert_eq!(Message::read(&reply).unwrap().said.text.0, "@a:x why?");
    }
}
