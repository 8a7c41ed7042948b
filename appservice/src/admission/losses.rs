//! Audits the envelopes that a room has lost, and tells the room.

use std::collections::BTreeSet;

use crate::{
    ledger::{self, Transaction, capacity, outbox, rooms},
    model::event::Origin,
    policy::{
        Rules,
        envelopes::{self, Loss},
        notices::{self, Purpose},
    },
};

pub async fn report(transaction: &mut Transaction<'_>, rules: &Rules, losses: &[Loss]) -> ledger::Result<()> {
    for losses in losses.chunk_by(|one, next| one.origin.room == next.origin.room) {
        let room = &losses[0].origin.room;
        let buckets = BTreeSet::from_iter(losses.iter().flat_map(|loss| notices::bucket_names(&loss.origin)));
        let read = (rooms::facts(room), rooms::episodes(room), capacity::buckets(buckets));
        let (room, episodes, levels) = transaction.read(read).await?;
        transaction.buckets.learn(levels);
        let now = transaction.now;
        let effects = envelopes::report(losses, &room, episodes, &mut transaction.buckets, rules, now);
        transaction.apply(effects);
    }
    Ok(())
}

/// Anyone could have sent the word that a key is withheld, so the envelope goes on waiting.
pub async fn tell_of_withheld_key(
    transaction: &mut Transaction<'_>,
    rules: &Rules,
    origin: &Origin,
) -> ledger::Result<()> {
    let read = (rooms::facts(&origin.room), capacity::buckets(notices::bucket_names(origin)));
    let (room, levels) = transaction.read(read).await?;
    transaction.buckets.learn(levels);
    let Some(notice) = room.spokesman().map(|ghost| notices::key_withheld(origin, ghost)) else { return Ok(()) };
    let now = transaction.now;
    if !transaction.read(outbox::has(&notice.marker)).await?
        && notices::may_tell(origin, Purpose::Refusal, &room, &mut transaction.buckets, rules, now)
    {
        transaction.apply([notice.into()]);
    }
    Ok(())
}
