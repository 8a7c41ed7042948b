//! The configured agents, and who may invoke each.

use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc};

use http::HeaderName;
use sotto_common::settings::{ServerName, Setting};
use url::Url;

use super::{UserId, digest};

/// By ghost.
pub type Agents = BTreeMap<UserId, Arc<Agent>>;

pub struct Agent {
    pub name: String,
    pub ghost: UserId,
    pub url: Url,
    pub card_url: Option<Url>,
    pub allow: Vec<Senders>,
    pub display_name: Option<String>,
    pub avatar: Option<PathBuf>,
    pub credentials: Credentials,
}

/// Where the secrets are. They are read with the card, so that a changed file takes effect by itself.
#[derive(Default)]
pub struct Credentials {
    pub headers: Vec<Header>,
    pub ca: Option<PathBuf>,
    /// The certificate and its key.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
}

pub struct Header {
    pub name: HeaderName,
    pub prefix: &'static str,
    pub source: SecretSource,
}

pub enum SecretSource {
    File(PathBuf),
    Variable(String),
}

impl Agent {
    /// With every optional setting at its default.
    pub fn new(name: String, ghost: UserId, url: Url, allow: Vec<Senders>) -> Self {
        Self {
            name,
            ghost,
            url,
            card_url: None,
            allow,
            display_name: None,
            avatar: None,
            credentials: Credentials::default(),
        }
    }

    /// Changes when a prompt would go somewhere else than it would have when it was admitted.
    pub fn fingerprint(&self) -> String {
        digest(&[&self.ghost, self.url.as_str(), self.card_url.as_ref().map_or("", Url::as_str)])
    }

    pub fn allows(&self, user: &UserId) -> bool {
        self.allow.iter().any(|senders| match senders {
            Senders::User(allowed) => allowed == user,
            Senders::Server(server) => server == user.server(),
        })
    }
}

#[derive(Clone, Debug)]
pub enum Senders {
    User(UserId),
    Server(String),
}

impl Setting for Senders {
    fn parse(text: &str) -> Result<Self, String> {
        let senders = match text.parse::<UserId>() {
            Ok(user) if text.contains('*') => Err(user.to_string()),
            Ok(user) => ServerName::parse(user.server()).map(|_| Self::User(user)),
            Err(_) => ServerName::parse(text).map(|server| Self::Server(server.0)),
        };
        senders.map_err(|_| "expected a user, like @ada:example.org, or a server, like example.org".into())
    }
}

impl fmt::Display for Senders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(user) => write!(f, "{user}"),
            Self::Server(server) => write!(f, "any user of {server}"),
        }
    }
}
