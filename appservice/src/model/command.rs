//! The commands that people type in a room.

use super::Private;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Help,
    Agents,
    Cancel,
    Ask { name: Private<String>, text: Private<String> },
    Forget { name: Private<String> },
}

impl Command {
    /// Any other word that starts with `!` may be another bot's, and is left alone.
    pub fn parse(text: &str) -> Option<Self> {
        let (mut word, mut rest) = first_word(text);
        // Clients put the mention first.
        if word.starts_with('@') {
            (word, rest) = first_word(rest);
        }
        let (name, text) = first_word(rest);
        let name = Private(name.trim_end_matches([':', ',']).to_lowercase());
        Some(match word.strip_prefix('!')?.to_lowercase().as_str() {
            "help" => Self::Help,
            "agents" => Self::Agents,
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
        assert_eq!(Command::parse("@agent-a:x !cancel"), Some(Command::Cancel));
        for ordinary in ["!helpful", "please !help", "!other", "!", ""] {
            assert_eq!(Command::parse(ordinary), None, "{ordinary}");
        }
    }
}
