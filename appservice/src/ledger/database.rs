//! Everything that differs between SQLite and PostgreSQL.

use std::{fs::File, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use secrecy::{ExposeSecret, SecretString};
use sotto_common::{files, layout::Layout};
use sqlx::{
    Any, AnyConnection, AnyPool, Connection, Executor, Transaction,
    any::AnyPoolOptions,
    migrate::{MigrateError, Migrator},
};
use tokio::sync::Mutex;

/// Under the 60 seconds that the homeserver waits for an acknowledgement.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);

/// `secure_delete` overwrites cleared content. A reader of the file must not hold up the one writer for long.
const SQLITE_SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; \
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 100";
/// A commit is durable even where the server's default says otherwise.
const POSTGRES_SETUP: &str = "SELECT set_config('synchronous_commit', 'on', false) \
    WHERE current_setting('synchronous_commit') = 'off'; SET statement_timeout = '30s'; \
    SET idle_in_transaction_session_timeout = '30s'";
/// So that the lock of a host that has crashed is freed in seconds, not hours.
const POSTGRES_NOTICE_DEATH: &str =
    "SET tcp_keepalives_idle = 3; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 3";

// The two advisory locks are "sott" in ASCII, and a number.
const POSTGRES_BEGIN: &str = "BEGIN; SELECT pg_advisory_xact_lock(1936684148, 1)";
const POSTGRES_OWN: &str = "SELECT 1 WHERE pg_try_advisory_lock(1936684148, 2)";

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
    ownership: Ownership,
}

/// Lasts until the process ends, however it ends.
enum Ownership {
    Sqlite { lock: File },
    Postgres { url: SecretString, session: Mutex<Option<AnyConnection>> },
}

impl Database {
    pub async fn open(location: &Location) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let (database, dialect) = match location {
            Location::Sqlite(path) => {
                let ownership = Ownership::Sqlite { lock: files::lock(&path.with_extension("lock"), "sotto")? };
                files::touch_private(path)?;
                let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC));
                // One connection: this SQLite can corrupt its log when two write and checkpoint at once.
                let pool = pool(SQLITE_SETUP).max_connections(1).test_before_acquire(false).connect(&url).await;
                let pool = pool.with_context(|| format!("cannot open the ledger {}", path.display()))?;
                (Self { pool, ownership }, sqlx::migrate!("./migrations/sqlite"))
            }
            Location::Postgres(url) => {
                let pool = pool(POSTGRES_SETUP).max_connections(2).connect_lazy(url.expose_secret())?;
                let session = own(url).await.context("cannot connect to the PostgreSQL server in `database_url`")?;
                ensure!(session.is_some(), "another sotto is already using this ledger; stop that one first");
                let ownership = Ownership::Postgres { url: url.clone(), session: Mutex::new(session) };
                (Self { pool, ownership }, sqlx::migrate!("./migrations/postgres"))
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
        match self.ownership {
            Ownership::Sqlite { .. } => self.pool.begin().await,
            Ownership::Postgres { .. } => self.pool.begin_with(POSTGRES_BEGIN).await,
        }
    }

    /// Empties SQLite's write-ahead log, which holds cleared content. False if a reader is in the way.
    pub async fn scrub(&self) -> sqlx::Result<bool> {
        let Ownership::Sqlite { .. } = self.ownership else { return Ok(true) };
        let (busy,): (i64,) = sqlx::query_as("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&self.pool).await?;
        Ok(busy == 0)
    }

    /// Takes the lock again if PostgreSQL has dropped it. False if another process was quicker.
    pub async fn is_still_owned(&self) -> sqlx::Result<bool> {
        let Ownership::Postgres { url, session } = &self.ownership else { return Ok(true) };
        let mut session = session.lock().await;
        if let Some(connection) = &mut *session
            && connection.ping().await.is_ok()
        {
            return Ok(true);
        }
        *session = own(url).await?;
        Ok(session.is_some())
    }

    pub async fn close(&self) {
        self.pool.close().await;
        self.disown().await;
    }

    /// What a broken connection does to ownership, with the pool left open.
    pub(super) async fn disown(&self) {
        match &self.ownership {
            Ownership::Sqlite { lock } => drop(lock.unlock()),
            Ownership::Postgres { session, .. } => {
                if let Some(mut session) = session.lock().await.take() {
                    let _ = session.execute("SELECT pg_advisory_unlock_all()").await;
                }
            }
        }
    }
}

async fn own(url: &SecretString) -> sqlx::Result<Option<AnyConnection>> {
    let mut session = AnyConnection::connect(url.expose_secret()).await?;
    session.execute(POSTGRES_NOTICE_DEATH).await?;
    Ok(session.fetch_optional(POSTGRES_OWN).await?.map(|_| session))
}

fn pool(setup: &'static str) -> AnyPoolOptions {
    AnyPoolOptions::new()
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .idle_timeout(None)
        .max_lifetime(None)
        .after_connect(move |connection, _| Box::pin(async move { connection.execute(setup).await.map(drop) }))
}
