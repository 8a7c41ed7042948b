//! The ledger's chores.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    telemetry::audit,
};

/// Lets a burst of commits share one chore, and keeps it off the path of an answer. It is well inside the two
/// seconds after which no file may hold cleared content.
const GATHER: Duration = Duration::from_millis(1_200);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_PURGE_INTERVAL: Duration = Duration::from_mins(10);

pub async fn write_audit(context: Arc<Context>) {
    loop {
        while let Err(error) = audit::write_out(&context.ledger, &context.metrics).await {
            tracing::error!("audit records are waiting in the ledger: {error}");
            sleep(RETRY).await;
        }
        context.ledger.signals.audit.notified().await;
        sleep(GATHER).await;
    }
}

pub async fn scrub(context: Arc<Context>) {
    loop {
        match context.ledger.scrub().await {
            Ok(true) => context.ledger.signals.scrub.notified().await,
            Ok(false) => tracing::warn!("another program is reading the ledger, so cleared content stays in its log"),
            Err(error) => tracing::error!("{error}"),
        }
        sleep(GATHER).await;
    }
}

pub async fn purge(context: Arc<Context>) {
    loop {
        // After a long outage, the first sweep meets events that only their overdue tombstones show to be done.
        let _ = context.is_caught_up.subscribe().wait_for(|done| *done).await;
        // By the slower of two clocks, so that one which jumps ahead cannot forget an event that catch-up will meet again.
        let purge = async {
            let theirs = context.homeserver.probe().await?;
            Ok::<_, Setback>(context.ledger.purge(theirs.into_iter().fold(clock::now(), Ord::min)).await?)
        };
        match purge.await {
            Ok(()) => tracing::debug!("deleted what is past retention"),
            Err(setback) => tracing::warn!("what is past retention stays for now: {setback}"),
        }
        sleep((context.config.limits.retention / 4).min(LONGEST_PURGE_INTERVAL)).await;
    }
}

pub async fn attend(context: Arc<Context>) {
    context.ledger.attend().await;
}

pub async fn follow_the_clock(context: Arc<Context>) {
    // It may have been set while the process was down.
    if !context.ledger.is_ahead_of(clock::now()).await.unwrap_or_default() {
        clock::set_back().await;
    }
    loop {
        tracing::warn!("the clock has been set back, so all waiting work is due now");
        if let Err(error) = insist(|| context.ledger.follow_the_clock_back(clock::now())).await {
            tracing::error!("{error}");
        }
        clock::set_back().await;
    }
}
