//! The fourth stage: what the ledger has to say reaches its room.

pub mod outage_notices;
mod send;
mod upgrade;

use std::sync::Arc;

use sotto_common::trace::{self, Parent};
use tokio::sync::Mutex;

use crate::{
    clock,
    dispatch::{Nudges, Parked, Stage},
    homeserver::Homeserver,
    ledger::{Leased, Ledger, Query, jobs, outbox::ClaimedMessage},
    memory::Budget,
    model::{
        Timestamp,
        limits::Conduct,
        outbox::{Delivery, Outgoing},
        outgoing::Kind,
        retries::Cause,
        room::MembershipState,
    },
    policy::{
        Rules,
        delivery::{self, MAX_BUGS},
        job::JobPlan,
    },
    readiness::Readiness,
    retry::{RetryReason, retry_commit},
    sidecar::Sidecar,
};

pub struct Replies {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
    pub sidecar: Option<Sidecar>,
    pub budget: Arc<Budget>,
    pub readiness: Arc<Readiness>,
    /// A room's pins are one list, which is read and written whole.
    pub pinning: Mutex<()>,
}

impl Stage for Replies {
    type Work = ClaimedMessage;

    async fn work(
        self: Arc<Self>,
        mut claimed: Leased<ClaimedMessage>,
        _: Nudges,
    ) -> Result<Option<Parked<ClaimedMessage>>, RetryReason> {
        if self.has_lost_placeholder(&claimed.work.message).await {
            claimed.work.message.placeholder = None;
        }
        let prompt = claimed.work.message.prompt_id.as_deref();
        let delivery = match trace::span("reply", Parent::Event(prompt), self.attempt(&claimed)).await {
            Ok(delivery) => delivery,
            Err(reason) => self.after_failure(&claimed, reason).await?,
        };
        retry_commit(|| settle(&self.ledger, &self.rules.conduct, &claimed, delivery.clone(), clock::now())).await?;
        Ok(None)
    }
}

impl Replies {
    /// No client shows an edit of a deleted message. The homeserver is asked, because the push of a redaction can be lost.
    async fn has_lost_placeholder(&self, message: &Outgoing) -> bool {
        let Some(placeholder) = message.ends_placeholder() else { return false };
        self.homeserver.room(&message.room_id, &message.ghost_mxid).is_deleted(placeholder).await.unwrap_or_default()
    }

    async fn attempt(&self, Leased { lease, work: claimed }: &Leased<ClaimedMessage>) -> Result<Delivery, RetryReason> {
        let message = &claimed.message;
        if lease.retries.count(Cause::Bug) >= MAX_BUGS {
            return Err(RetryReason::Impossible("every attempt at it has failed inside Sotto"));
        } else if message.membership == Some(MembershipState::Invited) {
            return Err(RetryReason::waiting_for("the ghost to join"));
        } else if !self.may_be_shown_where_it_is(message).await? {
            return Ok(Delivery::Withheld);
        }
        match (message.kind, &message.placeholder, &message.armed) {
            (Kind::Pin | Kind::Unpin, Some(placeholder), _) => {
                let _alone = self.pinning.lock().await;
                let room = self.homeserver.room(&message.room_id, &message.ghost_mxid);
                room.set_pinned(placeholder, message.kind == Kind::Pin).await?;
            }
            (Kind::Disarm, _, Some(delay)) => self.homeserver.update_delayed(delay, "cancel").await?,
            (Kind::Pin | Kind::Unpin | Kind::Disarm, ..) => {}
            _ => return self.send(claimed).await,
        }
        Ok(Delivery::Done)
    }

    /// The error has the message tried again.
    async fn after_failure(
        &self,
        claimed: &Leased<ClaimedMessage>,
        reason: RetryReason,
    ) -> Result<Delivery, RetryReason> {
        let message = &claimed.work.message;
        let retries = claimed.lease.retries.with_one_more(reason.cause());
        let is_up = *self.readiness.is_caught_up.borrow();
        let is_hopeless = delivery::is_hopeless(
            (message.kind, message.created_at),
            &retries,
            is_up,
            &self.rules.limits,
            clock::now(),
        );
        if !reason.is_final() && !is_hopeless {
            return Err(reason);
        }
        if !is_hopeless && let Some(successor) = self.successor_for(message, &reason, &retries).await? {
            return Ok(Delivery::Moved(successor));
        }
        tracing::warn!(room = %message.room_id, ghost = %message.ghost_mxid, kind = %message.kind, "not sent: {reason}");
        Ok(Delivery::Impossible)
    }
}

/// The last commit: the message's content is cleared, and its job ends if that has nothing left to say.
pub async fn settle(
    ledger: &Ledger,
    conduct: &Conduct,
    claimed: &Leased<ClaimedMessage>,
    delivery: Delivery,
    now: Timestamp,
) -> Result<(), RetryReason> {
    let message = &claimed.work.message;
    let mut transaction = ledger.begin(&[message.prompt_room.as_ref().unwrap_or(&message.room_id)], now).await?;
    let job = message
        .job_id
        .filter(|_| message.kind != Kind::Notice)
        .map_or(Query::ready(None), |job| jobs::find(&ledger.key, job));
    match transaction.read_under(&claimed.lease, job).await? {
        Some(job) => {
            let mut plan = JobPlan::new(job, conduct, now);
            plan.settle(message, delivery)?;
            transaction.apply(plan.finish().1);
        }
        None => transaction.apply(delivery::settle_announcement(message, delivery)),
    }
    Ok(transaction.commit().await?)
}
