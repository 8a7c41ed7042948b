//! The ledger: the only place where the stages meet, and the only place with SQL. It decides nothing.
//!
//! Each table has a small repository. Its reads are [`Query`]s, which a stage combines into one round trip. Its writes
//! go into a [`Transaction`], which holds the locks of its rooms: within a room, transactions run one at a time.

pub mod audit;
pub mod cancel_requests;
pub mod capacity;
mod columns;
mod content_key;
pub mod controls;
pub mod conversations;
mod effects;
pub mod envelopes;
pub mod events;
pub mod files;
pub mod ghosts;
pub mod history;
pub mod jobs;
mod leases;
pub mod memberships;
pub mod outbox;
mod records;
mod rekey;
mod replicas;
pub mod rooms;
mod schema;
mod signals;
mod transaction;
pub mod upkeep;

use std::sync::atomic::AtomicI64;

pub use content_key::ContentKey;
pub use leases::{Lease, Leased, Queue, Waiting, Work};
pub use records::{Backlog, EventRecord, JobFilter, JobRecord, Records, RoomRecord};
pub use schema::{SCHEMA, embedded};
pub use signals::{Nudged, Signals};
pub use sotto_common::sql::Query;
use sotto_common::{
    key_file::KeyFile,
    sql::{self, Database, IntoQuery, Location},
};
pub use transaction::{Durable, Transaction};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was written.
    #[error("the work is no longer this worker's")]
    LeaseLost,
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

pub struct Ledger {
    database: Database,
    pub key: ContentKey,
    /// Counted for the process, not the row, because SQLite gives a deleted row's number to the next.
    lease_tokens: AtomicI64,
    slots: capacity::SlotCount,
    pub signals: Signals,
}

impl Ledger {
    /// Makes an empty ledger.
    pub async fn create(location: &Location) -> anyhow::Result<()> {
        Database::open(location, &SCHEMA).await?.close().await;
        Ok(())
    }

    /// Opens and migrates the ledger, and takes back the work of owners that are gone.
    pub async fn open(location: &Location, key_file: &KeyFile) -> anyhow::Result<Self> {
        let database = Database::open(location, &SCHEMA).await?;
        let ledger = Self {
            key: rekey::unlock(&database, key_file).await?,
            database,
            lease_tokens: AtomicI64::new(1),
            slots: Default::default(),
            signals: Default::default(),
        };
        ledger.free_orphaned_leases().await?;
        Ok(ledger)
    }

    /// Reads what has been committed, with no lock.
    pub async fn read<Q: IntoQuery>(&self, query: Q) -> Result<Q::Output> {
        Ok(self.database.fetch(query).await?)
    }

    pub async fn close(&self) {
        self.database.close().await;
    }

    #[cfg(test)]
    pub fn database(&self) -> &Database {
        &self.database
    }
}
