//! A few connections, opened on demand.
//!
//! sqlx's own pool pings a connection each time that it comes back, which is one more round trip for every use.

use std::{
    future::pending,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use sqlx::{PgConnection, SqliteConnection};
use tokio::{
    sync::{Semaphore, SemaphorePermit, watch},
    time::{sleep, timeout},
};

use super::{Durability, Error, Location, Result, Roll, Sql, postgres, sqlite, value::Rows};
use crate::sql;

/// Under the 60 seconds that the homeserver waits for an acknowledgement.
const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(30);
/// Just above the server's own limit.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(35);
/// SQLite gets one, because the bundled version can corrupt its log when two write and checkpoint at once.
const POSTGRES_CONNECTIONS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    ReadOnly,
    ReadWrite,
}

enum Connection {
    Postgres(PgConnection),
    Sqlite {
        connection: SqliteConnection,
        /// Its last user may have left a transaction open.
        needs_rollback: bool,
        /// `None` until it has been set.
        durability: Option<Durability>,
    },
}

pub struct Pool {
    pub location: Location,
    mode: Mode,
    /// The latest is used first, since it has the most statements prepared.
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
    /// A statement is given up as soon as this shows that the process has been cut off.
    pub roll: Option<watch::Receiver<Roll>>,
}

impl Pool {
    pub fn new(location: &Location, mode: Mode) -> Self {
        let size = if matches!(location, Location::Sqlite(_)) { 1 } else { POSTGRES_CONNECTIONS };
        Self { location: location.clone(), mode, idle: Mutex::default(), permits: Semaphore::new(size), roll: None }
    }

    /// Takes a connection and runs `first` on it. `first` must be safe to run twice: if PostgreSQL has ended the
    /// connection while it was idle, it is run again on a new one.
    pub async fn check_out(&self, first: &Sql, durability: Option<Durability>) -> Result<(Checkout<'_>, Rows)> {
        let permit = timeout(CHECKOUT_TIMEOUT, self.permits.acquire()).await.ok().and_then(|permit| permit.ok());
        let mut checkout =
            Checkout { pool: self, _permit: permit.ok_or(Error::NoAnswer)?, connection: None, is_unfinished: false };
        checkout.connection = self.idle().pop();
        if checkout.connection.is_some() {
            match checkout.start(first, durability).await {
                Err(Error::Driver(_)) if matches!(self.location, Location::Postgres(_)) => self.idle().clear(),
                rows => return Ok((checkout, rows?)),
            }
        }
        checkout.connection = None;
        checkout.connection = Some(Box::pin(self.connect()).await?);
        let rows = checkout.start(first, durability).await?;
        Ok((checkout, rows))
    }

    /// Waits for SQLite to close its files.
    pub async fn close(&self) {
        let _last = self.permits.acquire().await;
        self.permits.close();
        let idle = std::mem::take(&mut *self.idle());
        for connection in idle {
            if let Connection::Sqlite { connection, .. } = connection {
                let _ = sqlx::Connection::close(connection).await;
            }
        }
    }

    async fn connect(&self) -> Result<Connection> {
        Ok(match &self.location {
            Location::Postgres(url) => Connection::Postgres(postgres::connect(url).await?),
            Location::Sqlite(path) => {
                let connection = sqlite::connect(path, self.mode).await?;
                Connection::Sqlite { connection, needs_rollback: false, durability: None }
            }
        })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn cut_off(&self) {
        let Some(mut roll) = self.roll.clone() else { return pending().await };
        let absences = roll.borrow().absences;
        let _ = roll.wait_for(|roll| roll.absences > absences).await;
    }
}

/// Sole use of one connection. What is unfinished when this is dropped is rolled back.
pub struct Checkout<'p> {
    pool: &'p Pool,
    _permit: SemaphorePermit<'p>,
    connection: Option<Connection>,
    is_unfinished: bool,
}

impl Checkout<'_> {
    pub async fn run(&mut self, sql: &Sql) -> Result<Rows> {
        self.is_unfinished = true;
        // Boxed, or every future that awaits a statement would be as large as these.
        let connection = match &mut self.connection {
            Some(Connection::Sqlite { connection, .. }) => return Box::pin(sqlite::run(connection, sql)).await,
            Some(Connection::Postgres(connection)) => connection,
            None => return Err(Error::NoAnswer),
        };
        let pool = self.pool;
        Box::pin(async {
            tokio::select! {
                biased;
                rows = postgres::run(connection, sql) => rows,
                () = pool.cut_off() => Err(Error::NoAnswer),
                () = sleep(STATEMENT_TIMEOUT) => Err(Error::NoAnswer),
            }
        })
        .await
    }

    /// Gives the connection back with no transaction open.
    pub fn finish(mut self) {
        self.is_unfinished = false;
    }

    async fn start(&mut self, first: &Sql, wanted: Option<Durability>) -> Result<Rows> {
        self.is_unfinished = true;
        if let Some(Connection::Sqlite { connection, needs_rollback, durability }) = &mut self.connection {
            if std::mem::take(needs_rollback) {
                // It fails if no transaction is open.
                let _ = Box::pin(sqlite::run(connection, &sql!("ROLLBACK"))).await;
            }
            if let Some(wanted) = wanted.filter(|wanted| *durability != Some(*wanted)) {
                *durability = None;
                Box::pin(sqlite::run(connection, &sqlite::set_durability(wanted))).await?;
                *durability = Some(wanted);
            }
        }
        self.run(first).await
    }
}

impl Drop for Checkout<'_> {
    fn drop(&mut self) {
        match self.connection.take() {
            Some(Connection::Sqlite { connection, durability, .. }) => {
                self.pool.idle().push(Connection::Sqlite {
                    connection,
                    needs_rollback: self.is_unfinished,
                    durability,
                });
            }
            Some(connection) if !self.is_unfinished => self.pool.idle().push(connection),
            // Closing it rolls back, and frees its locks.
            _ => {}
        }
    }
}
