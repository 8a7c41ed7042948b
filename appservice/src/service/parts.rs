//! All that the running service is made of. Each stage is handed only what it uses.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    backend::Backends,
    clock,
    config::Config,
    delegate::Delegation,
    derive::Derivation,
    homeserver::Homeserver,
    intake::{
        Ciphertexts, Recorder, api::Api, catch_up::CatchUp, history_requests::HistoryRequests, memberships::Reviews,
        moderators::Moderators,
    },
    ledger::{Ledger, upkeep},
    memory::Budget,
    model::{UserId, agent::Agents},
    policy::Rules,
    readiness::Readiness,
    reply::Replies,
    rollback::RollbackGuard,
    sidecar::Sidecar,
    telemetry::Metrics,
};

pub struct Service {
    pub config: Config,
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub backends: Arc<Backends>,
    pub metrics: Arc<Metrics>,
    pub readiness: Arc<Readiness>,
    pub agents: watch::Sender<Arc<Agents>>,
    /// No new work starts once this is cancelled.
    pub draining: CancellationToken,
    budget: Arc<Budget>,
    rollbacks: Arc<RollbackGuard>,
    ciphertexts: Arc<Ciphertexts>,
    /// The settings file as it was last read.
    settings_text: Mutex<Option<Vec<u8>>>,
}

impl Service {
    pub async fn new(config: Config, settings_text: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let (agents, rules) = config.rules();
        let (rules, homeserver) = (Arc::new(rules), config.homeserver()?);
        let ledger = Arc::new(Ledger::open(&config.ledger, &config.ledger_key).await?);
        upkeep::disown_earlier_stamps(&ledger, clock::now()).await?;
        Ok(Self {
            rollbacks: Arc::new(RollbackGuard::new(ledger.clone(), rules.clone(), homeserver.clone())),
            ledger,
            rules,
            homeserver,
            sidecar: Sidecar::new(&config.sidecars, &config.folder)?,
            backends: Arc::new(Backends::new(config.concurrency / 2, None)?),
            metrics: Arc::new(Metrics::new()),
            readiness: Arc::default(),
            agents,
            draining: CancellationToken::new(),
            budget: Arc::default(),
            ciphertexts: Arc::default(),
            settings_text: settings_text.into(),
            config,
        })
    }

    pub fn settings_text(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.settings_text.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The ghosts whose agents did not respond to the latest try.
    pub fn agents_down(&self) -> Vec<UserId> {
        self.agents.borrow().keys().filter(|ghost| self.backends.is_down(ghost)).cloned().collect()
    }

    pub fn api(&self) -> Api {
        Api {
            recorder: self.recorder(),
            homeserver: self.homeserver.clone(),
            hs_token: self.config.hs_token.clone(),
            readiness: self.readiness.clone(),
            metrics: self.metrics.clone(),
        }
    }

    pub fn catch_up(&self) -> CatchUp {
        CatchUp {
            recorder: self.recorder(),
            homeserver: self.homeserver.clone(),
            readiness: self.readiness.clone(),
            rollbacks: self.rollbacks.clone(),
            interval: self.config.catch_up_interval,
        }
    }

    pub fn reviews(&self) -> Reviews {
        Reviews {
            recorder: self.recorder(),
            homeserver: self.homeserver.clone(),
            sidecar: self.sidecar.clone(),
            readiness: self.readiness.clone(),
        }
    }

    pub fn moderators(&self) -> Moderators {
        Moderators { ledger: self.ledger.clone(), rules: self.rules.clone(), homeserver: self.homeserver.clone() }
    }

    pub fn history_requests(&self) -> HistoryRequests {
        HistoryRequests { ledger: self.ledger.clone(), rules: self.rules.clone(), homeserver: self.homeserver.clone() }
    }

    pub fn derivation(&self) -> Derivation {
        Derivation {
            ledger: self.ledger.clone(),
            rules: self.rules.clone(),
            homeserver: self.homeserver.clone(),
            sidecar: self.sidecar.clone(),
            ciphertexts: self.ciphertexts.clone(),
            readiness: self.readiness.clone(),
        }
    }

    pub fn delegation(&self) -> Delegation {
        Delegation {
            ledger: self.ledger.clone(),
            rules: self.rules.clone(),
            homeserver: self.homeserver.clone(),
            sidecar: self.sidecar.clone(),
            backends: self.backends.clone(),
            rollbacks: self.rollbacks.clone(),
            access: Default::default(),
            budget: self.budget.clone(),
            timeouts: self.config.timeouts,
            readiness: self.readiness.clone(),
            draining: self.draining.clone(),
        }
    }

    pub fn replies(&self) -> Replies {
        Replies {
            ledger: self.ledger.clone(),
            rules: self.rules.clone(),
            homeserver: self.homeserver.clone(),
            sidecar: self.sidecar.clone(),
            budget: self.budget.clone(),
            readiness: self.readiness.clone(),
            pinning: Default::default(),
        }
    }

    fn recorder(&self) -> Recorder {
        Recorder { ledger: self.ledger.clone(), rules: self.rules.clone(), ciphertexts: self.ciphertexts.clone() }
    }
}
