//! While Sotto runs, it keeps restarting the timers of the delayed events that would say that it does not.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::{
    homeserver::Homeserver,
    ledger::{Ledger, outbox},
};

const CONCURRENT_RESTARTS: usize = 8;

/// Never returns.
pub async fn keep_back(ledger: Arc<Ledger>, homeserver: Homeserver, delay: Option<Duration>) {
    let Some(delay) = delay else { return pending().await };
    loop {
        let restart = async |delay_id: String| {
            // One that has fired is gone, and there is nothing to be done about it.
            if let Err(error) = homeserver.update_delayed(&delay_id, "restart").await {
                tracing::debug!("an outage notice was not held back: {error}");
            }
        };
        let armed = ledger.read(outbox::armed()).await.unwrap_or_default();
        stream::iter(armed).for_each_concurrent(CONCURRENT_RESTARTS, restart).await;
        sleep(delay / 3).await;
    }
}
