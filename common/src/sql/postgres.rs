//! PostgreSQL.

use std::time::Duration;

use futures_util::TryStreamExt;
use secrecy::{ExposeSecret, SecretString};
use sqlx::{
    AssertSqlSafe, Column, Connection, Either, Executor, PgConnection, Row, TypeInfo,
    postgres::{PgConnectOptions, PgRow},
};
use tokio::time::timeout;

use super::{Error, Result, Sql, Value, value::Rows};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Above the number of statements that either program has.
const PREPARED_STATEMENTS: usize = 256;
/// A commit is durable even where the server's default says otherwise, and a frozen process's is rolled back.
/// A plan is kept, so one that was made while its table was small must still use the index.
const SETUP: &str = "SELECT set_config('synchronous_commit', 'on', false) \
    WHERE current_setting('synchronous_commit') = 'off'; SET statement_timeout = '30s'; \
    SET idle_in_transaction_session_timeout = '3s'; SET tcp_user_timeout = '3s'; \
    SET enable_seqscan = off; SET jit = off";

pub async fn connect(url: &SecretString) -> Result<PgConnection> {
    let connect = async {
        let options = url.expose_secret().parse::<PgConnectOptions>()?.statement_cache_capacity(PREPARED_STATEMENTS);
        let mut connection = PgConnection::connect_with(&options).await?;
        Ok(connection.execute(SETUP).await.map(|_| connection)?)
    };
    timeout(CONNECT_TIMEOUT, connect).await.unwrap_or(Err(Error::NoAnswer))
}

/// Without parameters, `sql` may be several statements.
pub async fn run(connection: &mut PgConnection, sql: &Sql) -> Result<Rows> {
    let text = AssertSqlSafe(&*sql.text);
    let mut results = if sql.parameters.is_empty() {
        connection.fetch_many(text)
    } else {
        connection.fetch_many(sql.parameters.iter().fold(sqlx::query(text), |query, parameter| match parameter {
            Value::Integer(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        }))
    };
    let mut rows = Rows::default();
    while let Some(result) = results.try_next().await? {
        match result {
            Either::Left(done) => rows.changed = done.rows_affected(),
            Either::Right(row) => {
                if rows.columns.is_empty() {
                    rows.columns = row.columns().iter().map(|column| column.name().into()).collect();
                }
                rows.values.push((0..row.len()).map(|column| value(&row, column)).collect::<sqlx::Result<_>>()?);
            }
        }
    }
    Ok(rows)
}

fn value(row: &PgRow, column: usize) -> sqlx::Result<Value> {
    Ok(match row.column(column).type_info().name() {
        "INT8" => Value::Integer(row.try_get_unchecked(column)?),
        "INT4" => Value::Integer(row.try_get_unchecked::<Option<i32>, _>(column)?.map(Into::into)),
        "BYTEA" => Value::Bytes(row.try_get_unchecked(column)?),
        _ => Value::Text(row.try_get_unchecked(column)?),
    })
}
