//! Runs a command that someone has typed.

use super::{Request, cancels};
use crate::{
    ledger::{Transaction, capacity, events, rooms},
    model::{UserId, command::Command},
    policy::{
        Rules,
        cancels::meant_by_bare_cancel,
        commands::{self, Invocation},
        notices,
        routing::Routed,
    },
    retry::RetryReason,
};

pub async fn run(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    request: &Request,
    command: &Command,
    mentioned: Option<&UserId>,
) -> Result<(), RetryReason> {
    let (typed, now) = (request.routed(), transaction.now);
    let origin = &typed.origin;
    let buckets = capacity::buckets(notices::bucket_names(origin));
    let read = (rooms::facts(&origin.room), capacity::budgets(origin, now), buckets);
    let (room, budgets, levels) = transaction.read(read).await?;
    transaction.buckets.learn(levels);

    let speaker = mentioned
        .into_iter()
        .chain(room.ghosts.iter().map(|ghost| &ghost.ghost_mxid))
        .find(|ghost| request.counts_for(ghost));
    let Some(speaker) = speaker.filter(|_| commands::counts(command, origin, &room, rules, now)) else { return Ok(()) };
    if *command == Command::Cancel && cancel(transaction, rules, typed, mentioned).await? {
        return Ok(());
    }
    let invocation = Invocation { typed, speaker, mentioned, room: &room, budgets: &budgets, rules, now };
    let effects = invocation.run(command, &mut transaction.buckets);
    transaction.apply(effects);
    Ok(())
}

/// Returns whether there was anything to cancel.
async fn cancel(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    typed: &Routed,
    ghost: Option<&UserId>,
) -> Result<bool, RetryReason> {
    let Routed { origin, relation, .. } = typed;
    let meant = match &relation.replies_to {
        Some(event) => vec![event.clone()],
        None => {
            let earlier = transaction.read(events::open_prompts_before(origin, ghost)).await?;
            meant_by_bare_cancel(&origin.sender, relation.thread.as_ref(), earlier)
        }
    };
    let mut has_found = false;
    for event in &meant {
        has_found |= cancels::request(transaction, rules, origin, event, ghost).await?;
    }
    Ok(has_found)
}
