//! What every stage works with, and what can get in its way.

use std::{
    collections::HashSet,
    sync::{Arc, MutexGuard, PoisonError},
    time::Duration,
};

use sotto_common::backoff::Backoff;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    backend::Backends,
    config::Config,
    delegate::DisplayNames,
    homeserver::{self, Homeserver},
    ledger::{self, Ledger},
    model::{
        UserId,
        agent::{Agent, Agents},
    },
    sidecar::{self, Sidecar},
    telemetry::Metrics,
};

/// Work is also made due at once when the homeserver or the sidecar comes back.
const RETRY: Backoff = Backoff::millis(100, 30_000);

pub struct Context {
    pub config: Config,
    pub ledger: Ledger,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub backends: Backends,
    pub display_names: DisplayNames,
    pub metrics: Metrics,
    /// A room's pins are one list, which is read and written whole.
    pub pinning: Mutex<()>,
    pub agents: watch::Sender<Arc<Agents>>,
    /// The ghosts that are registered and, with a sidecar, have published their keys.
    pub ready_ghosts: watch::Sender<HashSet<UserId>>,
    pub homeserver_is_up: watch::Sender<bool>,
    /// Every room has been read since the homeserver last came up.
    pub is_caught_up: watch::Sender<bool>,
    /// Marked changed when a sidecar comes or goes.
    pub sidecars_changed: watch::Sender<()>,
    /// When the latest transaction came.
    pub pushed: watch::Sender<Option<Instant>>,
    /// The settings file as it was last read.
    settings_text: std::sync::Mutex<Option<Vec<u8>>>,
    /// No new work starts once this is cancelled.
    pub draining: CancellationToken,
}

impl Context {
    pub async fn new(config: Config, settings_text: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let (agents, rules) = config.rules();

        Ok(Self {
            ledger: Ledger::open(&config.ledger, rules).await?,
            homeserver: Homeserver::new(config.shared.transport()?, config.appservice_id.clone()),
            sidecar: Sidecar::new(&config.sidecars, &config.folder)?,
            backends: Backends::new(config.concurrency / 2, None)?,
            display_names: DisplayNames::default(),
            metrics: Metrics::new(),
            pinning: Default::default(),
            agents,
            ready_ghosts: Default::default(),
            homeserver_is_up: Default::default(),
            is_caught_up: Default::default(),
            sidecars_changed: Default::default(),
            pushed: Default::default(),
            settings_text: settings_text.into(),
            draining: Default::default(),
            config,
        })
    }

    pub fn settings_text(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.settings_text.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn agent(&self, ghost: &UserId) -> Option<Arc<Agent>> {
        self.agents.borrow().get(ghost).cloned()
    }
}

/// Why work was not done. Unless it is final, it is tried again.
#[derive(Debug, thiserror::Error)]
pub enum Setback {
    #[error(transparent)]
    Ledger(#[from] ledger::Error),
    #[error(transparent)]
    Homeserver(#[from] homeserver::Error),
    #[error(transparent)]
    Sidecar(#[from] sidecar::Error),
    #[error("{0}")]
    Waiting(String),
    #[error("{0}")]
    Impossible(&'static str),
}

impl Setback {
    pub fn waiting_for(what: &str) -> Self {
        Self::Waiting(format!("waiting for {what}"))
    }

    /// Whether this very request was refused, so that trying again cannot help.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Homeserver(error) => error.is_final(),
            Self::Sidecar(error) => error.is_final(),
            Self::Impossible(_) => true,
            Self::Ledger(_) | Self::Waiting(_) => false,
        }
    }

    pub fn has_lost_lease(&self) -> bool {
        matches!(self, Self::Ledger(ledger::Error::Fenced))
    }

    pub fn delay(&self, earlier_failures: u32) -> Duration {
        RETRY.delay(earlier_failures).max(self.retry_after().unwrap_or_default())
    }

    /// How long the homeserver asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Homeserver(error) => error.retry_after(),
            Self::Sidecar(error) => error.retry_after(),
            _ => None,
        }
    }
}
