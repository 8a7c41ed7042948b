//! A `!history` command takes effect: once its sender's power is known, and the homeserver has a copy of an `off`.

use std::sync::Arc;

use sotto_common::sql::IntoQuery;

use super::moderators::is_moderator;
use crate::{
    clock,
    dispatch::{Nudges, Parked, Stage},
    homeserver::Homeserver,
    ledger::{Leased, Ledger, capacity, history, rooms},
    model::history::{Consent, HistoryRequest},
    policy::{Rules, consent, notices},
    retry::RetryReason,
};

pub struct HistoryRequests {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub homeserver: Homeserver,
}

impl Stage for HistoryRequests {
    type Work = HistoryRequest;

    async fn work(
        self: Arc<Self>,
        Leased { lease, work: request }: Leased<HistoryRequest>,
        _: Nudges,
    ) -> Result<Option<Parked<HistoryRequest>>, RetryReason> {
        let origin = request.command.origin();
        let is_granted = !request.is_for_the_room()
            || is_moderator(&self.ledger, &self.homeserver, &origin.room, &origin.sender).await?;
        if is_granted && !request.choice.is_on {
            match self.copy_to_the_homeserver(&request).await {
                Err(reason) if reason.is_final() => {
                    tracing::warn!(room = %origin.room, "only the ledger has a `!history` choice: {reason}")
                }
                copied => copied?,
            }
        }
        let mut transaction = self.ledger.begin(&[&origin.room], clock::now()).await?;
        let read = (rooms::facts(&origin.room), capacity::buckets(notices::bucket_names(&origin)));
        let (room, levels) = transaction.read_under(&lease, read.into_query()).await?;
        transaction.buckets.learn(levels);
        history::end_request(&mut transaction, &lease);
        let now = transaction.now;
        let effects = consent::settle(&request, is_granted, &room, &mut transaction.buckets, &self.rules, now);
        transaction.apply(effects);
        transaction.commit().await?;
        Ok(None)
    }
}

impl HistoryRequests {
    /// All of the room's are written, which also mends a homeserver that has lost some.
    async fn copy_to_the_homeserver(&self, request: &HistoryRequest) -> Result<(), RetryReason> {
        let room = &request.command.room_id;
        let stored = self.ledger.read(history::choices(room)).await?;
        let mut consent = Consent::new(stored, self.homeserver.withdrawals(room).await?);
        consent.note(request.choice.clone());
        Ok(self.homeserver.keep_withdrawals(room, &consent.withdrawals()).await?)
    }
}
