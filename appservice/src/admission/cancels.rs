//! Finds what a cancel is for, and carries it out.

use sotto_common::sql::IntoQuery;

use crate::{
    ledger::{ContentKey, Query, Transaction, cancel_requests, envelopes, jobs},
    model::{EventId, RoomId, UserId, event::Origin},
    policy::{
        Rules,
        cancels::{self, Target},
    },
    retry::RetryReason,
};

pub fn target(key: &ContentKey, room: &RoomId, event: &EventId) -> Query<Target> {
    let reads =
        (jobs::open_behind(key, room, event), envelopes::live_among(room, &[event]), Query::ready(event.clone()));
    reads.into_query().map(|(jobs, mut envelopes, event)| Target {
        event,
        jobs,
        envelope_sender: envelopes.pop().map(|envelope| envelope.sender_mxid),
    })
}

/// Returns whether `event` stands for anything that can be cancelled. With a `ghost`, only its job is meant.
pub(super) async fn request(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    origin: &Origin,
    event: &EventId,
    ghost: Option<&UserId>,
) -> Result<bool, RetryReason> {
    let read = (target(transaction.key(), &origin.room, event), cancel_requests::count(&origin.room, &origin.sender));
    let (mut target, waiting) = transaction.read(read).await?;
    target.jobs.retain(|open| ghost.is_none_or(|ghost| open.job.mention.ghost_mxid == *ghost));
    let is_cancellable = target.asker().is_some();
    transaction.apply(cancels::request(origin, target, waiting, rules, transaction.now)?);
    Ok(is_cancellable)
}
