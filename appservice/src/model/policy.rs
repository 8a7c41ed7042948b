//! Who may use an agent, where, and how much.

use std::{collections::HashMap, fmt};

use sotto_common::{
    choice_setting,
    settings::{Form, ServerName, Setting},
};
use strum::{EnumString, IntoStaticStr, VariantNames};

use super::{
    RoomId, UserId,
    job::{Arrival, JobEnd},
};

/// A puppet has a local user ID, but speaks for a stranger on another network. The specification asks
/// appservices to start their users with `_`.
pub const BRIDGE_PUPPETS: [&str; 15] = [
    "@_*",
    "@bluesky_*",
    "@discord_*",
    "@facebook_*",
    "@gmessages_*",
    "@googlechat_*",
    "@imessage_*",
    "@instagram_*",
    "@irc_*",
    "@linkedin_*",
    "@meta_*",
    "@signal_*",
    "@slack_*",
    "@telegram_*",
    "@whatsapp_*",
];

pub struct Policy {
    pub allow: Vec<Senders>,
    pub deny: Vec<Senders>,
    /// `None` for any room.
    pub rooms: Option<Vec<RoomId>>,
    pub everywhere: RoomRules,
    pub exceptions: HashMap<RoomId, RoomRules>,
    pub credential_scan: CredentialScan,
}

#[derive(Clone, Copy)]
pub struct RoomRules {
    pub encryption: Encryption,
    pub daily_budget: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Encryption {
    Allow,
    Require,
    Refuse,
}

#[derive(Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Prod,
    Dev,
}

#[derive(Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum CredentialScan {
    Mask,
    Off,
}

choice_setting!(Encryption, Stage, CredentialScan);

impl Policy {
    /// Whether the user may invite the agent to the room, and use it there.
    pub fn admits(&self, user: &UserId, room: &RoomId) -> Result<(), JobEnd> {
        let is_named = self.allow.iter().any(|senders| matches!(senders, Senders::User(named) if named == user));
        let is_allowed = self.allow.iter().any(|senders| senders.include(user, str::eq));
        // A refusal holds however its writer used capitals.
        let is_denied = self.deny.iter().any(|senders| senders.include(user, str::eq_ignore_ascii_case));
        if !is_named && (!is_allowed || is_denied) {
            Err(JobEnd::SenderNotAllowed)
        } else if self.rooms.as_ref().is_some_and(|rooms| !rooms.contains(room)) {
            Err(JobEnd::RoomNotAllowed)
        } else {
            Ok(())
        }
    }

    /// The same, for a prompt that has come in this way.
    pub fn takes(&self, user: &UserId, room: &RoomId, arrived_as: Arrival) -> Result<(), JobEnd> {
        self.admits(user, room)?;
        match (self.in_room(room).encryption, arrived_as) {
            (Encryption::Require, Arrival::Clear) => Err(JobEnd::EncryptionRequired),
            (Encryption::Refuse, Arrival::Encrypted) => Err(JobEnd::EncryptionRefused),
            _ => Ok(()),
        }
    }

    pub fn in_room(&self, room: &RoomId) -> RoomRules {
        self.exceptions.get(room).copied().unwrap_or(self.everywhere)
    }
}

#[derive(Clone, Debug)]
pub enum Senders {
    User(UserId),
    Server(String),
    /// The start of a user ID on any server.
    Prefix(String),
}

impl Senders {
    fn include(&self, user: &UserId, is_same: fn(&str, &str) -> bool) -> bool {
        match self {
            Self::User(named) => is_same(named, user),
            Self::Server(server) => is_same(server, user.server()),
            Self::Prefix(prefix) => user.get(..prefix.len()).is_some_and(|start| is_same(start, prefix)),
        }
    }
}

impl Setting for Senders {
    const FORM: Form = Form::Text("user or server");

    fn parse(text: &str) -> Result<Self, String> {
        let senders = match (text.parse::<UserId>(), text.strip_suffix('*')) {
            _ if text.contains([' ', ',']) => Err(String::new()),
            (_, Some(prefix)) if prefix.starts_with('@') && !prefix.contains(['*', ':']) => {
                Ok(Self::Prefix(prefix.into()))
            }
            (Ok(_), _) if text.contains('*') => Err(String::new()),
            (Ok(user), _) => ServerName::parse(user.server()).map(|_| Self::User(user)),
            (Err(_), _) => ServerName::parse(text).map(|server| Self::Server(server.0)),
        };
        senders.map_err(|_| "expected a user, like @ada:example.org, or a server, like example.org".into())
    }
}

impl fmt::Display for Senders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(user) => write!(f, "{user}"),
            Self::Server(server) => write!(f, "any user of {server}"),
            Self::Prefix(prefix) => write!(f, "{prefix}*"),
        }
    }
}

impl Setting for RoomId {
    const FORM: Form = Form::Text("room ID");
    const EXAMPLE: &str = "!room";

    fn parse(text: &str) -> Result<Self, String> {
        let id = text.parse().ok().filter(|_| !text.contains([' ', ',']));
        id.ok_or("expected a room's ID, which starts with `!` and has no spaces; an alias will not do".into())
    }
}

#[cfg(test)]
impl Policy {
    /// The defaults, for these senders.
    pub fn allowing(senders: &[&str]) -> Self {
        let parse = |texts: &[&str]| texts.iter().map(|text| Senders::parse(text).unwrap()).collect();
        Self {
            allow: parse(senders),
            deny: parse(&BRIDGE_PUPPETS),
            rooms: None,
            everywhere: RoomRules { encryption: Encryption::Allow, daily_budget: None },
            exceptions: HashMap::new(),
            credential_scan: CredentialScan::Mask,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_and_puppets_are_denied_until_they_are_named() {
        let policy = Policy::allowing(&["home", "@guest:away", "@telegram_7:home"]);
        let admits = |user: &str| policy.admits(&user.parse().unwrap(), &"!r".parse().unwrap()).is_ok();
        assert!(["@member:home", "@guest:away", "@telegram_7:home", "@telegram:home"].into_iter().all(admits));
        assert!(
            !["@other:away", "@member:home.evil", "@telegram_8:home", "@_irc_x:home", "@Telegram_9:home"]
                .into_iter()
                .any(admits)
        );
    }
}
