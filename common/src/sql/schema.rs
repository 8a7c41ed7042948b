//! What a database holds, and how an older one is brought up to date.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use sqlx::{
    ConnectOptions, Connection,
    migrate::{Migration, Migrator},
    sqlite::SqliteConnectOptions,
};

use super::{Database, Location, postgres};
use crate::sql;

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

    pub(super) async fn check(&self, database: &Database, location: &Location) -> Result<()> {
        let is_current = self.applied(database, location).await? == (self.migrations)(location).len();
        ensure!(is_current, "it is empty or from an older Sotto; `{} serve` brings it up to date", self.program);
        Ok(())
    }

    /// The caller holds SQLite's lock. On PostgreSQL the migrator takes its own.
    pub(super) async fn bring_up_to_date(&'static self, location: &Location) -> Result<()> {
        let (migrations, reader) = ((self.migrations)(location), Database::reader(location, self)?);
        let applied = self.applied(&reader, location).await?;
        if applied == migrations.len() {
            return Ok(());
        }
        if let (Location::Sqlite(path), Some(last)) = (location, migrations[..applied].last()) {
            let copy = path.with_extension(format!("v{}.sqlite", last.version));
            // One that is there already is from an upgrade that was interrupted.
            if !copy.exists() {
                reader.back_up(&copy).await.context("cannot copy it before the upgrade")?;
            }
            tracing::warn!(
                "upgrading the {}; delete its copy {} once the upgrade has proved itself",
                self.name,
                copy.display()
            );
        }
        drop(reader);
        let migrator = Migrator::with_migrations(migrations);
        match location {
            Location::Sqlite(path) => {
                let mut connection = SqliteConnectOptions::new().filename(path).connect().await?;
                migrator.run(&mut connection).await?;
                Ok(connection.close().await?)
            }
            Location::Postgres(url) => Ok(migrator.run(&mut postgres::connect(url).await?).await?),
        }
    }

    /// How many of this version's migrations it has had.
    pub(super) async fn applied(&self, database: &Database, location: &Location) -> Result<usize> {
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
