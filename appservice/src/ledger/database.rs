//! Everything that differs between SQLite and PostgreSQL.

use std::{fs::File, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use secrecy::{ExposeSecret, SecretString};
use sotto_common::{files, layout::Layout};
use sqlx::{
    Any, AnyConnection, AnyPool, Connection, Executor, Transaction,
    any::AnyPoolOptions,
    migrate::{MigrateError, Migrator},
};

/// Under the 60 seconds that the homeserver waits for an acknowledgement.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);

/// `secure_delete` overwrites cleared content. A reader of the file must not hold up the one writer for long.
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; \
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 100";
/// A commit is durable even where the server's default says otherwise, and a frozen replica's is rolled back.
const POSTGRES_SETUP: &str = "SELECT set_config('synchronous_commit', 'on', false) \
    WHERE current_setting('synchronous_commit') = 'off'; SET statement_timeout = '30s'; \
    SET idle_in_transaction_session_timeout = '3s'";

/// The lock is named "sott" in ASCII.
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
}

pub struct Database {
    pool: AnyPool,
    /// SQLite has one owner, for as long as this is open. PostgreSQL has any number.
    sqlite_lock: Option<File>,
}

impl Database {
    pub async fn open(location: &Location) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let (database, dialect) = match location {
            Location::Sqlite(path) => {
                let sqlite_lock = Some(files::lock(&path.with_extension("lock"), "sotto")?);
                files::touch_private(path)?;
                let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC));
                // One connection: this SQLite can corrupt its log when two write and checkpoint at once.
                let pool = pool(SQLITE_SETUP).max_connections(1).test_before_acquire(false).connect(&url).await;
                let pool = pool.with_context(|| format!("cannot open the ledger {}", path.display()))?;
                (Self { pool, sqlite_lock }, sqlx::migrate!("./migrations/sqlite"))
            }
            Location::Postgres(url) => {
                let pool = pool(POSTGRES_SETUP).max_connections(2).connect_lazy(url.expose_secret())?;
                // The pool would keep trying for half a minute, and then not say why.
                let probe = AnyConnection::connect(url.expose_secret()).await;
                probe.context("cannot connect to the PostgreSQL server in `database_url`")?.close().await?;
                (Self { pool, sqlite_lock: None }, sqlx::migrate!("./migrations/postgres"))
            }
        };
        let migrations = sqlx::migrate!("./migrations").iter().chain(dialect.iter()).cloned().collect();
        match Migrator::with_migrations(migrations).run(&database.pool).await {
            Err(MigrateError::VersionMissing(version)) => {
                anyhow::bail!(
                    "the ledger has schema version {version}, from a newer Sotto; run that version or a later one"
                )
            }
            migrated => migrated.context("cannot migrate the ledger")?,
        }
        Ok(database)
    }

    pub fn pool(&self) -> &AnyPool {
        &self.pool
    }

    /// Begins a transaction that runs alone.
    pub async fn begin(&self) -> sqlx::Result<Transaction<'static, Any>> {
        match self.sqlite_lock {
            Some(_) => self.pool.begin().await,
            None => self.pool.begin_with(POSTGRES_BEGIN).await,
        }
    }

    /// Empties SQLite's write-ahead log, which holds cleared content. False if a reader is in the way.
    pub async fn scrub(&self) -> sqlx::Result<bool> {
        if self.sqlite_lock.is_none() {
            return Ok(true);
        }
        let (busy,): (i64,) = sqlx::query_as("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&self.pool).await?;
        Ok(busy == 0)
    }

    pub async fn close(&self) {
        self.pool.close().await;
        self.unlock();
    }

    pub(super) fn unlock(&self) {
        self.sqlite_lock.iter().for_each(|lock| drop(lock.unlock()));
    }
}

fn pool(setup: &'static str) -> AnyPoolOptions {
    AnyPoolOptions::new()
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .idle_timeout(None)
        .max_lifetime(None)
        .after_connect(move |connection, _| Box::pin(async move { connection.execute(setup).await.map(drop) }))
}
