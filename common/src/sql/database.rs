//! A process's database: opening it, who else writes it, and closing it.

use std::{fs::File, time::Duration};

use anyhow::{Context, ensure};
use tokio::time::Instant;

use super::{
    Liveness, Location, Query, Result, Row, Schema, Sql,
    pool::{Mode, Pool},
    postgres,
    relocate::RESTORING,
    value::Rows,
};
use crate::{files, sql};

/// Free pages that are kept for reuse: 4 MiB.
const SPARE_PAGES: i64 = 1_024;

enum Access {
    /// SQLite's only writer, for as long as the lock is held.
    Sole(File),
    Shared(Liveness),
    ReadOnly,
}

/// An open database.
pub struct Database {
    pub(super) schema: &'static Schema,
    pub(super) pool: Pool,
    /// This process, in every lease that it takes.
    pub process: i64,
    access: Access,
    opened_at: Instant,
}

impl Database {
    /// Opens it for writing, and creates or migrates it if need be.
    pub async fn open(location: &Location, schema: &'static Schema) -> anyhow::Result<Self> {
        let open = async {
            let mut database = Self::unconnected(location, schema, Mode::ReadWrite);
            if let Location::Sqlite(path) = location {
                database.access = Access::Sole(files::lock(&path.with_extension("lock"), schema.program)?);
                ensure!(!path.with_extension(RESTORING).exists(), "a restore was interrupted; run it again");
                files::touch_private(path)?;
            }
            refuse_shared_sessions(location).await?;
            schema.bring_up_to_date(&database).await?;
            if let Location::Postgres(url) = location {
                let liveness = Liveness::establish(url, database.process).await?;
                database.pool.roll = Some(liveness.roll());
                database.access = Access::Shared(liveness);
            }
            anyhow::Ok(database)
        };
        open.await.with_context(|| schema.cannot_open(location))
    }

    /// Opens it for reading, beside whoever writes it.
    pub async fn inspect(location: &Location, schema: &'static Schema) -> anyhow::Result<Self> {
        let database = Self::unconnected(location, schema, Mode::ReadOnly);
        let check = async {
            refuse_shared_sessions(location).await?;
            schema.check(&database).await
        };
        check.await.with_context(|| schema.cannot_open(location))?;
        Ok(database)
    }

    pub(super) fn unconnected(location: &Location, schema: &'static Schema, mode: Mode) -> Self {
        // It must fit the name of an advisory lock.
        let process = rand::random_range(1..=i64::from(i32::MAX));
        Self { schema, pool: Pool::new(location, mode), process, access: Access::ReadOnly, opened_at: Instant::now() }
    }

    /// Whether it is on PostgreSQL.
    pub fn is_shared(&self) -> bool {
        matches!(self.pool.location, Location::Postgres(_))
    }

    /// `None` where there can be no other writer.
    pub fn liveness(&self) -> Option<&Liveness> {
        match &self.access {
            Access::Shared(liveness) => Some(liveness),
            _ => None,
        }
    }

    /// Whether no other process is writing it.
    pub fn is_alone(&self) -> bool {
        self.liveness().is_none_or(|liveness| liveness.roll().borrow().alive.len() == 1)
    }

    /// For how long this process has been connected without a break, during which a failover could have happened.
    pub fn connected_for(&self) -> Duration {
        let since = self.liveness().map_or(Some(self.opened_at), |liveness| liveness.roll().borrow().arrived_at);
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Runs one statement that only reads.
    pub async fn read<T: Row + 'static>(&self, sql: Sql) -> Result<Vec<T>> {
        self.fetch(Query::all(sql)).await
    }

    pub(super) async fn rows(&self, sql: Sql) -> Result<Rows> {
        let (connection, rows) = self.pool.check_out(&sql, None).await?;
        connection.finish();
        Ok(rows)
    }

    /// Has SQLite give back free space and empty its log, which holds cleared content. False if a reader is in the way.
    pub async fn scrub(&self) -> Result<bool> {
        if self.is_shared() {
            return Ok(true);
        }
        if self.read::<(i64,)>(sql!("PRAGMA freelist_count")).await? > vec![(SPARE_PAGES,)] {
            self.rows(sql!("PRAGMA incremental_vacuum")).await?;
        }
        Ok(self.read::<(i64,)>(sql!("PRAGMA wal_checkpoint(TRUNCATE)")).await? == [(0,)])
    }

    /// Writes the tables afresh, so that their files hold no earlier version of a row.
    pub async fn rewrite(&self, tables: &[&str]) -> Result<()> {
        let Location::Postgres(url) = &self.pool.location else { return self.scrub().await.map(drop) };
        let mut connection = postgres::connect(url).await?;
        postgres::run(&mut connection, &sql!("SET statement_timeout = 0")).await?;
        postgres::run(&mut connection, &sql!(format!("VACUUM FULL {}", tables.join(", ")))).await?;
        Ok(())
    }

    /// Lets others have this process's work, as its death would.
    pub async fn withdraw(&self) {
        match &self.access {
            Access::Sole(lock) => drop(lock.unlock()),
            Access::Shared(liveness) => liveness.withdraw().await,
            Access::ReadOnly => {}
        }
    }

    /// Ends the connections, and withdraws.
    pub async fn close(&self) {
        self.pool.close().await;
        self.withdraw().await;
    }
}

async fn refuse_shared_sessions(location: &Location) -> anyhow::Result<()> {
    if let Location::Postgres(url) = location {
        ensure!(
            !postgres::shares_sessions(url).await?,
            "a pooler in transaction mode is in the way, and Sotto's locks need a session. Connect directly, or set \
             PgBouncer's `pool_mode` to `session`"
        );
    }
    Ok(())
}
