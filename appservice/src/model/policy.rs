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
    "@_",
    "@bluesky_",
    "@discord_",
    "@facebook_",
    "@gmessages_",
    "@googlechat_",
    "@imessage_",
    "@instagram_",
    "@irc_",
    "@linkedin_",
    "@meta_",
    "@signal_",
    "@slack_",
    "@telegram_",
    "@whatsapp_",
];

pub struct Policy {
    pub allow: Vec<Senders>,
    /// Besides [`BRIDGE_PUPPETS`].
    pub deny: Vec<Senders>,
    /// `None` for any room.
    pub rooms: Option<Vec<RoomId>>,
    pub everywhere: RoomRules,
    pub exceptions: HashMap<RoomId, RoomRules>,
    pub daily_budget_per_person: Option<u32>,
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
        if !is_named && (!is_allowed || is_denied || self.is_blocked_puppet(user)) {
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

    /// Whether anyone at all could use the agent there.
    pub fn works_in(&self, room: &RoomId, is_encrypted: bool) -> bool {
        let is_refused = is_encrypted && self.in_room(room).encryption == Encryption::Refuse;
        !self.allow.is_empty() && !is_refused && self.rooms.as_ref().is_none_or(|rooms| rooms.contains(room))
    }

    /// Only a prefix in `allow` that is as specific as the bridge's own lets its users in.
    fn is_blocked_puppet(&self, user: &UserId) -> bool {
        let is_let_in = |bridge: &str| {
            let mut matching = self.allow.iter().filter(|senders| senders.include(user, str::eq));
            matching.any(|senders| matches!(senders, Senders::Prefix { start, .. } if start.len() >= bridge.len()))
        };
        let lowercase = user.to_ascii_lowercase();
        BRIDGE_PUPPETS.iter().any(|bridge| lowercase.starts_with(bridge) && !is_let_in(bridge))
    }

    pub fn in_room(&self, room: &RoomId) -> RoomRules {
        self.exceptions.get(room).copied().unwrap_or(self.everywhere)
    }
}

#[derive(Clone, Debug)]
pub enum Senders {
    User(UserId),
    Server(String),
    /// The user IDs that start so, on one server or on any.
    Prefix {
        start: String,
        server: Option<String>,
    },
}

impl Senders {
    fn include(&self, user: &UserId, is_same: fn(&str, &str) -> bool) -> bool {
        match self {
            Self::User(named) => is_same(named, user),
            Self::Server(server) => is_same(server, user.server()),
            Self::Prefix { start, server } => {
                user.get(..start.len()).is_some_and(|own| is_same(own, start))
                    && server.as_ref().is_none_or(|server| is_same(server, user.server()))
            }
        }
    }

    /// A server's name that is more likely a person's.
    pub fn unlikely_server(&self, own_server: &str) -> Option<&str> {
        let Self::Server(server) = self else { return None };
        (!server.contains(['.', ':']) && server != own_server).then_some(server)
    }
}

impl Setting for Senders {
    const FORM: Form = Form::Text("user or server");

    fn parse(text: &str) -> Result<Self, String> {
        let senders = match (text.parse::<UserId>(), text.strip_suffix('*')) {
            _ if text.contains([' ', ',']) => Err(String::new()),
            (_, Some(prefix)) if prefix.starts_with('@') && !prefix.contains(['*', ':']) => {
                Ok(Self::Prefix { start: prefix.into(), server: None })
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
            Self::Prefix { start, server: None } => write!(f, "{start}*"),
            Self::Prefix { start, server: Some(server) } => write!(f, "{start}* of {server}"),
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
        Self {
            allow: senders.iter().map(|text| Senders::parse(text).unwrap()).collect(),
            deny: Vec::new(),
            daily_budget_per_person: None,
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

    #[test]
    fn denying_one_user_lets_no_bridge_in_and_only_a_bridges_own_prefix_does() {
        let prefix = |start: &str| Senders::Prefix { start: start.into(), server: Some("home".into()) };
        let deny = ["@spammer:home", "@telegram_9*"].map(|text| Senders::parse(text).unwrap()).into();
        let policy =
            Policy { allow: ["@", "@telegram_", "@_slack_"].map(prefix).into(), deny, ..Policy::allowing(&[]) };
        let admits = |user: &&str| policy.admits(&user.parse().unwrap(), &"!r".parse().unwrap()).is_ok();
        assert!(["@member:home", "@telegram_1:home", "@_slack_1:home"].iter().all(admits));
        assert!(
            !["@spammer:home", "@signal_1:home", "@_irc_1:home", "@telegram_1:away", "@telegram_9:home"]
                .iter()
                .any(admits)
        );
    }
}
