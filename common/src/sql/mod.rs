//! One way to SQLite and PostgreSQL, so that the ledger and the key store are each written once.

mod copy;
mod database;
mod liveness;
mod pool;
mod postgres;
mod postgres_url;
mod query;
mod relocate;
mod schema;
#[cfg(feature = "testing")]
mod scratch;
mod sqlite;
mod statement;
mod transaction;
mod value;

use std::path::PathBuf;

pub use database::Database;
pub use liveness::{ALIVE, Liveness, Roll};
pub use query::{IntoQuery, Query};
pub use schema::Schema;
#[cfg(feature = "testing")]
pub use scratch::scratch_database;
use secrecy::SecretString;
pub use statement::Sql;
pub use transaction::{Durability, Locks, Transaction};
pub use value::{Parameter, Row, Rows, Value};

use crate::settings::{Form, Setting};

/// Where a database is.
#[derive(Clone, Debug)]
pub enum Location {
    /// A file, which one process writes.
    Sqlite(PathBuf),
    /// A server, which any number share.
    Postgres(SecretString),
}

impl Setting for Location {
    const FORM: Form = Form::Secret;

    fn parse(text: &str) -> std::result::Result<Self, String> {
        postgres_url::options(text)?;
        Ok(Self::Postgres(text.into()))
    }
}

/// After any of these, a commit may or may not have happened. None quotes a value.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The database refused, or the connection broke.
    #[error("{0}")]
    Driver(sqlx::Error),
    /// The connection was given up.
    #[error("the database does not answer")]
    NoAnswer,
    /// A row is not what its reader expects.
    #[error("a stored row is missing or damaged")]
    Damaged,
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Driver(error)
    }
}

/// A database's result.
pub type Result<T> = std::result::Result<T, Error>;
