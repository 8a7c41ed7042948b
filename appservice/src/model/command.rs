//! The commands that people type in a room.

use super::{
    Private, UserId,
    history::Holder,
    message::Message,
    words::{self, Name},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Help,
    Agents,
    Budget,
    Cancel,
    /// `name` is empty if a mention names the agent.
    Ask {
        name: Private<String>,
        text: Private<String>,
    },
    Forget {
        name: Private<String>,
    },
    Recap {
        count: Option<usize>,
        text: Private<String>,
    },
    /// Whom it is about, and whether it is `on`. `None` if it is mistyped.
    History(Option<(Holder, bool)>),
    /// Not typed: a client asks to compare emoji with this user.
    Verify {
        ghost: UserId,
    },
}

impl Command {
    /// Also returns the ghosts that are mentioned before it or straight after it. Any other word that starts with `!`
    /// may be another bot's, and is left alone.
    pub fn of(message: &Message, is_ghost: impl Fn(&UserId) -> bool) -> Option<(Self, Vec<UserId>)> {
        if let Some(user) = &message.verifies {
            return Some((Self::Verify { ghost: user.clone() }, Vec::new()));
        }
        let names = message.names_of(&is_ghost);
        let (mut ghosts, mut text) = words::leading(&message.said.text.0, &names);
        // A client that sends no pill has only its list of mentions say who "Name: " is.
        if message.named.is_empty()
            && let Some(listed) = names.first()
            && let Some((_, rest)) = text.split_once(": ").filter(|(name, _)| !name.contains(['\n', '!']))
        {
            (ghosts, text) = (vec![listed.user.clone()], rest);
        }
        Self::parse(text, &names, ghosts)
    }

    fn parse(text: &str, names: &[&Name], mut ghosts: Vec<UserId>) -> Option<(Self, Vec<UserId>)> {
        let (word, rest) = first_word(text);
        let word = word.strip_prefix('!')?.to_lowercase();
        let (mentioned, arguments) = words::leading(rest, names);
        ghosts.extend(mentioned);
        let (first, rest) = first_word(arguments);
        let (name, after_name) = match ghosts.is_empty() {
            true => (first.trim_end_matches([':', ',']).to_lowercase(), rest),
            false => (String::new(), arguments),
        };
        let command = match &*word {
            "help" => Self::Help,
            "agents" => Self::Agents,
            "budget" => Self::Budget,
            "cancel" => Self::Cancel,
            "ask" => Self::Ask { name: Private(name), text: Private(after_name.into()) },
            "forget" => Self::Forget { name: Private(name) },
            "recap" => {
                let is_number = !first.is_empty() && first.bytes().all(|byte| byte.is_ascii_digit());
                let count = is_number.then(|| first.parse().unwrap_or(usize::MAX));
                Self::Recap { count, text: Private(if is_number { rest } else { arguments }.into()) }
            }
            "history" => Self::History(history_choice(&words::without(arguments, names.into()).to_lowercase())),
            _ => return None,
        };
        Some((command, ghosts))
    }
}

fn history_choice(arguments: &str) -> Option<(Holder, bool)> {
    match Vec::from_iter(arguments.trim_end_matches(['.', '!']).split_whitespace())[..] {
        [switch @ ("on" | "off")] => Some((Holder::Room, switch == "on")),
        ["me", switch @ ("on" | "off")] | [switch @ ("on" | "off"), "me"] => Some((Holder::Sender, switch == "on")),
        _ => None,
    }
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.trim_start().split_once(char::is_whitespace).unwrap_or((text.trim_start(), ""));
    (word, rest.trim_start())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn typed(body: &str, pill: Option<&str>) -> Option<(Command, usize)> {
        let mut content = json!({"msgtype": "m.text", "body": body, "m.mentions": {"user_ids": [pill]}});
        if let Some(user) = pill.filter(|_| !body.starts_with("Listed")) {
            content["format"] = "org.matrix.custom.html".into();
            content["formatted_body"] = format!("<a href='https://matrix.to/#/{user}'>Demo agent</a>").into();
        }
        let (command, ghosts) = Command::of(&Message::read(&content).unwrap(), |user| &**user == "@a:x")?;
        Some((command, ghosts.len()))
    }

    #[test]
    fn a_command_starts_the_message_or_follows_any_clients_mention_of_a_ghost() {
        for mention in ["@a:x", "Demo agent:", "[@a:x](https://matrix.to/#/@a:x)", "@[Demo agent]", "Listed only:"] {
            assert_eq!(typed(&format!("{mention} !cancel"), Some("@a:x")), Some((Command::Cancel, 1)), "{mention}");
        }
        assert_eq!(typed("Demo agent: !history me off", Some("@person:x")), None);
        for ordinary in ["!helpful", "please !help", "tip: !cancel", "!other", "!", ""] {
            assert_eq!(typed(ordinary, None), None, "{ordinary}");
        }
    }

    #[test]
    fn its_arguments_are_read() {
        let own = |text: &str| Private(text.to_owned());
        for (body, pill, expected) in [
            ("!ASK  Helper: two\nlines", None, Command::Ask { name: own("helper"), text: own("two\nlines") }),
            ("!ask Demo agent b is down", Some("@a:x"), Command::Ask { name: own(""), text: own("b is down") }),
            ("!recap", None, Command::Recap { count: None, text: own("") }),
            ("!recap 20 Who won?", None, Command::Recap { count: Some(20), text: own("Who won?") }),
            ("!recap 3rd quarter", None, Command::Recap { count: None, text: own("3rd quarter") }),
            ("!History me OFF.", None, Command::History(Some((Holder::Sender, false)))),
            ("!history on Demo agent", Some("@a:x"), Command::History(Some((Holder::Room, true)))),
            ("!history of Rome", None, Command::History(None)),
        ] {
            assert_eq!(typed(body, pill).unwrap().0, expected, "{body}");
        }
    }
}
