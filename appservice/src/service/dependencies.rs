//! Keeps track of the homeserver and of agents that are down, and keeps every ghost registered and provisioned.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use crate::{clock, ledger::ghosts, model::UserId, retry::RetryReason};

/// A restart that fits between two probes is left to the slow sweep, and to the check before each join.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL_WHILE_PUSHED: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK_GHOSTS: Duration = Duration::from_secs(30);
const RECHECK_AGENTS: Duration = Duration::from_secs(30);
const CONCURRENT_PROVISIONS: usize = 4;

pub async fn watch_homeserver(service: Arc<Service>) {
    let mut was_up = None;
    loop {
        let probed = timeout(PROBE_TIMEOUT, service.homeserver.probe()).await;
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
            service.readiness.homeserver_is_up.send_replace(is_up);
        }
        sleep(PROBE_INTERVAL).await;
        // While pushes come it is not restarting, though the way to it may still be down.
        let latest = Instant::now() + PROBE_INTERVAL_WHILE_PUSHED;
        while is_up
            && Instant::now() < latest
            && let Some(wait) = pushed_within(&service, PROBE_INTERVAL)
        {
            sleep(wait).await;
        }
    }
}

/// What is left of `interval` since the latest push.
fn pushed_within(service: &Service, interval: Duration) -> Option<Duration> {
    interval.checked_sub(service.readiness.pushed.borrow().as_ref()?.elapsed())
}

/// An agent that nobody asks would otherwise count as down for ever.
pub async fn watch_agents_that_are_down(service: Arc<Service>) {
    loop {
        sleep(RECHECK_AGENTS).await;
        for agent in service.agents_down().iter().filter_map(|ghost| service.rules.agent(ghost)) {
            service.backends.forget(&agent.ghost);
            let _ = service.backends.of(&agent).await;
        }
    }
}

pub async fn keep_ghosts_ready(service: Arc<Service>) {
    let (mut agents, mut homeserver) = (service.agents.subscribe(), service.readiness.homeserver_is_up.subscribe());
    let mut sidecar = service.readiness.sidecars_changed.subscribe();
    let (mut failures, mut something_is_back) = (0, true);
    loop {
        let pause = match prepare_ghosts(&service, something_is_back).await {
            Ok(()) => {
                failures = 0;
                RECHECK_GHOSTS
            }
            Err(reason) => {
                // Either process may start first, so the first failures are no news.
                if failures >= 3 {
                    tracing::warn!("a ghost is not ready: {reason}");
                }
                failures += 1;
                reason.delay(failures)
            }
        };
        something_is_back = tokio::select! {
            _ = agents.changed() => false,
            _ = homeserver.changed() => {
                // It has been away, however briefly, and may be back from a backup without its ghosts or their keys.
                service.readiness.ghosts.send_if_modified(|ready| !std::mem::take(ready).is_empty());
                *homeserver.borrow()
            }
            _ = sidecar.changed() => true,
            () = sleep(pause) => false,
        };
    }
}

async fn prepare_ghosts(service: &Service, something_is_back: bool) -> Result<(), RetryReason> {
    if something_is_back {
        service.ledger.retry_now(clock::now()).await?;
    }
    if let Some(sidecar) = &service.sidecar {
        let published: std::collections::HashSet<_> = sidecar.status().await?.published.into_iter().collect();
        service
            .readiness
            .ghosts
            .send_if_modified(|ready| ready.extract_if(|ghost| !published.contains(&**ghost)).count() > 0);
    }
    let agents = service.agents.borrow().clone();
    let unready: Vec<_> =
        agents.keys().filter(|ghost| !service.readiness.ghosts.borrow().contains(*ghost)).cloned().collect();
    let prepared =
        stream::iter(unready).map(|ghost| prepare_ghost(service, ghost)).buffer_unordered(CONCURRENT_PROVISIONS);
    let prepared: Vec<_> = prepared.collect().await;
    if prepared.iter().any(Result::is_ok) {
        service.ledger.retry_now(clock::now()).await?;
    }
    prepared.into_iter().collect()
}

/// Registers the ghost, and has its published keys compared with its store.
async fn prepare_ghost(service: &Service, ghost: UserId) -> Result<(), RetryReason> {
    service.homeserver.register(&ghost).await?;
    let device = match &service.sidecar {
        Some(sidecar) => Some(sidecar.provision(&ghost).await?),
        None => None,
    };
    ghosts::save_device(&service.ledger, &ghost, device.as_deref()).await?;
    service.readiness.ghosts.send_modify(|ready| ready.extend([ghost]));
    Ok(())
}
