//! The configured agents.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::HeaderName;
use sotto_common::choice_setting;
use strum::{EnumString, IntoStaticStr, VariantNames};
use url::Url;
use uuid::Uuid;

use super::{UserId, digest, file::FilePolicy, history::HistoryPolicy, policy::Policy};

/// By ghost.
pub type Agents = BTreeMap<UserId, Arc<Agent>>;

pub struct Agent {
    pub name: String,
    pub ghost: UserId,
    pub url: Url,
    pub card_url: Option<Url>,
    /// A JWK Set, read with the card.
    pub card_keys: Option<PathBuf>,
    pub policy: Policy,
    pub files: FilePolicy,
    pub history: HistoryPolicy,
    /// What its card says that it is for, once that has been read.
    pub purpose: OnceLock<String>,
    pub display_name: Option<String>,
    pub avatar: Option<PathBuf>,
    pub credentials: Credentials,
    pub protocol: Protocol,
    pub timeouts: Timeouts,
    /// Its own words about a failure may enter a room.
    pub shows_errors: bool,
    /// Its answers are `m.text` outside direct chats too.
    pub notifies: bool,
}

#[derive(Clone, Debug)]
pub struct Protocol {
    /// `None` leaves it to the card.
    pub version: Option<ProtocolVersion>,
    pub extensions: Vec<String>,
    pub offers_context_id: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
pub enum ProtocolVersion {
    #[strum(serialize = "1.0")]
    Current,
    #[strum(serialize = "0.3")]
    Legacy,
}

choice_setting!(ProtocolVersion);

impl Protocol {
    /// What to send as the context of a conversation's first message. An agent that answers in a plain message may
    /// name none of its own.
    pub fn first_context_id(&self, message_id: Uuid) -> Option<String> {
        self.offers_context_id.then(|| Uuid::new_v5(&message_id, b"context").to_string())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub request: Duration,
    pub task: Duration,
    pub input_wait: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { request: Duration::from_mins(5), task: Duration::from_mins(30), input_wait: Duration::from_mins(10) }
    }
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
    /// Changes when a prompt would go somewhere else than it would have when it was admitted.
    pub fn fingerprint(&self) -> String {
        digest(&[&self.ghost, self.url.as_str(), self.card_url.as_ref().map_or("", Url::as_str)])
    }
}

#[cfg(test)]
impl Agent {
    /// With every default, for the users of the server `x`.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            ghost: format!("@agent-{name}:x").parse().unwrap(),
            url: "http://localhost".parse().unwrap(),
            card_url: None,
            card_keys: None,
            policy: Policy::allowing(&["x"]),
            files: FilePolicy::default(),
            history: HistoryPolicy::default(),
            purpose: OnceLock::new(),
            display_name: None,
            avatar: None,
            credentials: Credentials::default(),
            protocol: Protocol { version: None, extensions: Vec::new(), offers_context_id: true },
            timeouts: Timeouts::default(),
            shows_errors: false,
            notifies: false,
        }
    }
}
