//! The only reader of the wall clock.

use std::{
    future::pending,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::model::Timestamp;

/// A longer sleep would not notice that the clock was set forward.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[allow(clippy::disallowed_methods)]
pub fn now() -> Timestamp {
    Timestamp(test_offset()) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Sleeps until `moment`, or for ever if there is none. It may return early.
pub async fn sleep_until(moment: Option<Timestamp>) {
    match moment {
        Some(moment) => tokio::time::sleep(moment.since(now()).min(LONGEST_SLEEP)).await,
        None => pending().await,
    }
}

/// Resolves when the clock has been set back by more than a few seconds.
pub async fn set_back() {
    loop {
        let before = now();
        tokio::time::sleep(WATCH_INTERVAL).await;
        if now() < before {
            return;
        }
    }
}

/// A test moves a debug build's clock by writing milliseconds to the file that `SOTTO_CLOCK_OFFSET_FILE` names.
fn test_offset() -> i64 {
    let file = cfg!(debug_assertions).then(|| std::env::var_os("SOTTO_CLOCK_OFFSET_FILE")).flatten();
    file.and_then(|file| std::fs::read_to_string(file).ok()?.parse().ok()).unwrap_or_default()
}
