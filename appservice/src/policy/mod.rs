//! Sotto's decisions, as pure functions. A stage reads the facts, calls one of these, and writes the effects.

pub mod admission;
pub mod cancels;
pub mod commands;
pub mod consent;
pub mod delivery;
pub mod envelopes;
pub mod fairness;
#[cfg(test)]
pub mod fixtures;
pub mod gathering;
pub mod job;
pub mod memberships;
pub mod next_step;
pub mod notices;
pub mod presentation;
pub mod reading;
pub mod rollback;
pub mod routing;

use std::sync::Arc;

use sotto_common::namespace::Namespace;
use tokio::sync::watch;

use crate::model::{
    UserId,
    agent::{Agent, Agents},
    limits::{Conduct, Limits},
};

/// The settings that decisions depend on.
pub struct Rules {
    pub limits: Limits,
    pub conduct: Conduct,
    pub namespace: Namespace,
    /// They change with a reload.
    pub agents: watch::Receiver<Arc<Agents>>,
    pub has_sidecar: bool,
}

impl Rules {
    pub fn agent(&self, ghost: &UserId) -> Option<Arc<Agent>> {
        self.agents.borrow().get(ghost).cloned()
    }
}
