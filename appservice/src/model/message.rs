//! A message that could invoke an agent. Clear and decrypted content are both read here.

use std::collections::BTreeSet;

use ruma::{OwnedEventId, events::room::encrypted::Relation as Related};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    EventId, Private, UserId,
    addressing::{self, Html, Link},
    attachment::{self, Attachment},
    room::RoomFacts,
    words::{self, Name},
};

/// The stable and the unstable name of the flag that marks a program's message (MSC3955).
pub const AUTOMATED_FLAGS: [&str; 2] = ["m.automated", "org.matrix.msc1767.automated"];

#[derive(Clone, Debug)]
pub struct Message {
    pub said: Said,
    pub addressed: BTreeSet<UserId>,
    /// Those of them whom its text names. A client adds the others, such as the author of a replied-to message.
    pub named: BTreeSet<UserId>,
    /// The ways in which its text may write them.
    pub names: Vec<Name>,
    pub relation: Relation,
    /// Whom it asks to compare emoji, if it is a verification request.
    pub verifies: Option<UserId>,
}

/// The words and the files of any message.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Said {
    pub text: Private<String>,
    /// Version 0.1.0 has stored one or none.
    #[serde(alias = "attachment", deserialize_with = "attachment::one_or_many")]
    pub attachments: Vec<Attachment>,
}

impl Said {
    pub fn read(content: &Value) -> Option<Self> {
        Self::with_links(content, &html_of(content).unwrap_or_default().links)
    }

    fn with_links(content: &Value, links: &[Link]) -> Option<Self> {
        let attachments = Attachment::all_in(content);
        let body = content["body"].as_str().or((!attachments.is_empty()).then_some(""))?;
        let body = match &attachments[..] {
            // The body of a file is a caption only if it is not the file's name.
            [only] if only.name.0 == body => "",
            _ if content["m.relates_to"]["m.in_reply_to"].is_object() => without_reply_fallback(body),
            _ => body,
        };
        let mut text = words::readable(body.trim_end().trim_start_matches(['\r', '\n']), links);
        if let Some(place) = content["geo_uri"].as_str().filter(|place| !text.contains(place)) {
            text.extend([" (", place, ")"]);
        }
        Some(Self { text: Private(text), attachments })
    }
}

fn html_of(content: &Value) -> Option<Html> {
    content["formatted_body"]
        .as_str()
        .filter(|_| content["format"] == "org.matrix.custom.html")
        .map(addressing::in_html)
}

/// Relations travel in the clear, so they may choose a conversation but never authorise anything.
#[derive(Clone, Debug, Default)]
pub struct Relation {
    pub thread: Option<EventId>,
    pub replies_to: Option<EventId>,
    pub replaces: Option<EventId>,
    pub crosses_out: Option<EventId>,
    pub is_reaction: bool,
}

impl Relation {
    pub fn of(content: &Value) -> Self {
        let checked = |event: OwnedEventId| event.as_str().parse().ok();
        let mut relation = Self::default();
        match Related::deserialize(&content["m.relates_to"]) {
            Ok(Related::Reply(reply)) => relation.replies_to = checked(reply.in_reply_to.event_id),
            Ok(Related::Replacement(edit)) => relation.replaces = checked(edit.event_id),
            Ok(Related::Annotation(reaction)) => {
                relation.is_reaction = true;
                let is_cross = reaction.key.trim_end_matches('\u{fe0f}') == "❌";
                relation.crosses_out = checked(reaction.event_id).filter(|_| is_cross);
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
        let html = html_of(content);
        let links = html.as_ref().map_or(&[][..], |html| &html.links);
        let said = Said::with_links(content, links)?;
        let named =
            html.as_ref().map_or_else(|| addressing::in_plain_text(&said.text.0), |html| html.addressed.clone());
        let mut addressed = named.clone();
        let listed = content["m.mentions"]["user_ids"].as_array().into_iter().flatten();
        addressed.extend(listed.filter_map(|user| user.as_str()?.parse().ok()));
        let verifies = match content["msgtype"] == "m.key.verification.request" {
            true => Some(content["to"].as_str()?.parse().ok()?),
            false => None,
        };
        let names = addressed.iter().flat_map(|user| Name::all_of(user, links)).collect();
        Some(Self { said, addressed, named, names, relation, verifies })
    }

    pub fn mentions_a_ghost_in(&self, room: &RoomFacts) -> bool {
        self.addressed.iter().any(|user| room.ghost(user).is_some())
    }

    /// The ways in which its text may write these users.
    pub fn names_of(&self, is_wanted: impl Fn(&UserId) -> bool) -> Vec<&Name> {
        self.names.iter().filter(|name| is_wanted(&name.user)).collect()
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
    fn a_prompt_that_the_last_release_has_stored_keeps_its_file() {
        let file = json!({"url": "mxc://x/a", "encryption": null, "name": "a", "media_type": ""});
        for (stored, files) in [(json!(null), 0), (file, 1)] {
            let said = Said::deserialize(json!({"text": "t", "attachment": stored})).unwrap();
            assert_eq!(Said::deserialize(json!(said)).unwrap().attachments.len(), files);
        }
    }

    #[test]
    fn nothing_that_is_attached_is_dropped() {
        let photo = json!({"itemtype": "m.image", "body": "a.jpg", "url": "mxc://x/a"});
        for (content, text, files) in [
            (json!({"msgtype": "dm.filament.gallery", "body": "Which?", "itemtypes": [photo, photo, 7]}), "Which?", 3),
            (json!({"msgtype": "m.gallery", "itemtypes": [photo]}), "", 1),
            (json!({"msgtype": "org.example.scan", "body": "a.pdf", "url": "mxc://x/a"}), "", 1),
            (json!({"msgtype": "m.file", "body": "lost.pdf"}), "", 1),
            (json!({"msgtype": "m.location", "body": "Here", "geo_uri": "geo:1,2"}), "Here (geo:1,2)", 0),
        ] {
            let said = Said::read(&content).unwrap();
            assert_eq!((&*said.text.0, said.attachments.len()), (text, files));
        }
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
