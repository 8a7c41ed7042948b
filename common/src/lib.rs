//! What the appservice and the sidecar both need. Nothing here knows of keys, agents or jobs.

pub mod backoff;
pub mod body;
pub mod commands;
mod fail_point;
pub mod files;
pub mod homeserver;
pub mod key_file;
pub mod layout;
pub mod link;
pub mod listen;
pub mod namespace;
pub mod process;
pub mod sandbox;
pub mod settings;
pub mod sql;
pub mod trace;

pub use fail_point::fail_point;
