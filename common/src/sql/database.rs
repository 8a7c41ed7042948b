//! A process's one connection to its database.
//!
//! Commits run one at a time, so a pool would only add round trips. And this SQLite can corrupt its
//! log when two connections write and checkpoint at once.

use std::{fs::File, future::pending, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use sqlx::PgConnection;
use tokio::{
    sync::{Mutex, MutexGuard},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Error, Location, Presence, Result, Row, Schema, Sql, postgres,
    relocate::RESTORING,
    sqlite::{self, Log},
    value::Rows,
};
use crate::{files, sql};

/// Under the 60 seconds that the homeserver waits for an acknowledgement.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
/// Just above the server's own limit.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(35);

enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(PgConnection),
}

enum Access {
    /// SQLite's only writer, for as long as the lock is held.
    Sole {
        lock: File,
        log: Arc<Log>,
    },
    Shared(Presence),
    ReadOnly,
}

/// An open database.
pub struct Database {
    pub(super) schema: &'static Schema,
    location: Location,
    /// This process, in every lease that it takes.
    pub process: i64,
    connection: Arc<Mutex<Option<Connection>>>,
    access: Access,
}

impl Database {
    /// Opens it for writing, and creates or migrates it if need be.
    pub async fn open(location: &Location, schema: &'static Schema) -> anyhow::Result<Self> {
        let open = async {
            let mut database = Self::unconnected(location, schema);
            match location {
                Location::Sqlite(path) => {
                    let lock = files::lock(&path.with_extension("lock"), schema.program)?;
                    ensure!(!path.with_extension(RESTORING).exists(), "a restore was interrupted; run it again");
                    files::touch_private(path)?;
                    // Only a writer can roll back what a crash in the first migration left.
                    drop(sqlite::connect(path)?);
                    schema.bring_up_to_date(location).await?;
                    *database.connection.lock().await = Some(Connection::Sqlite(sqlite::connect(path)?));
                    database.access = Access::Sole { lock, log: Log::of(path)?.into() };
                }
                Location::Postgres(url) => {
                    schema.bring_up_to_date(location).await?;
                    database.access = Access::Shared(Presence::establish(url, database.process).await?);
                }
            }
            anyhow::Ok(database)
        };
        open.await.with_context(|| schema.cannot_open(location))
    }

    /// Opens it for reading, beside whoever writes it.
    pub async fn inspect(location: &Location, schema: &'static Schema) -> anyhow::Result<Self> {
        let inspect = async {
            let database = Self::reader(location, schema)?;
            schema.check(&database, location).await.map(|()| database)
        };
        inspect.await.with_context(|| schema.cannot_open(location))
    }

    pub(super) fn reader(location: &Location, schema: &'static Schema) -> Result<Self> {
        let mut database = Self::unconnected(location, schema);
        if let Location::Sqlite(path) = location {
            database.connection = Arc::new(Mutex::new(Some(Connection::Sqlite(sqlite::connect_to_read(path)?))));
        }
        Ok(database)
    }

    fn unconnected(location: &Location, schema: &'static Schema) -> Self {
        // It must fit the name of an advisory lock.
        let process = rand::random_range(1..=i64::from(i32::MAX));
        Self { schema, location: location.clone(), process, connection: Arc::default(), access: Access::ReadOnly }
    }

    /// Whether it is on PostgreSQL.
    pub fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// `None` where there can be no other writer.
    pub fn presence(&self) -> Option<&Presence> {
        match &self.access {
            Access::Shared(presence) => Some(presence),
            _ => None,
        }
    }

    /// Whether no other process is writing it.
    pub fn is_alone(&self) -> bool {
        self.presence().is_none_or(|presence| presence.roll().borrow().alive.len() == 1)
    }

    /// Begins a transaction. On PostgreSQL, other processes' run beside it.
    pub async fn begin(&self) -> Result<Turn<'_>> {
        self.begin_with("BEGIN").await
    }

    /// Begins a transaction that runs only when no other such one does.
    pub async fn begin_alone(&self) -> Result<Turn<'_>> {
        // The lock is named "sott" in ASCII.
        self.begin_with(if self.is_shared() { "BEGIN; SELECT pg_advisory_xact_lock(1936684148, 1)" } else { "BEGIN" })
            .await
    }

    /// Runs one statement that only reads.
    pub async fn read<T: Row>(&self, sql: Sql) -> Result<Vec<T>> {
        self.rows(sql).await?.read()
    }

    pub(super) async fn rows(&self, sql: Sql) -> Result<Rows> {
        self.turn().await?.first(&sql).await
    }

    /// Returns once every commit so far is durable, the lazy ones too.
    pub async fn sync(&self) {
        let Access::Sole { log, .. } = &self.access else { return };
        log.sync().await;
        if log.is_checkpoint_due() {
            // If it fails, SQLite makes its own later.
            tokio::spawn(checkpoint(self.connection.clone(), log.clone(), false));
        }
    }

    /// Empties SQLite's write-ahead log, which holds cleared content. False if a reader is in the way.
    pub async fn scrub(&self) -> Result<bool> {
        let Access::Sole { log, .. } = &self.access else { return Ok(true) };
        checkpoint(self.connection.clone(), log.clone(), true).await
    }

    /// Lets others have this process's work, as its death would.
    pub async fn withdraw(&self) {
        match &self.access {
            Access::Sole { lock, .. } => drop(lock.unlock()),
            Access::Shared(presence) => presence.withdraw().await,
            Access::ReadOnly => {}
        }
    }

    /// Ends the connection, and withdraws.
    pub async fn close(&self) {
        *self.connection.lock().await = None;
        self.withdraw().await;
    }

    async fn begin_with(&self, begin: &'static str) -> Result<Turn<'_>> {
        let mut turn = self.turn().await?;
        turn.is_in_transaction = true;
        turn.first(&sql!(begin)).await.map(|_| turn)
    }

    async fn turn(&self) -> Result<Turn<'_>> {
        let connection = timeout(TURN_TIMEOUT, self.connection.lock()).await.map_err(|_| Error::NoAnswer)?;
        Ok(Turn { database: self, connection, is_in_transaction: false })
    }
}

