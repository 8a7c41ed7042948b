//! The ledger: the only place where the stages meet, and the only place with SQL.
//!
//! Each public method is one commit. Commits run one at a time on either database, so the logic is
//! written once. Only a claim runs beside them: it takes unlocked rows, and waits for nothing.

mod admission;
mod audit;
mod cancels;
mod capacity;
mod ciphertexts;
mod columns;
mod commands;
mod commit;
mod controls;
mod conversations;

mod envelopes;
mod intake;
mod interventions;
mod jobs;
mod leases;
mod memberships;
mod notices;
mod outbox;
mod placeholders;
mod records;
mod replicas;
mod rooms;
mod routing;
mod schema;
mod signals;
#[cfg(test)]
mod tests;
mod upkeep;

use std::sync::{Arc, atomic::AtomicI64};

pub use admission::Origin;
pub use cancels::CancelRequest;
use ciphertexts::Ciphertexts;
pub use controls::ControlEnd;

pub use intake::{CatchUp, Transaction};
pub use interventions::Intervention;
pub use leases::{Claimed, Lease, Leased, Queue, Work};
pub use memberships::{Review, RoomGhost, Standing};
pub use outbox::{Delivery, Outgoing};

pub use records::{EventRecord, JobFilter, JobRecord, Records, Waiting};
pub use routing::Concern;
pub use schema::{SCHEMA, embedded};
pub use signals::Signals;
use sotto_common::{
    namespace::Namespace,
    sql::{self, Database, Location},
};
use tokio::sync::watch;

use crate::model::{
    agent::Agents,
    limits::{Conduct, Limits},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The row has moved on under another lease or into another state. Nothing was written.
    #[error("the work is no longer this worker's")]
    Fenced,
    /// The commit may or may not have happened.
    #[error("the ledger failed: {0}")]
    Storage(sql::Error),
}

impl From<sql::Error> for Error {
    fn from(error: sql::Error) -> Self {
        Self::Storage(error)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// What the ledger's decisions depend on, besides its rows.
pub struct Rules {
    pub limits: Limits,
    pub conduct: Conduct,
    pub namespace: Namespace,
    pub agents: watch::Receiver<Arc<Agents>>,
    pub has_sidecar: bool,
}

pub struct Ledger {
    database: Database,
    rules: Rules,

    /// Counted for the process, not the row, because SQLite gives a deleted row's number to the next.
    generations: AtomicI64,

    ciphertexts: Ciphertexts,
    pub signals: Signals,
}

impl Ledger {
    /// Makes an empty ledger.
    pub async fn create(location: &Location) -> anyhow::Result<()> {
        Database::open(location, &SCHEMA).await?.close().await;
        Ok(())
    }

    /// Opens and migrates the ledger, and takes back the work of owners that are gone.
    pub async fn open(location: &Location, rules: Rules) -> anyhow::Result<Self> {
        let database = Database::open(location, &SCHEMA).await?;
        let (ciphertexts, signals) = Default::default();
        let ledger = Self { database, rules, generations: AtomicI64::new(1), ciphertexts, signals };
        ledger.free_orphaned_leases().await?;
        Ok(ledger)
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}
