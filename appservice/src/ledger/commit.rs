//! One transaction of the ledger, consumed by its commit.

use sqlx::{
    Any, FromRow,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use super::{Ledger, Result, Rules, Signals, capacity::Usage, database::Turn, signals::Wakes};
use crate::model::Timestamp;

/// A statement and its bound parameters.
macro_rules! sql {
    ($statement:expr $(, $parameter:expr)* $(,)?) => {
        sqlx::query::<sqlx::Any>($statement)$(.bind($parameter))*
    };
}

pub type Sql<'q> = Query<'q, Any, AnyArguments>;

pub trait Row: for<'r> FromRow<'r, AnyRow> {}
impl<T: for<'r> FromRow<'r, AnyRow>> Row for T {}

/// Dropping it rolls everything back.
pub struct Commit<'l> {
    turn: Turn,
    pub ledger: &'l Ledger,
    pub rules: &'l Rules,
    pub now: Timestamp,
    pub usage: Usage,
    pub wakes: Wakes,
}

impl Ledger {
    pub(super) async fn begin(&self, now: Timestamp) -> Result<Commit<'_>> {
        let (turn, (usage, wakes)) = (self.database.begin().await?, Default::default());
        Ok(Commit { turn, ledger: self, rules: &self.rules, now, usage, wakes })
    }

    /// Runs one statement that only reads.
    pub(super) async fn read<T: Row>(&self, sql: Sql<'_>) -> Result<Vec<T>> {
        rows(&sql.fetch_all(self.database.look().await?.connection()?).await?)
    }

    /// Commits one statement that wakes nobody, and returns how many rows it changed.
    pub(super) async fn write(&self, sql: Sql<'_>) -> Result<u64> {
        let mut turn = self.database.begin().await?;
        let changed = sql.execute(turn.connection()?).await?.rows_affected();
        turn.commit().await?;
        Ok(changed)
    }
}

impl Commit<'_> {
    /// Returns how many rows changed.
    pub async fn run(&mut self, sql: Sql<'_>) -> Result<u64> {
        Ok(sql.execute(self.turn.connection()?).await?.rows_affected())
    }

    pub async fn all<T: Row>(&mut self, sql: Sql<'_>) -> Result<Vec<T>> {
        rows(&sql.fetch_all(self.turn.connection()?).await?)
    }

    pub async fn optional<T: Row>(&mut self, sql: Sql<'_>) -> Result<Option<T>> {
        Ok(self.all(sql).await?.pop())
    }

    pub async fn one<T: Row>(&mut self, sql: Sql<'_>) -> Result<T> {
        Ok(self.optional(sql).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn finish(mut self) -> Result<()> {
        if let Some(announcement) = self.ledger.announcement(&self.wakes) {
            self.run(sql!("SELECT 1 FROM pg_notify($1, $2)", super::replicas::CHANNEL, announcement)).await?;
        }
        // Even if the commit fails or its future is dropped: it may have landed, and a needless wake is harmless.
        let _raised = RaiseOnDrop(&self.ledger.signals, self.wakes);
        Ok(self.turn.commit().await?)
    }
}

struct RaiseOnDrop<'a>(&'a Signals, Wakes);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.raise(std::mem::take(&mut self.1));
    }
}

fn rows<T: Row>(rows: &[AnyRow]) -> Result<Vec<T>> {
    Ok(rows.iter().map(T::from_row).collect::<sqlx::Result<_>>()?)
}
