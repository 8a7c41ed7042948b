//! The ledger's chores.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Service;
use crate::{
    clock,
    ledger::upkeep,
    retry::{RetryReason, retry_commit},
    telemetry::audit,
};

/// Lets a burst of commits share one chore, and keeps it off the path of an answer. It is well inside the two
/// seconds after which no file may hold cleared content.
const GATHER: Duration = Duration::from_millis(1_200);
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_PURGE_INTERVAL: Duration = Duration::from_mins(10);

pub async fn write_audit(service: Arc<Service>) {
    loop {
        while let Err(error) = audit::write_out(&service.ledger, &service.metrics).await {
            tracing::error!("audit records are waiting in the ledger: {error}");
            sleep(RETRY).await;
        }
        service.ledger.signals.audit.notified().await;
        sleep(GATHER).await;
    }
}

pub async fn scrub(service: Arc<Service>) {
    loop {
        match upkeep::scrub(&service.ledger).await {
            Ok(true) => service.ledger.signals.scrub.notified().await,
            Ok(false) => tracing::warn!("another program is reading the ledger, so cleared content stays in its log"),
            Err(error) => tracing::error!("{error}"),
        }
        sleep(GATHER).await;
    }
}

pub async fn purge(service: Arc<Service>) {
    loop {
        // After a long outage, the first sweep meets events that only their overdue tombstones show to be done.
        let _ = service.readiness.is_caught_up.subscribe().wait_for(|done| *done).await;
        // By the slower of two clocks, so that one which jumps ahead cannot forget an event that catch-up will meet again.
        let purge = async {
            let theirs = service.homeserver.probe().await?;
            let now = theirs.into_iter().fold(clock::now(), Ord::min);
            Ok::<_, RetryReason>(upkeep::purge(&service.ledger, now - service.config.limits.retention, now).await?)
        };
        match purge.await {
            Ok(()) => tracing::debug!("deleted what is past retention"),
            Err(reason) => tracing::warn!("what is past retention stays for now: {reason}"),
        }
        sleep((service.config.limits.retention / 4).min(LONGEST_PURGE_INTERVAL)).await;
    }
}

pub async fn attend(service: Arc<Service>) {
    service.ledger.attend().await;
}

pub async fn follow_the_clock(service: Arc<Service>) {
    // It may have been set while the process was down.
    if !service.ledger.read(upkeep::is_ahead_of(clock::now())).await.unwrap_or_default() {
        clock::set_back().await;
    }
    loop {
        tracing::warn!("the clock has been set back, so all waiting work is due now");
        let key_wait = service.config.limits.key_wait;
        let follow = || async { Ok(upkeep::follow_the_clock_back(&service.ledger, key_wait, clock::now()).await?) };
        if let Err(error) = retry_commit(follow).await {
            tracing::error!("{error}");
        }
        clock::set_back().await;
    }
}
