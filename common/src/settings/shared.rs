//! The settings that both processes have, each in its own file.

use anyhow::Result;
use secrecy::SecretString;
use tracing::level_filters::LevelFilter;
use url::Url;

use super::{Name, Section, ServerName};
use crate::{
    homeserver::Transport,
    namespace::{DEFAULT_GHOST_PREFIX, Namespace},
};

/// [`Self::read`] says what each means.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SharedSettings {
    pub homeserver: Url,
    pub namespace: Namespace,
    pub as_token: SecretString,
    pub log_level: LevelFilter,
    pub otlp_endpoint: Option<Url>,
}

impl SharedSettings {
    /// The way to the homeserver that these settings describe.
    pub fn transport(&self) -> Result<Transport> {
        Transport::new(self.homeserver.clone(), &self.as_token)
    }

    /// Reads them from the top of a file.
    pub fn read(top: &mut Section) -> Option<Self> {
        let homeserver = top.required("homeserver", "The homeserver's client API.");
        let server =
            top.required::<ServerName>("server_name", "The part of user IDs after the colon. The same in both files.");
        let prefix = top.or(
            "ghost_prefix",
            Name(DEFAULT_GHOST_PREFIX.into()),
            "The start of each ghost's localpart. The same in both files and in the registration.",
        );
        let as_token = top.required("as_token", "What Sotto shows to the homeserver. The same in both files.");
        let log_level = top.or("log_level", LevelFilter::INFO, "The most verbose level that is logged.");
        let otlp_endpoint =
            top.optional("otlp_endpoint", "An OTLP/HTTP collector for traces, like `http://localhost:4318`.");
        let namespace = Namespace { prefix: prefix.0, server: server?.0 };
        Some(Self { homeserver: homeserver?, namespace, as_token: as_token?, log_level, otlp_endpoint })
    }
}
