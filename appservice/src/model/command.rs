//! The commands that people type in a room.

use super::{Private, UserId, message::Message};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Help,
    Agents,
    Budget,
    Cancel,
    Ask {
        name: Private<String>,
        text: Private<String>,
    },
    Forget {
        name: Private<String>,
    },
    /// Not typed: a client asks to compare emoji with this user.
    Verify {
        ghost: UserId,
    },
}

impl Command {
    /// Any other word that starts with `!` may be another bot's, and is left alone.
    pub fn of(message: &Message) -> Option<Self> {
        if let Some(user) = &message.verifies {
            return Some(Self::Verify { ghost: user.clone() });
        }
        let text = &message.said.text.0;
        // Clients put a mention first: a pill's name and a colon, or the user ID.
        let after_pill =
            text.split_once(": ").filter(|(name, _)| !message.addressed.is_empty() && !name.contains(['\n', '!']));
        let after_id = text.starts_with('@').then(|| first_word(text));
        Self::parse(after_id.or(after_pill).map_or(text, |(_, rest)| rest))
    }

    fn parse(text: &str) -> Option<Self> {
        let (word, rest) = first_word(text);
        let (name, text) = first_word(rest);
        let name = Private(name.trim_end_matches([':', ',']).to_lowercase());
        Some(match word.strip_prefix('!')?.to_lowercase().as_str() {
            "help" => Self::Help,
            "agents" => Self::Agents,
            "budget" => Self::Budget,
            "cancel" => Self::Cancel,
            "ask" => Self::Ask { name, text: Private(text.into()) },
            "forget" => Self::Forget { name },
            _ => return None,
        })
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim_start().split_once(char::is_whitespace).unwrap_or((text.trim_start(), ""));
    (word, rest.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_starts_the_message_or_follows_a_mention() {
        let ask = Command::Ask { name: Private("helper".into()), text: Private("two\nlines".into()) };
        assert_eq!(Command::parse("!ASK  Helper: two\nlines"), Some(ask));
        for (body, mentioned, expected) in
            [("@a:x !cancel", "", true), ("Demo agent: !cancel", "@a:x", true), ("tip: !cancel", "", false)]
        {
            let content =
                serde_json::json!({"msgtype": "m.text", "body": body, "m.mentions": {"user_ids": [mentioned]}});
            assert_eq!(Command::of(&Message::read(&content).unwrap()) == Some(Command::Cancel), expected, "{body}");
        }
        for ordinary in ["!helpful", "please !help", "!other", "!", ""] {
            assert_eq!(Command::parse(ordinary), None, "{ordinary}");
        }
    }
}
