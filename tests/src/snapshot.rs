//! A copy of a database that is put back behind Sotto's back, as a snapshot or a failover would.

use std::{fs, path::Path};

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use crate::{eventually, installation::query};

pub struct Snapshot {
    url: String,
    /// The name of a PostgreSQL database, or what is added to SQLite's file names.
    copy: String,
}

impl Snapshot {
    /// The program that writes the database must be stopped.
    pub async fn take(url: &str) -> Self {
        let snapshot = Self { url: url.into(), copy: format!("snapshot_{}", rand::random::<u64>()) };
        match url.strip_prefix("sqlite:") {
            Some(file) => copy_files(file, &format!("{file}.{}", snapshot.copy)),
            None => snapshot.copy_database(snapshot.database(), &snapshot.copy).await,
        }
        snapshot
    }

    /// On PostgreSQL the program may be running.
    pub async fn put_back(&self) {
        if let Some(file) = self.url.strip_prefix("sqlite:") {
            return copy_files(&format!("{file}.{}", self.copy), file);
        }
        query(&self.server(), &format!("DROP DATABASE {} WITH (FORCE)", self.database())).await;
        self.copy_database(&self.copy, self.database()).await;
    }

    /// It is refused until the server has noticed that a killed program is gone.
    async fn copy_database(&self, from: &str, to: &str) {
        let mut admin = PgConnection::connect(&self.server()).await.unwrap();
        let create = format!("CREATE DATABASE {to} TEMPLATE {from}");
        eventually("the database to be copied", async || admin.execute(AssertSqlSafe(&*create)).await.is_ok()).await;
    }

    fn database(&self) -> &str {
        self.url.rsplit_once('/').unwrap().1
    }

    fn server(&self) -> String {
        format!("{}/postgres", self.url.rsplit_once('/').unwrap().0)
    }
}

fn copy_files(from: &str, to: &str) {
    for suffix in ["", "-wal", "-shm"] {
        let (from, to) = (format!("{from}{suffix}"), format!("{to}{suffix}"));
        let _ = fs::remove_file(&to);
        if Path::new(&from).exists() {
            fs::copy(from, to).unwrap();
        }
    }
}
