//! What the appservice and the sidecar both need. Nothing here knows of keys, agents or jobs.

pub mod backoff;
pub mod body;
pub mod files;
pub mod homeserver;
pub mod layout;
pub mod namespace;
pub mod process;
pub mod settings;
pub mod walls;
