//! Listens to each sidecar for keys that land.

use std::{future::pending, pin::pin};

use futures_util::{StreamExt, future::join_all};
use sotto_common::backoff::Backoff;
use tokio::{sync::mpsc::Sender, time::sleep};

use super::Woken;
use crate::{
    context::{Context, Setback},
    model::RoomId,
    sidecar::Link,
};

const RECONNECT: Backoff = Backoff::millis(20, 250);

pub struct News {
    pub room: RoomId,
    pub woken: Woken,
}

/// Never returns.
pub async fn watch(context: &Context, tell: Sender<News>) {
    let Some(sidecar) = &context.sidecar else {
        // Envelopes from when there was one are ended by their lanes.
        if let Err(setback) = wake_everything(context, &tell).await {
            tracing::error!("{setback}");
        }
        return pending().await;
    };
    join_all(sidecar.links().iter().map(|link| keep_listening(context, link, &tell))).await;
}

async fn keep_listening(context: &Context, link: &Link, tell: &Sender<News>) {
    let mut failures = 0u32;
    loop {
        match listen(context, link, tell).await {
            Ok(()) => failures = 0,
            Err(setback) if failures == 5 => {
                tracing::warn!(sidecar = %link.address, "encrypted rooms need `sotto-crypto serve`: {setback}")
            }
            Err(_) => {}
        }
        sleep(RECONNECT.delay(failures)).await;
        failures = failures.saturating_add(1);
    }
}

async fn listen(context: &Context, link: &Link, tell: &Sender<News>) -> Result<(), Setback> {
    // Keys may have landed unheard, and a ghost's next owner does not know which ones are awaited.
    let changed = |is_up| {
        link.set_up(is_up);
        context.sidecars_changed.send_replace(());
        wake_everything(context, tell)
    };
    let mut landed = pin!(link.watch_keys().await.inspect_err(|_| link.set_up(false))?);
    tracing::info!(sidecar = %link.address, "connected to the sidecar");
    changed(true).await?;
    while let Some((room, session)) = landed.next().await {
        let _ = tell.send(News { room, woken: Woken::Sessions([session].into()) }).await;
    }
    changed(false).await
}

async fn wake_everything(context: &Context, tell: &Sender<News>) -> Result<(), Setback> {
    for room in context.ledger.rooms_with_envelopes().await? {
        let _ = tell.send(News { room, woken: Woken::All }).await;
    }
    Ok(())
}
