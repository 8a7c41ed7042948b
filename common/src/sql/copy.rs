//! Whole copies of a SQLite database: to a file, or into PostgreSQL.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use super::{Database, Durability, Locks, Sql, Value};
use crate::sql;

const ROWS_PER_READ: i64 = 1_024;

impl Database {
    /// Writes what it holds at one moment to a new, private file.
    pub async fn back_up(&self, to: &Path) -> Result<()> {
        let name = self.schema.name;
        ensure!(!self.is_shared(), "the {name} is on PostgreSQL; back it up with `pg_dump`");
        let write = async {
            let to = std::path::absolute(to)?;
            let folder = to.parent().context("the path has no folder")?;
            let draft = NamedTempFile::new_in(folder)?;
            self.rows(sql!("VACUUM INTO $1", draft.path().to_str().context("the path is not UTF-8")?)).await?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(&to).map_err(|failed| failed.error)?;
            anyhow::Ok(File::open(folder)?.sync_all()?)
        };
        write.await.with_context(|| format!("cannot write {}", to.display()))
    }

    /// Copies every row into `target`, in one transaction, and returns how many there were. Nobody else uses either.
    pub(super) async fn copy_into(&self, target: &Self) -> Result<u64> {
        let (mut copy, mut copied) = (target.begin(Locks::Everything, Durability::Durable).await?, 0);
        for table in self.schema.tables {
            // The first table has its one row from the start.
            if *table == self.schema.tables[0] {
                copy.run(sql!(format!("DELETE FROM {table}"))).await?;
            }
            let is_empty = copy.all::<(i64,)>(sql!(format!("SELECT 1 FROM {table} LIMIT 1"))).await?.is_empty();
            ensure!(
                is_empty,
                "that database already holds a {}; if that is from an interrupted move, drop it and move again",
                self.schema.name
            );
            let types = sql!("SELECT name, type FROM pragma_table_info($1)", table);
            let (columns, types): (Vec<String>, Vec<String>) =
                self.read::<(String, String)>(types).await?.into_iter().unzip();
            let columns = columns.join(", ");
            let mut after = Value::Integer(Some(i64::MIN));
            loop {
                let page = format!(
                    "SELECT {columns}, rowid FROM {table} WHERE rowid > $1 ORDER BY rowid LIMIT {ROWS_PER_READ}"
                );
                let mut rows = self.rows(Sql { text: page.into(), parameters: vec![after.clone()] }).await?.values;
                let Some(last) = rows.iter_mut().filter_map(Vec::pop).fold(None, |_, rowid| Some(rowid)) else { break };
                after = last;
                for (value, declared) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&types)) {
                    match declared.as_str() {
                        "BIGINT" if value.is_null() => *value = Value::Integer(None),
                        "BYTEA" if value.is_null() => *value = Value::Bytes(None),
                        _ => {}
                    }
                }
                for insert in Sql::batches(&format!("INSERT INTO {table} ({columns}) VALUES {{rows}}"), rows) {
                    copied += copy.run(insert).await?;
                }
            }
            if columns.starts_with("id,") {
                let resume = format!("SELECT setval(pg_get_serial_sequence('{table}', 'id'), MAX(id)) FROM {table}");
                copy.run(sql!(resume)).await?;
            }
        }
        Ok(copy.commit().await.map(|()| copied)?)
    }
}
