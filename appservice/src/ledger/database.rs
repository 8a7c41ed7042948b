//! The one connection to the database, and everything that differs between SQLite and PostgreSQL.
//!
//! Commits run one at a time, so a pool would only add round trips. And this SQLite can corrupt its
//! log when two connections write and checkpoint at once.

use std::{fs::File, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use secrecy::{ExposeSecret, SecretString};
use sotto_common::{files, layout::Layout};
use sqlx::{
    AnyConnection, Connection, Executor,
    migrate::{MigrateError, Migrator},
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};

/// Under the 60 seconds that the homeserver waits for an acknowledgement.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);

/// `secure_delete` overwrites cleared content. A reader of the file must not hold up the one writer for long.
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; \
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 100";
/// A commit is durable even where the server's default says otherwise, and a frozen replica's is rolled back.
const POSTGRES_SETUP: &str = "SELECT set_config('synchronous_commit', 'on', false) \
    WHERE current_setting('synchronous_commit') = 'off'; SET statement_timeout = '30s'; \
    SET idle_in_transaction_session_timeout = '3s'";
/// The lock, which is named "sott" in ASCII, makes commits run one at a time across replicas too.
const POSTGRES_BEGIN: &str = "BEGIN; SELECT pg_advisory_xact_lock(1936684148, 1)";

#[derive(Clone, Debug)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(SecretString),
}

impl Location {
    pub fn embedded(layout: &Layout) -> Self {
        Self::Sqlite(layout.app().join("ledger.sqlite"))
    }

    async fn connect(&self) -> sqlx::Result<AnyConnection> {
        let (mut connection, setup) = match self {
            Self::Sqlite(path) => {
                let path = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
                (AnyConnection::connect(&format!("sqlite:{path}")).await?, SQLITE_SETUP)
            }
            Self::Postgres(url) => (AnyConnection::connect(url.expose_secret()).await?, POSTGRES_SETUP),
        };
        connection.execute(setup).await.map(|_| connection)
    }
}

pub struct Database {
    location: Location,
    connection: Arc<Mutex<Option<AnyConnection>>>,
    /// SQLite has one owner, for as long as this is open. PostgreSQL has any number.
    sqlite_lock: Option<File>,
}

/// Sole use of the connection. A transaction that is still open when this is dropped is rolled back.
pub struct Turn {
    connection: Option<OwnedMutexGuard<Option<AnyConnection>>>,
    is_in_transaction: bool,
}

impl Turn {
    pub fn connection(&mut self) -> sqlx::Result<&mut AnyConnection> {
        self.connection.as_mut().and_then(|slot| slot.as_mut()).ok_or(sqlx::Error::PoolClosed)
    }

    pub async fn commit(mut self) -> sqlx::Result<()> {
        self.connection()?.execute("COMMIT").await.map(|_| self.is_in_transaction = false)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(mut slot) = self.connection.take().filter(|_| self.is_in_transaction) {
            // The next turn waits for this. It fails if the transaction or the connection has ended already.
            tokio::spawn(async move { slot.as_mut()?.execute("ROLLBACK").await.ok() });
        }
    }
}

impl Database {
    pub async fn open(location: &Location) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let (sqlite_lock, dialect, place) = match location {
            Location::Sqlite(path) => {
                let lock = files::lock(&path.with_extension("lock"), "sotto")?;
                files::touch_private(path)?;
                (Some(lock), sqlx::migrate!("./migrations/sqlite"), path.display().to_string())
            }
            Location::Postgres(_) => (None, sqlx::migrate!("./migrations/postgres"), "at `database_url`".into()),
        };
        let mut connection = location.connect().await.with_context(|| format!("cannot open the ledger {place}"))?;
        let migrations = sqlx::migrate!("./migrations").iter().chain(dialect.iter()).cloned().collect();
        match Migrator::with_migrations(migrations).run(&mut connection).await {
            Err(MigrateError::VersionMissing(version)) => {
                bail!("the ledger has schema version {version}, from a newer Sotto; run that version or a later one")
            }
            migrated => migrated.context("cannot migrate the ledger")?,
        }
        Ok(Self { location: location.clone(), connection: Arc::new(Mutex::new(Some(connection))), sqlite_lock })
    }

    /// Begins a transaction that runs alone.
    pub async fn begin(&self) -> sqlx::Result<Turn> {
        let mut turn = self.turn().await?;
        turn.is_in_transaction = true;
        self.run_first(&mut turn, if self.sqlite_lock.is_some() { "BEGIN" } else { POSTGRES_BEGIN })
            .await
            .map(|()| turn)
    }

    /// For one statement that only reads.
    pub async fn look(&self) -> sqlx::Result<Turn> {
        let mut turn = self.turn().await?;
        if self.sqlite_lock.is_none() {
            self.run_first(&mut turn, "").await?;
        }
        Ok(turn)
    }

    /// Empties SQLite's write-ahead log, which holds cleared content. False if a reader is in the way.
    pub async fn scrub(&self) -> sqlx::Result<bool> {
        if self.sqlite_lock.is_none() {
            return Ok(true);
        }
        let mut turn = self.turn().await?;
        let busy: i64 = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(turn.connection()?).await?;
        Ok(busy == 0)
    }

    pub async fn close(&self) {
        if let Some(connection) = self.connection.lock().await.take() {
            // Everything is committed, so a failure here loses nothing.
            let _ = connection.close().await;
        }
        self.unlock();
    }

    pub(super) fn unlock(&self) {
        self.sqlite_lock.iter().for_each(|lock| drop(lock.unlock()));
    }

    async fn turn(&self) -> sqlx::Result<Turn> {
        let slot = timeout(TURN_TIMEOUT, self.connection.clone().lock_owned()).await;
        Ok(Turn { connection: Some(slot.map_err(|_| sqlx::Error::PoolTimedOut)?), is_in_transaction: false })
    }

    /// PostgreSQL may have ended the connection since the last turn. Nothing has been done yet, so a new one will do.
    async fn run_first(&self, turn: &mut Turn, statement: &'static str) -> sqlx::Result<()> {
        match (turn.connection()?.execute(statement).await, &mut turn.connection) {
            (Err(_), Some(slot)) if self.sqlite_lock.is_none() => {
                let connection =
                    timeout(TURN_TIMEOUT, self.location.connect()).await.map_err(|_| sqlx::Error::PoolTimedOut)??;
                slot.insert(connection).execute(statement).await.map(drop)
            }
            (ran, _) => ran.map(drop),
        }
    }
}
