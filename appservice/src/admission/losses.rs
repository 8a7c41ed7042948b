//! Audits the envelopes that a room has lost, and tells the room.

use std::collections::BTreeSet;

use crate::{
    ledger::{self, Transaction, capacity, rooms},
    policy::{
        Rules,
        envelopes::{self, Loss},
        notices,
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
