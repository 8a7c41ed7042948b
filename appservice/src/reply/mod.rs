//! The fourth stage: what the ledger has to say reaches its room.

mod send;

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use sotto_common::trace::{self, Parent};
use tokio::time::sleep;

use crate::{
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::{Delivery, Leased, Outgoing, Standing},
    model::outgoing::Kind,
};

const NOTICES_LAST: Duration = Duration::from_hours(1);
/// What merely adorns a job must not keep its answer waiting.
const MAX_FAILURES_OF_AN_EXTRA: u32 = 3;
const CONCURRENT_RESTARTS: usize = 8;

pub async fn deliver(context: Arc<Context>, mut message: Leased<Outgoing>) -> Result<(), Setback> {
    if has_lost_placeholder(&context, &message.work).await {
        message.work.placeholder = None;
    }
    let outgoing = &message.work;
    let is_hopeless = match outgoing.kind {
        Kind::Pin | Kind::Arm => message.lease.failures >= MAX_FAILURES_OF_AN_EXTRA,
        Kind::Notice => outgoing.created_at + NOTICES_LAST < clock::now(),
        // A homeserver that is away says nothing about this message, however long that lasts.
        _ => outgoing.created_at + context.config.limits.retention < clock::now() && *context.is_caught_up.borrow(),
    };
    let delivery = match trace::span("reply", Parent::Event(outgoing.prompt_id.as_deref()), attempt(&context, outgoing))
        .await
    {
        Ok(delivery) => delivery,
        Err(setback) if setback.is_final() || is_hopeless => {
            tracing::warn!(room = %outgoing.room_id, ghost = %outgoing.ghost_mxid, kind = %outgoing.kind, "not sent: {setback}");
            Delivery::Impossible
        }
        Err(setback) => return Err(setback),
    };
    Ok(insist(|| context.ledger.settle(&message, &delivery, clock::now())).await?)
}

/// No client shows an edit of a deleted message. The homeserver is asked, because the push of a redaction can be lost.
async fn has_lost_placeholder(context: &Context, outgoing: &Outgoing) -> bool {
    let Some(placeholder) = outgoing.ends_placeholder() else { return false };
    let room = context.homeserver.room(&outgoing.room_id, &outgoing.ghost_mxid);
    room.is_deleted(placeholder).await.unwrap_or_default()
}

async fn attempt(context: &Context, outgoing: &Outgoing) -> Result<Delivery, Setback> {
    if outgoing.standing == Some(Standing::Invited) {
        return Err(Setback::waiting_for("the ghost to join"));
    }
    match (outgoing.kind, &outgoing.placeholder, &outgoing.armed) {
        (Kind::Pin | Kind::Unpin, Some(placeholder), _) => {
            let _alone = context.pinning.lock().await;
            let room = context.homeserver.room(&outgoing.room_id, &outgoing.ghost_mxid);
            room.set_pinned(placeholder, outgoing.kind == Kind::Pin).await?;
        }
        (Kind::Disarm, _, Some(delay)) => context.homeserver.update_delayed(delay, "cancel").await?,
        (Kind::Pin | Kind::Unpin | Kind::Disarm, ..) => {}
        _ => return send::send(context, outgoing).await,
    }
    Ok(Delivery::Done)
}

/// While Sotto runs, it keeps restarting the timers of the delayed events that would say that it does not.
pub async fn keep_outage_notices_back(context: Arc<Context>) {
    let Some(delay) = context.config.conduct.outage_notice_after else { return pending().await };
    loop {
        let restart = async |delay_id: String| {
            // One that has fired is gone, and there is nothing to be done about it.
            if let Err(error) = context.homeserver.update_delayed(&delay_id, "restart").await {
                tracing::debug!("an outage notice was not held back: {error}");
            }
        };
        stream::iter(context.ledger.armed().await.unwrap_or_default())
            .for_each_concurrent(CONCURRENT_RESTARTS, restart)
            .await;
        sleep(delay / 3).await;
    }
}
