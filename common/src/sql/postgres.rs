//! PostgreSQL.

use std::time::Duration;

use indexmap::IndexMap;
use secrecy::{ExposeSecret, SecretString};
use sqlx::{
    AssertSqlSafe, Column, Connection, Executor, PgConnection, Row, TypeInfo,
    postgres::{PgConnectOptions, PgQueryResult, PgRow},
};
use tokio::time::timeout;

use super::{Error, Locks, Result, Sql, Value, postgres_url, value::Rows};
use crate::sql;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The classes of advisory locks. The first is "sott" in ASCII.
const EVERYTHING: i32 = 1_936_684_148;
const KEYS: i32 = 1_936_684_150;
/// A commit is durable even where the server's default says otherwise, and a frozen process's is rolled back.
/// A plan is kept, so one that was made while its table was small must still use the index.
const SETUP: &str = "SELECT set_config('synchronous_commit', 'on', false) \
    WHERE current_setting('synchronous_commit') = 'off'; SET statement_timeout = '30s'; \
    SET idle_in_transaction_session_timeout = '3s'; SET tcp_user_timeout = '3s'; \
    SET enable_seqscan = off; SET jit = off";

pub fn options(url: &SecretString) -> sqlx::Result<PgConnectOptions> {
    postgres_url::options(url.expose_secret()).map_err(|problem| sqlx::Error::Configuration(problem.into()))
}

pub async fn connect(url: &SecretString) -> Result<PgConnection> {
    let connect = async {
        let mut connection = PgConnection::connect_with(&options(url)?).await?;
        connection.execute(SETUP).await?;
        Ok(connection)
    };
    timeout(CONNECT_TIMEOUT, connect).await.unwrap_or(Err(Error::NoAnswer))
}

/// Whether a pooler hands one session to several connections, or moves a connection between sessions.
pub async fn shares_sessions(url: &SecretString) -> Result<bool> {
    let session_of = async |connection: &mut PgConnection| -> sqlx::Result<i32> {
        connection.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
    };
    let compare = async {
        let options = options(url)?;
        let mut one = PgConnection::connect_with(&options).await?;
        let mut other = PgConnection::connect_with(&options).await?;
        let first = session_of(&mut one).await?;
        let shares = first == session_of(&mut other).await? || first != session_of(&mut one).await?;
        tokio::try_join!(one.close(), other.close())?;
        Ok(shares)
    };
    timeout(2 * CONNECT_TIMEOUT, compare).await.unwrap_or(Err(Error::NoAnswer))
}

/// Keys are taken in order, so that two transactions cannot each wait for the other.
pub fn begin(locks: Locks) -> Sql {
    sql!(match locks {
        Locks::None => "BEGIN".to_owned(),
        Locks::Everything => format!("BEGIN; SELECT pg_advisory_xact_lock({EVERYTHING}, 1)"),
        Locks::Keys(mut keys) => {
            keys.sort_unstable();
            keys.dedup();
            let each = keys.iter().map(|key| format!("; SELECT pg_advisory_xact_lock({KEYS}, {key})"));
            format!("BEGIN; SELECT pg_advisory_xact_lock_shared({EVERYTHING}, 1){}", String::from_iter(each))
        }
    })
}

/// One statement with one row, whose columns are the results as JSON.
pub fn combine_reads(reads: Vec<Sql>) -> Sql {
    let (texts, parameters) = Sql::share_parameters(reads);
    let columns =
        Vec::from_iter(texts.iter().map(|read| format!("(SELECT json_agg(found)::text FROM ({read}) found)")));
    Sql { text: format!("SELECT {}", columns.join(", ")).into(), parameters }
}

/// The results of the reads that [`combine_reads`] was given.
pub fn split_results(mut combined: Rows) -> Result<Vec<Rows>> {
    let value = |json| match json {
        serde_json::Value::Number(number) => Value::Integer(number.as_i64()),
        serde_json::Value::String(text) => Value::Text(Some(text)),
        _ => Value::Text(None),
    };
    let result = |column| {
        let Value::Text(Some(json)) = column else { return Ok(Rows::default()) };
        let found: Vec<IndexMap<String, serde_json::Value>> =
            serde_json::from_str(&json).map_err(|_| Error::Damaged)?;
        let columns = found.first().into_iter().flat_map(IndexMap::keys).cloned().collect();
        let values = found.into_iter().map(|row| row.into_values().map(value).collect()).collect();
        Ok(Rows { columns, values, changed: 0 })
    };
    combined.values.pop().unwrap_or_default().into_iter().map(result).collect()
}

/// Makes one statement of each run of writes that name no table in common. The parts of a statement cannot see each
/// other's changes, which then makes no difference.
pub fn combine_writes(writes: Vec<Sql>, tables: &[&str]) -> Vec<Sql> {
    let mut runs: Vec<Vec<Sql>> = Vec::new();
    for write in writes {
        let named = Vec::from_iter(tables.iter().filter(|table| write.text.contains(**table)));
        let shares_a_table = |other: &Sql| named.iter().any(|table| other.text.contains(**table));
        match runs.last_mut() {
            Some(run) if !run.iter().any(shares_a_table) => run.push(write),
            _ => runs.push(vec![write]),
        }
    }
    let combine = |run| {
        let (mut texts, parameters) = Sql::share_parameters(run);
        // A part that only reads is run only if it is the main one.
        texts.sort_by_key(|text| text.starts_with("SELECT"));
        let main = texts.pop().unwrap_or_default();
        let parts = Vec::from_iter(texts.iter().enumerate().map(|(place, text)| format!("w{place} AS ({text})")));
        let text = if parts.is_empty() { main } else { format!("WITH {} {main}", parts.join(", ")) };
        Sql { text: text.into(), parameters }
    };
    runs.into_iter().map(combine).collect()
}

/// Without parameters, `sql` may be several statements.
pub async fn run(connection: &mut PgConnection, sql: &Sql) -> Result<Rows> {
    let text = AssertSqlSafe(&*sql.text);
    let results = if sql.parameters.is_empty() {
        connection.fetch_many(text)
    } else {
        connection.fetch_many(sql.parameters.iter().fold(sqlx::query(text), |query, parameter| match parameter {
            Value::Integer(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        }))
    };
    Rows::collect(results, PgQueryResult::rows_affected, value).await
}

fn value(row: &PgRow, column: usize) -> sqlx::Result<Value> {
    Ok(match row.column(column).type_info().name() {
        "INT8" => Value::Integer(row.try_get_unchecked(column)?),
        "INT4" => Value::Integer(row.try_get_unchecked::<Option<i32>, _>(column)?.map(Into::into)),
        "BYTEA" => Value::Bytes(row.try_get_unchecked(column)?),
        _ => Value::Text(row.try_get_unchecked(column)?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_share_a_statement_until_a_table_comes_again() {
        let writes = vec![
            sql!("INSERT INTO jobs VALUES ($1, $2)", 1, 2),
            sql!("SELECT notify($1)", 3),
            sql!("DELETE FROM rooms WHERE id = $1", 4),
            sql!("INSERT INTO outbox SELECT id, $1 FROM jobs", 5),
        ];
        let texts =
            Vec::from_iter(combine_writes(writes, &["jobs", "rooms", "outbox"]).into_iter().map(|sql| sql.text));
        let first =
            "WITH w0 AS (INSERT INTO jobs VALUES ($1, $2)), w1 AS (DELETE FROM rooms WHERE id = $4) SELECT notify($3)";
        assert_eq!(texts, [first, "INSERT INTO outbox SELECT id, $1 FROM jobs"]);
    }
}
