//! The configured agents.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use http::HeaderName;

use url::Url;

use super::{UserId, digest, policy::Policy};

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
    /// Changes when a prompt would go somewhere else than it would have when it was admitted.
    pub fn fingerprint(&self) -> String {
        digest(&[&self.ghost, self.url.as_str(), self.card_url.as_ref().map_or("", Url::as_str)])
    }
}
