//! What a database holds, and how an older one is brought up to date.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use sqlx::{
    Connection, Executor,
    migrate::{Migration, Migrator},
};

use super::{ALIVE, Database, Location, pool::Mode, postgres, sqlite};
use crate::sql;

/// `VACUUM` holds a copy of the file in memory.
const LARGEST_REWRITTEN_BYTES: u64 = 64 << 20;

/// One of Sotto's two databases.
pub struct Schema {
    /// What messages call it.
    pub name: &'static str,
    /// The program that writes it.
    pub program: &'static str,
    /// The setting that puts it on PostgreSQL.
    pub setting: &'static str,
    /// Every table, each after those that it refers to.
    pub tables: &'static [&'static str],
    /// In order, for that dialect.
    pub migrations: fn(&Location) -> Vec<Migration>,
}

impl Schema {
    pub(super) fn cannot_open(&self, location: &Location) -> String {
        match location {
            Location::Sqlite(path) => format!("cannot open the {} {}", self.name, path.display()),
            Location::Postgres(_) => format!("cannot open the {} at `{}`", self.name, self.setting),
        }
    }

    pub(super) async fn check(&self, database: &Database) -> Result<()> {
        let is_current = self.applied(database).await? == (self.migrations)(&database.pool.location).len();
        ensure!(is_current, "it is empty or from an older Sotto; `{} serve` brings it up to date", self.program);
        Ok(())
    }

    /// The caller holds SQLite's lock. On PostgreSQL the migrator takes its own.
    pub(super) async fn bring_up_to_date(&self, database: &Database) -> Result<()> {
        let location = &database.pool.location;
        let migrations = (self.migrations)(location);
        // Read first: a process that comes alive after this has migrated the database itself.
        let is_in_use = database.is_shared() && !database.read::<(i64,)>(sql!(ALIVE)).await?.is_empty();
        let applied = self.applied(database).await?;
        if applied == migrations.len() {
            return Ok(());
        }
        ensure!(!is_in_use, "an older {} is still using it; stop every replica, and then start this one", self.program);
        let old_version = migrations[..applied].last().map(|last| last.version);
        let migrator = Migrator::with_migrations(migrations);
        let path = match location {
            Location::Sqlite(path) => path,
            Location::Postgres(url) => {
                let mut connection = postgres::connect(url).await?;
                connection.execute("SET statement_timeout = 0; SET enable_seqscan = on").await?;
                return Ok(migrator.run(&mut connection).await?);
            }
        };
        if let Some(version) = old_version {
            let copy = path.with_extension(format!("v{version}.sqlite"));
            // One that is there already is from an upgrade that was interrupted.
            if !copy.exists() {
                database.back_up(&copy).await.context("cannot copy it before the upgrade")?;
            }
            let (name, copy) = (self.name, copy.display());
            tracing::warn!("upgrading the {name}; delete its copy {copy} once the upgrade has proved itself");
        }
        let mut connection = sqlite::connect(path, Mode::ReadWrite).await?;
        migrator.run(&mut connection).await?;
        if path.metadata()?.len() <= LARGEST_REWRITTEN_BYTES {
            // Only a file that has been written with `auto_vacuum` can shrink.
            connection.execute("VACUUM").await?;
        }
        Ok(connection.close().await?)
    }

    /// How many of this version's migrations it has had.
    pub(super) async fn applied(&self, database: &Database) -> Result<usize> {
        let location = &database.pool.location;
        let has_history = match location {
            Location::Sqlite(_) => "SELECT 1 FROM sqlite_schema WHERE name = '_sqlx_migrations'",
            Location::Postgres(_) => "SELECT 1 WHERE to_regclass('_sqlx_migrations') IS NOT NULL",
        };
        if database.read::<(i64,)>(sql!(has_history)).await?.is_empty() {
            return Ok(0);
        }
        let applied: Vec<(i64, Bytes)> =
            database.read(sql!("SELECT version, checksum FROM _sqlx_migrations ORDER BY version")).await?;
        let known = (self.migrations)(location);
        for (version, checksum) in &applied {
            match known.iter().find(|migration| migration.version == *version) {
                None => bail!("it has schema version {version}, from a newer Sotto; run that version or a later one"),
                Some(migration) if *migration.checksum != *checksum => bail!("it is no {} of this Sotto's", self.name),
                Some(_) => {}
            }
        }
        Ok(applied.len())
    }
}

#[cfg(test)]
mod tests {
    use sqlx::{SqlSafeStr, migrate::MigrationType};

    use super::*;

    fn up_to<const VERSION: usize>(_: &Location) -> Vec<Migration> {
        let steps = ["CREATE TABLE t (old TEXT); INSERT INTO t VALUES ('kept')", "ALTER TABLE t RENAME old TO new"];
        (1..)
            .zip(&steps[..VERSION])
            .map(|(version, step)| {
                Migration::new(version, "".into(), MigrationType::Simple, step.into_sql_str(), false)
            })
            .collect()
    }

    #[tokio::test]
    async fn an_upgrade_copies_sqlite_before_it_migrates() {
        static OLD: Schema =
            Schema { name: "ledger", program: "sotto", setting: "", tables: &[], migrations: up_to::<1> };
        static NEW: Schema = Schema { migrations: up_to::<2>, ..OLD };
        let folder = tempfile::tempdir().unwrap();
        let [in_use, copy] = ["a.sqlite", "a.v1.sqlite"].map(|name| Location::Sqlite(folder.path().join(name)));
        Database::open(&in_use, &OLD).await.unwrap().close().await;
        assert!(Database::inspect(&copy, &OLD).await.is_err() && Database::inspect(&in_use, &NEW).await.is_err());

        for (database, select) in [
            (Database::open(&in_use, &NEW).await, "SELECT new FROM t"),
            (Database::open(&copy, &OLD).await, "SELECT old FROM t"),
        ] {
            assert_eq!(database.unwrap().read::<(String,)>(sql!(select)).await.unwrap(), [("kept".into(),)]);
        }
    }
}