/// It waits for the disk several times, so it gets a thread.
async fn checkpoint(connection: Arc<Mutex<Option<Connection>>>, log: Arc<Log>, and_empty: bool) -> Result<bool> {
    let connection = connection.lock_owned().await;
    let checkpoint = move || match &*connection {
        Some(Connection::Sqlite(connection)) => log.checkpoint(connection, and_empty),
        _ => Err(Error::NoAnswer),
    };
    spawn_blocking(checkpoint).await.map_err(|_| Error::NoAnswer)?
}

/// Sole use of the connection. A transaction that is still open when this is dropped is rolled back.
pub struct Turn<'d> {
    database: &'d Database,
    connection: MutexGuard<'d, Option<Connection>>,
    is_in_transaction: bool,
}

impl Turn<'_> {
    /// Returns how many rows changed.
    pub async fn run(&mut self, sql: Sql) -> Result<u64> {
        Ok(self.rows(&sql).await?.changed)
    }

    /// Returns the statement's rows.
    pub async fn all<T: Row>(&mut self, sql: Sql) -> Result<Vec<T>> {
        self.rows(&sql).await?.read()
    }

    /// Returns once the transaction is durable, with all that it could see.
    pub async fn commit(self) -> Result<()> {
        let database = self.database;
        self.commit_lazily().await?;
        database.sync().await;
        Ok(())
    }

    /// The transaction outlives the process. On SQLite a power cut before the next sync may undo it, so
    /// nothing outside may act on it until then.
    pub async fn commit_lazily(self) -> Result<()> {
        self.end_with("COMMIT").await
    }

    /// As [`Self::commit_lazily`], and a crash of PostgreSQL may undo it too, until a later commit. This
    /// process would live on, so it must be able to do the transaction again.
    pub async fn commit_tentatively(self) -> Result<()> {
        let is_shared = self.database.is_shared();
        self.end_with(if is_shared { "SET LOCAL synchronous_commit = off; COMMIT" } else { "COMMIT" }).await
    }

    async fn end_with(mut self, commit: &'static str) -> Result<()> {
        self.run(sql!(commit)).await?;
        self.is_in_transaction = false;
        if let (Access::Sole { log, .. }, Some(Connection::Sqlite(connection))) =
            (&self.database.access, &*self.connection)
        {
            log.note_commit(connection);
        }
        Ok(())
    }

    /// PostgreSQL may have ended the connection since the last turn. Nothing has been done yet, so a new one will do.
    async fn first(&mut self, sql: &Sql) -> Result<Rows> {
        match (self.rows(sql).await, &self.database.location) {
            (Err(_), Location::Postgres(url)) => {
                *self.connection = None;
                *self.connection = Some(Connection::Postgres(postgres::connect(url).await?));
                self.rows(sql).await
            }
            (rows, _) => rows,
        }
    }

    async fn rows(&mut self, sql: &Sql) -> Result<Rows> {
        let connection = match &mut *self.connection {
            Some(Connection::Sqlite(connection)) => return sqlite::run(connection, sql),
            Some(Connection::Postgres(connection)) => connection,
            None => return Err(Error::NoAnswer),
        };
        let absence = self.database.presence().map(Presence::next_absence);
        // Boxed, or every future that awaits a statement would be as large as this.
        let answered = Box::pin(async {
            tokio::select! {
                biased;
                rows = postgres::run(connection, sql) => Some(rows),
                () = async { if let Some(absence) = absence { absence.await } else { pending().await } } => None,
                () = sleep(STATEMENT_TIMEOUT) => None,
            }
        });
        answered.await.unwrap_or_else(|| {
            *self.connection = None;
            Err(Error::NoAnswer)
        })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        match &*self.connection {
            _ if !self.is_in_transaction => {}
            // It fails if an error has ended the transaction already.
            Some(Connection::Sqlite(connection)) => drop(connection.execute_batch("ROLLBACK")),
            _ => *self.connection = None,
        }
    }
}
