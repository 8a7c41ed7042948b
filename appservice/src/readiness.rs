//! What this process knows of the homeserver, the sidecars and its ghosts. Stages wait on these, and `service` sets them.

use std::collections::HashSet;

use tokio::{sync::watch, time::Instant};

use crate::model::UserId;

#[derive(Default)]
pub struct Readiness {
    /// The ghosts that are registered and, with a sidecar, have published their keys.
    pub ghosts: watch::Sender<HashSet<UserId>>,
    pub homeserver_is_up: watch::Sender<bool>,
    /// Every room has been read since the homeserver last came up.
    pub is_caught_up: watch::Sender<bool>,
    /// Marked changed when a sidecar comes or goes.
    pub sidecars_changed: watch::Sender<()>,
    /// When the latest transaction came.
    pub pushed: watch::Sender<Option<Instant>>,
}
