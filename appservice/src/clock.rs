//! The only reader of the wall clock.

use std::{
    future::pending,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::model::Timestamp;

/// A longer sleep would not notice that the clock was set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

#[allow(clippy::disallowed_methods)]
pub fn now() -> Timestamp {
    Timestamp(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Sleeps until `moment`, or for ever if there is none. It may return early.
pub async fn sleep_until(moment: Option<Timestamp>) {
    match moment {
        Some(moment) => tokio::time::sleep(moment.since(now()).min(LONGEST_SLEEP)).await,
        None => pending().await,
    }
}
