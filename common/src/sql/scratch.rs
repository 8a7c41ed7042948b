//! Throwaway PostgreSQL databases, for tests.
#![allow(clippy::expect_used)]

use super::postgres;
use crate::sql;

/// Makes an empty database on the tests' server, and returns its URL.
pub async fn scratch_database() -> String {
    let server = std::env::var("TEST_POSTGRES_URL")
        .expect("TEST_POSTGRES_URL is not set; tests/run starts a server and sets it");
    let name = format!("test_{}", rand::random::<u64>());
    let mut admin = postgres::connect(&format!("{server}/postgres").into()).await.expect("no server answers");
    postgres::run(&mut admin, &sql!(format!("CREATE DATABASE {name}"))).await.expect("the server refused");
    format!("{server}/{name}")
}
