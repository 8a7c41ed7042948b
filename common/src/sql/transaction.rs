//! A transaction, which saves round trips by sending its writes together.

use super::{Database, IntoQuery, Result, Row, Sql, pool::Checkout, postgres, value::Rows};
use crate::sql;

/// Whether a commit waits for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// It survives a power cut, and so does every commit before it.
    Durable,
    /// It survives the process. On SQLite a power cut may undo it, which is the same as a crash just before it.
    /// PostgreSQL makes it durable all the same, because the process can outlive a crash of the server.
    Lazy,
}

/// What a transaction waits for on PostgreSQL. On SQLite, transactions run one at a time.
pub enum Locks {
    /// Nothing but the rows that it writes.
    None,
    /// Any other that holds one of these keys, or everything.
    Keys(Vec<i32>),
    /// Any other that holds a lock.
    Everything,
}

/// Dropping it rolls everything back.
pub struct Transaction<'d> {
    database: &'d Database,
    connection: Checkout<'d>,
    deferred: Vec<Sql>,
}

impl Database {
    /// Returns once it has its locks.
    pub async fn begin(&self, locks: Locks, durability: Durability) -> Result<Transaction<'_>> {
        let begin = if self.is_shared() { postgres::begin(locks) } else { sql!("BEGIN") };
        let (connection, _) = self.pool.check_out(&begin, Some(durability)).await?;
        Ok(Transaction { database: self, connection, deferred: Vec::new() })
    }

    /// Reads outside any transaction. All of the query sees one moment.
    pub async fn fetch<Q: IntoQuery>(&self, query: Q) -> Result<Q::Output> {
        let mut query = query.into_query();
        let (statements, is_combined) = self.for_the_wire(std::mem::take(&mut query.statements));
        let [first, rest @ ..] = &statements[..] else { return query.finish(Vec::new()) };
        let (mut connection, rows) = self.pool.check_out(first, None).await?;
        let mut results = vec![rows];
        for sql in rest {
            results.push(connection.run(sql).await?);
        }
        connection.finish();
        query.finish(from_the_wire(results, is_combined)?)
    }

    /// Commits one statement by itself, which may be run twice.
    pub async fn execute(&self, sql: Sql, durability: Durability) -> Result<Rows> {
        let (connection, rows) = self.pool.check_out(&sql, Some(durability)).await?;
        connection.finish();
        Ok(rows)
    }

    /// The statements to send, and whether they are one that stands for several.
    fn for_the_wire(&self, reads: Vec<Sql>) -> (Vec<Sql>, bool) {
        if self.is_shared() && reads.len() > 1 { (vec![postgres::combine_reads(reads)], true) } else { (reads, false) }
    }
}

fn from_the_wire(mut results: Vec<Rows>, is_combined: bool) -> Result<Vec<Rows>> {
    if is_combined { postgres::split_results(results.pop().unwrap_or_default()) } else { Ok(results) }
}

impl Transaction<'_> {
    /// Runs the write before the next read, or with the commit.
    pub fn defer(&mut self, write: Sql) {
        self.deferred.push(write);
    }

    /// It sees every write before it.
    pub async fn fetch<Q: IntoQuery>(&mut self, query: Q) -> Result<Q::Output> {
        let mut query = query.into_query();
        let (statements, is_combined) = self.database.for_the_wire(std::mem::take(&mut query.statements));
        let mut results = Vec::new();
        for sql in statements {
            self.flush().await?;
            results.push(self.connection.run(&sql).await?);
        }
        query.finish(from_the_wire(results, is_combined)?)
    }

    /// Returns how many rows changed.
    pub async fn run(&mut self, sql: Sql) -> Result<u64> {
        self.flush().await?;
        Ok(self.connection.run(&sql).await?.changed)
    }

    /// Returns the statement's rows.
    pub async fn all<T: Row>(&mut self, sql: Sql) -> Result<Vec<T>> {
        self.flush().await?;
        self.connection.run(&sql).await?.read()
    }

    /// After an error, it may or may not have happened.
    pub async fn commit(mut self) -> Result<()> {
        self.run(sql!("COMMIT")).await?;
        self.connection.finish();
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let mut writes = std::mem::take(&mut self.deferred);
        if self.database.is_shared() {
            writes = postgres::combine_writes(writes, self.database.schema.tables);
        }
        for write in writes {
            self.connection.run(&write).await?;
        }
        Ok(())
    }
}
