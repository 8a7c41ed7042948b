//! Listens to the sidecar for keys that land.

use std::{future::pending, pin::pin};

use futures_util::StreamExt;
use sotto_common::backoff::Backoff;
use tokio::{sync::mpsc::Sender, time::sleep};

use super::Woken;
use crate::{
    context::{Context, Setback},
    model::RoomId,
    sidecar::Sidecar,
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
    let mut failures = 0u32;
    loop {
        match listen(context, sidecar, &tell).await {
            Ok(()) => failures = 0,
            Err(setback) if failures == 5 => {
                tracing::warn!("encrypted rooms wait until `sotto-crypto serve` answers: {setback}")
            }
            Err(_) => {}
        }
        sleep(RECONNECT.delay(failures)).await;
        failures = failures.saturating_add(1);
    }
}

async fn listen(context: &Context, sidecar: &Sidecar, tell: &Sender<News>) -> Result<(), Setback> {
    let mut landed = pin!(sidecar.watch_keys().await?);
    tracing::info!("connected to the sidecar");
    context.sidecar_connected.send_replace(());
    // Keys may have landed unheard, and a new sidecar does not know which ones are awaited.
    wake_everything(context, tell).await?;
    while let Some((room, session)) = landed.next().await {
        let _ = tell.send(News { room, woken: Woken::Sessions([session].into()) }).await;
    }
    Ok(())
}

async fn wake_everything(context: &Context, tell: &Sender<News>) -> Result<(), Setback> {
    for room in context.ledger.rooms_with_envelopes().await? {
        let _ = tell.send(News { room, woken: Woken::All }).await;
    }
    Ok(())
}
