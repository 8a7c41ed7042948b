//! One transaction of the ledger, consumed by its commit.

use sotto_common::sql::{self, Row, Sql, Turn};

use super::{Ledger, Result, Rules, Signals, capacity::Usage, signals::Wakes};
use crate::model::Timestamp;

/// Dropping it rolls everything back.
pub struct Commit<'l> {
    turn: Turn<'l>,
    pub ledger: &'l Ledger,
    pub rules: &'l Rules,
    pub now: Timestamp,
    pub usage: Usage,
    pub wakes: Wakes,
}

impl Ledger {
    /// Begins a commit that runs alone, across replicas too.
    pub(super) async fn begin(&self, now: Timestamp) -> Result<Commit<'_>> {
        Ok(self.commit_in(self.database.begin_alone().await?, now))
    }

    pub(super) fn commit_in<'l>(&'l self, turn: Turn<'l>, now: Timestamp) -> Commit<'l> {
        Commit { turn, ledger: self, rules: &self.rules, now, usage: Usage::default(), wakes: Wakes::default() }
    }

    /// Runs one statement that only reads.
    pub(super) async fn read<T: Row>(&self, sql: Sql) -> Result<Vec<T>> {
        Ok(self.database.read(sql).await?)
    }

    /// Commits one statement that wakes nobody, and returns how many rows it changed.
    pub(super) async fn write(&self, sql: Sql) -> Result<u64> {
        let mut turn = self.database.begin_alone().await?;
        let changed = turn.run(sql).await?;
        Ok(turn.commit().await.map(|()| changed)?)
    }
}

impl<'l> Commit<'l> {
    /// Returns how many rows changed.
    pub async fn run(&mut self, sql: Sql) -> Result<u64> {
        Ok(self.turn.run(sql).await?)
    }

    pub async fn all<T: Row>(&mut self, sql: Sql) -> Result<Vec<T>> {
        Ok(self.turn.all(sql).await?)
    }

    pub async fn optional<T: Row>(&mut self, sql: Sql) -> Result<Option<T>> {
        Ok(self.all(sql).await?.pop())
    }

    pub async fn one<T: Row>(&mut self, sql: Sql) -> Result<T> {
        Ok(self.optional(sql).await?.ok_or(sql::Error::Damaged)?)
    }

    /// Returns once this commit, and every one before it, is durable.
    pub async fn finish(self) -> Result<()> {
        let database = &self.ledger.database;
        self.finish_lazily().await?;
        database.sync().await;
        Ok(())
    }

    /// For a commit that nothing outside hears of before a later [`Self::finish`]. To lose it in a power cut
    /// is then the same as a crash just before it.
    pub async fn finish_lazily(self) -> Result<()> {
        self.finish_by(Turn::commit_lazily).await
    }

    /// For a lazy commit that is made again if it is lost, since every queue and room is woken once PostgreSQL is back.
    pub async fn finish_tentatively(self) -> Result<()> {
        // An audit record is written out with no later commit before it.
        if self.wakes.audit { self.finish_lazily().await } else { self.finish_by(Turn::commit_tentatively).await }
    }

    async fn finish_by<F: Future<Output = sql::Result<()>>>(mut self, commit: fn(Turn<'l>) -> F) -> Result<()> {
        if self.usage.change != 0 {
            self.run(sql!("UPDATE bridge_ledger SET used_slots = used_slots + $1", self.usage.change)).await?;
        }
        if let Some(announcement) = self.ledger.announcement(&self.wakes) {
            self.run(announcement).await?;
        }
        // Even if the commit fails or its future is dropped: it may have landed, and a needless wake is harmless.
        let _raised = RaiseOnDrop(&self.ledger.signals, self.wakes);
        Ok(commit(self.turn).await?)
    }
}

struct RaiseOnDrop<'a>(&'a Signals, Wakes);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.raise(std::mem::take(&mut self.1));
    }
}
