//! Listens to each sidecar for keys that land.

use std::{future::pending, pin::pin};

use futures_util::{StreamExt, future::join_all};
use sotto_common::backoff::Backoff;
use tokio::{sync::mpsc::Sender, time::sleep};

use super::{Derivation, Woken};
use crate::{ledger::envelopes, model::RoomId, retry::RetryReason, sidecar::Link};

const RECONNECT: Backoff = Backoff::millis(20, 250);

pub struct News {
    pub room: RoomId,
    pub woken: Woken,
}

/// Never returns.
pub async fn watch(stage: &Derivation, tell: Sender<News>) {
    let Some(sidecar) = &stage.sidecar else {
        // Envelopes from when there was one are ended by their rooms' workers.
        if let Err(reason) = wake_everything(stage, &tell).await {
            tracing::error!("{reason}");
        }
        return pending().await;
    };
    join_all(sidecar.links().iter().map(|link| keep_listening(stage, link, &tell))).await;
}

async fn keep_listening(stage: &Derivation, link: &Link, tell: &Sender<News>) {
    let mut failures = 0u32;
    loop {
        match listen(stage, link, tell).await {
            Ok(()) => failures = 0,
            Err(reason) if failures == 5 => {
                tracing::warn!(sidecar = %link.address, "encrypted rooms need `sotto-crypto serve`: {reason}")
            }
            Err(_) => {}
        }
        sleep(RECONNECT.delay(failures)).await;
        failures = failures.saturating_add(1);
    }
}

async fn listen(stage: &Derivation, link: &Link, tell: &Sender<News>) -> Result<(), RetryReason> {
    // Keys may have landed unheard, and a ghost's next owner does not know which ones are awaited.
    let changed = |is_up| {
        link.set_up(is_up);
        stage.readiness.sidecars_changed.send_replace(());
        wake_everything(stage, tell)
    };
    let mut landed = pin!(link.watch_keys().await.inspect_err(|_| link.set_up(false))?);
    tracing::info!(sidecar = %link.address, "connected to the sidecar");
    changed(true).await?;
    while let Some((room, session)) = landed.next().await {
        let _ = tell.send(News { room, woken: Woken::Sessions([session].into()) }).await;
    }
    changed(false).await
}

async fn wake_everything(stage: &Derivation, tell: &Sender<News>) -> Result<(), RetryReason> {
    for room in stage.ledger.read(envelopes::rooms_with_live()).await? {
        let _ = tell.send(News { room, woken: Woken::All }).await;
    }
    Ok(())
}
