//! One transaction of the ledger, consumed by its commit.

use std::ops::{Deref, DerefMut};

use sha2::{Digest, Sha256};
use sotto_common::sql::{self, Durability, IntoQuery, Locks, Sql};

use super::{ContentKey, Ledger, Result, Signals, capacity, signals::Wakes};
use crate::model::{RoomId, Timestamp, limits::Buckets};

/// Proof that a commit is on the disk. An acknowledgement, a call, a send and an audit record each need one.
#[derive(Clone, Copy, Debug)]
pub struct Durable(pub(super) ());

/// Dropping it rolls everything back.
pub struct Transaction<'l> {
    inner: sql::Transaction<'l>,
    pub(super) ledger: &'l Ledger,
    pub now: Timestamp,
    /// Buckets span rooms, so they are written last, in one statement.
    pub buckets: Buckets,
    /// Slots taken, less those freed.
    pub(super) slots: i64,
    pub(super) wakes: Wakes,
}

/// A transaction whose commit waits for the disk.
pub struct DurableTransaction<'l>(Transaction<'l>);

impl Ledger {
    /// For a commit that nothing outside acts on. To lose it in a power cut is the same as a crash just before it.
    pub async fn begin(&self, rooms: &[&RoomId], now: Timestamp) -> Result<Transaction<'_>> {
        self.begin_with(locks_of(rooms), Durability::Lazy, now).await
    }

    pub async fn begin_durable(&self, rooms: &[&RoomId], now: Timestamp) -> Result<DurableTransaction<'_>> {
        Ok(DurableTransaction(self.begin_with(locks_of(rooms), Durability::Durable, now).await?))
    }

    /// It holds up every room, so it is only for what is rare.
    pub async fn begin_exclusive(&self, now: Timestamp) -> Result<DurableTransaction<'_>> {
        Ok(DurableTransaction(self.begin_with(Locks::Everything, Durability::Durable, now).await?))
    }

    /// Commits one statement that needs no lock and may run twice. Returns how many rows it returned.
    pub(super) async fn write(&self, sql: Sql, durability: Durability) -> Result<usize> {
        Ok(self.database.execute(sql, durability).await?.count())
    }

    async fn begin_with(&self, locks: Locks, durability: Durability, now: Timestamp) -> Result<Transaction<'_>> {
        let inner = self.database.begin(locks, durability).await?;
        Ok(Transaction { inner, ledger: self, now, buckets: Buckets::default(), slots: 0, wakes: Wakes::default() })
    }
}

/// Two rooms that share a key only wait for each other.
fn locks_of(rooms: &[&RoomId]) -> Locks {
    let key = |room: &&RoomId| {
        let hash = Sha256::digest(room.as_bytes());
        i32::from_be_bytes([hash[0] >> 1, hash[1], hash[2], hash[3]])
    };
    Locks::Keys(rooms.iter().map(key).collect())
}

impl<'l> Transaction<'l> {
    pub fn key(&self) -> &'l ContentKey {
        &self.ledger.key
    }

    /// It sees what this transaction has written.
    pub async fn read<Q: IntoQuery>(&mut self, query: Q) -> Result<Q::Output> {
        Ok(self.inner.fetch(query).await?)
    }

    pub(super) fn write(&mut self, sql: Sql) {
        self.inner.defer(sql);
    }

    /// Writes at once, and returns how many rows changed.
    pub(super) async fn run(&mut self, sql: Sql) -> Result<u64> {
        Ok(self.inner.run(sql).await?)
    }

    pub async fn commit(mut self) -> Result<()> {
        capacity::save_buckets(&mut self);
        if let Some(announcement) = self.ledger.announcement(&self.wakes) {
            self.write(announcement);
        }
        self.ledger.slots.add(self.slots);
        // Even if the commit fails or its future is dropped: it may have landed, and a needless wake is harmless.
        let _raised = RaiseOnDrop(&self.ledger.signals, self.wakes);
        Ok(self.inner.commit().await?)
    }
}

impl DurableTransaction<'_> {
    pub async fn commit(self) -> Result<Durable> {
        self.0.commit().await?;
        Ok(Durable(()))
    }
}

impl<'l> Deref for DurableTransaction<'l> {
    type Target = Transaction<'l>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for DurableTransaction<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

struct RaiseOnDrop<'a>(&'a Signals, Wakes);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.raise(std::mem::take(&mut self.1));
    }
}
