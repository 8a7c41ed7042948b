//! SQLite. sqlx gives the connection a thread of its own, so a wait for the disk holds up no other work.

use std::{path::Path, time::Duration};

use sqlx::{
    AssertSqlSafe, ConnectOptions, Executor, Row, SqliteConnection, TypeInfo, ValueRef,
    sqlite::{SqliteConnectOptions, SqliteQueryResult, SqliteRow},
};

use super::{Durability, Result, Sql, Value, pool::Mode, value::Rows};
use crate::sql;

/// `secure_delete` overwrites cleared content. `auto_vacuum` takes effect in a new file, or at the next `VACUUM`.
const SETUP: &str = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON; \
    PRAGMA temp_store = MEMORY";
/// Another program that reads the file must not hold up the one writer for long.
const WRITER_WAITS: Duration = Duration::from_millis(100);
/// Above the number of statements that either program has.
const PREPARED_STATEMENTS: usize = 256;

pub async fn connect(path: &Path, mode: Mode) -> Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(path).statement_cache_capacity(PREPARED_STATEMENTS);
    let options = options.disable_statement_logging();
    if mode == Mode::ReadOnly {
        return Ok(options.read_only(true).connect().await?);
    }
    let mut connection = options.busy_timeout(WRITER_WAITS).connect().await?;
    connection.execute(SETUP).await?;
    Ok(connection)
}

/// The log is replayed from its start, so a durable commit makes the lazy ones before it durable too.
pub fn set_durability(durability: Durability) -> Sql {
    match durability {
        Durability::Durable => sql!("PRAGMA synchronous = FULL"),
        Durability::Lazy => sql!("PRAGMA synchronous = NORMAL"),
    }
}

pub async fn run(connection: &mut SqliteConnection, sql: &Sql) -> Result<Rows> {
    // With one writer there is nobody to lock out.
    let text = sql.text.replace(" FOR UPDATE", "").replace(" SKIP LOCKED", "").replace(" FOR SHARE", "");
    let query = sql.parameters.iter().fold(sqlx::query(AssertSqlSafe(text)), |query, parameter| match parameter {
        Value::Integer(number) => query.bind(number),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    });
    let results = connection.fetch_many(query);
    Rows::collect(results, SqliteQueryResult::rows_affected, value).await
}

fn value(row: &SqliteRow, column: usize) -> sqlx::Result<Value> {
    let stored = row.try_get_raw(column)?;
    Ok(match stored.type_info().name() {
        _ if stored.is_null() => Value::Text(None),
        "INTEGER" => Value::Integer(row.try_get_unchecked(column)?),
        // Text that is not UTF-8 is left to fail in the reader of its own row.
        "TEXT" if let Ok(text) = row.try_get_unchecked(column) => Value::Text(text),
        _ => Value::Bytes(row.try_get_unchecked(column)?),
    })
}
