//! Runs a worker for each row that one of the ledger's queues hands out.

use std::{collections::HashMap, sync::Arc, time::Duration};

use sotto_common::{backoff::Backoff, fail_point};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    context::{Context, Setback},
    ledger::{self, Claimed, Leased, Work},
    model::Timestamp,
};

const AFTER_LEDGER_FAILURE: Duration = Duration::from_secs(1);
/// About ten minutes.
const MAX_COMMIT_TRIES: u32 = 125;

/// Until `stop`, and then until its workers are done. A worker ends its lease, or returns the setback
/// for which the row is postponed.
pub async fn run<W, F>(
    context: Arc<Context>,
    most: usize,
    stop: CancellationToken,
    work: fn(Arc<Context>, Leased<W>) -> F,
) where
    W: Work,
    F: Future<Output = Result<(), Setback>> + Send + 'static,
{
    let ledger = &context.ledger;
    let (mut workers, mut running) = (JoinSet::new(), HashMap::new());
    let mut next_due = Some(Timestamp(0));
    // Set when a lease may be held with no worker behind it.
    let mut in_doubt = false;
    loop {
        let has_room = workers.len() < most && !stop.is_cancelled();
        if has_room && next_due.is_some_and(|due| due <= clock::now()) {
            let claim = async {
                fail_point(W::QUEUE.table()).await;
                if in_doubt {
                    ledger.release_abandoned(W::QUEUE, &running.values().copied().collect(), clock::now()).await?;
                }
                ledger.claim::<W>(most - workers.len(), clock::now()).await
            };
            let claimed = claim.await.inspect_err(|error| tracing::error!(queue = ?W::QUEUE, "{error}"));
            in_doubt = claimed.is_err();
            let retry = Claimed { leased: Vec::new(), next_due: Some(clock::now() + AFTER_LEDGER_FAILURE) };
            let claimed = claimed.unwrap_or(retry);
            next_due = claimed.next_due;
            for leased in claimed.leased {
                let (context, lease) = (context.clone(), leased.lease);
                let worker = workers.spawn(async move {
                    let Err(setback) = work(context.clone(), leased).await else { return Ok(()) };
                    tracing::warn!(queue = ?W::QUEUE, row = lease.id, failures = lease.failures, "postponed: {setback}");
                    let (until, may_be_hurried) = (clock::now() + setback.delay(lease.failures), setback.retry_after().is_none());
                    context.ledger.postpone(lease, until, may_be_hurried, &setback.to_string(), clock::now()).await
                });
                running.insert(worker.id(), lease.id);
            }
        }
        if stop.is_cancelled() && workers.is_empty() {
            return;
        }
        tokio::select! {
            due_at = ledger.signals.queue(W::QUEUE) => next_due = next_due.into_iter().chain(due_at).min(),
            () = clock::sleep_until(next_due), if workers.len() < most && !stop.is_cancelled() => {}
            () = stop.cancelled(), if !stop.is_cancelled() => {}
            Some(ended) = workers.join_next_with_id() => {
                running.remove(&ended.as_ref().map_or_else(|panic| panic.id(), |(id, _)| *id));
                if !matches!(ended, Ok((_, Ok(())))) {
                    in_doubt = true;
                    next_due = next_due.into_iter().chain([clock::now() + AFTER_LEDGER_FAILURE]).min();
                }
            }
        }
    }
}

/// Repeats a commit through a database outage, because what it records exists only in this worker's memory.
pub async fn insist<T, F: Future<Output = ledger::Result<T>>>(commit: impl Fn() -> F) -> ledger::Result<T> {
    for tries in 0..MAX_COMMIT_TRIES {
        match commit().await {
            Err(error @ ledger::Error::Storage(_)) => tracing::error!("{error}"),
            done => return done,
        }
        sleep(Backoff::NEIGHBOUR.delay(tries)).await;
    }
    commit().await
}
