//! Keeps track of the homeserver, and keeps every ghost registered and provisioned.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    clock,
    context::{Context, Setback},
    model::UserId,
};

/// A restart that fits between two probes is left to the slow sweep, and to the check before each join.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL_WHILE_PUSHED: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK_GHOSTS: Duration = Duration::from_secs(30);
const CONCURRENT_PROVISIONS: usize = 4;

pub async fn watch_homeserver(context: Arc<Context>) {
    let mut was_up = None;
    loop {
        let probed = timeout(PROBE_TIMEOUT, context.homeserver.probe()).await;
        let is_up = matches!(probed, Ok(Ok(_)));
        if was_up.replace(is_up) != Some(is_up) {
            match probed {
                Ok(Ok(_)) => tracing::info!("the homeserver answers"),
                Ok(Err(error)) if error.is("M_UNKNOWN_TOKEN") => {
                    tracing::warn!(
                        "the homeserver does not know Sotto's token; add registration.yaml to its `app_service_config_files`"
                    );
                }
                Ok(Err(error)) => tracing::warn!("{error}"),
                Err(_) => tracing::warn!("the homeserver does not answer"),
            }
            context.homeserver_is_up.send_replace(is_up);
        }
        sleep(PROBE_INTERVAL).await;
        // While pushes come it is not restarting, though the way to it may still be down.
        let latest = Instant::now() + PROBE_INTERVAL_WHILE_PUSHED;
        while is_up
            && Instant::now() < latest
            && let Some(wait) = pushed_within(&context, PROBE_INTERVAL)
        {
            sleep(wait).await;
        }
    }
}

/// What is left of `interval` since the latest push.
fn pushed_within(context: &Context, interval: Duration) -> Option<Duration> {
    interval.checked_sub(context.pushed.borrow().as_ref()?.elapsed())
}

pub async fn keep_ghosts_ready(context: Arc<Context>) {
    let (mut agents, mut homeserver) = (context.agents.subscribe(), context.homeserver_is_up.subscribe());
    let mut sidecar = context.sidecars_changed.subscribe();
    let (mut failures, mut something_is_back) = (0, true);
    loop {
        let pause = match prepare_ghosts(&context, something_is_back).await {
            Ok(()) => {
                failures = 0;
                RECHECK_GHOSTS
            }
            Err(setback) => {
                // Either process may start first, so the first failures are no news.
                if failures >= 3 {
                    tracing::warn!("a ghost is not ready: {setback}");
                }
                failures += 1;
                setback.delay(failures)
            }
        };
        something_is_back = tokio::select! {
            _ = agents.changed() => false,
            _ = homeserver.changed() => {
                // It has been away, however briefly, and may be back from a backup without its ghosts or their keys.
                context.ready_ghosts.send_if_modified(|ready| !std::mem::take(ready).is_empty());
                *homeserver.borrow()
            }
            _ = sidecar.changed() => true,
            () = sleep(pause) => false,
        };
    }
}

async fn prepare_ghosts(context: &Context, something_is_back: bool) -> Result<(), Setback> {
    if something_is_back {
        context.ledger.retry_now(clock::now()).await?;
    }
    if let Some(sidecar) = &context.sidecar {
        let published: std::collections::HashSet<_> = sidecar.status().await?.published.into_iter().collect();
        context
            .ready_ghosts
            .send_if_modified(|ready| ready.extract_if(|ghost| !published.contains(&**ghost)).count() > 0);
    }
    let agents = context.agents.borrow().clone();
    let unready: Vec<_> =
        agents.keys().filter(|ghost| !context.ready_ghosts.borrow().contains(*ghost)).cloned().collect();
    let prepared =
        stream::iter(unready).map(|ghost| prepare_ghost(context, ghost)).buffer_unordered(CONCURRENT_PROVISIONS);
    let prepared: Vec<_> = prepared.collect().await;
    if prepared.iter().any(Result::is_ok) {
        context.ledger.retry_now(clock::now()).await?;
    }
    prepared.into_iter().collect()
}

/// Registers the ghost, and has its published keys compared with its store.
async fn prepare_ghost(context: &Context, ghost: UserId) -> Result<(), Setback> {
    context.homeserver.register(&ghost).await?;
    let device = match &context.sidecar {
        Some(sidecar) => Some(sidecar.provision(&ghost).await?),
        None => None,
    };
    context.ledger.record_device(&ghost, device.as_deref()).await?;
    context.ready_ghosts.send_modify(|ready| ready.extend([ghost]));
    Ok(())
}
