//! The first commit: events are recorded, and only then acknowledged.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{Ciphertexts, rooms::apply_state_event};
use crate::{
    admission::{self, Request, losses},
    ledger::{
        Durable, Ledger, Transaction, capacity,
        envelopes::{self, NewEnvelope},
        events, rooms,
    },
    model::{
        EventId, RoomId, Timestamp,
        audit::Record,
        effect::Effect,
        event::{Body, Event},
        room::RoomFacts,
    },
    policy::{
        Rules,
        admission::FreeSlots,
        envelopes::{Loss, refuse},
        routing,
    },
    retry::RetryReason,
};

/// One transaction of the homeserver's.
pub struct Push {
    pub id: String,
    pub body_sha256: String,
    pub events: Vec<Event>,
}

/// Events that were read from a room, oldest first.
pub struct Page<'a> {
    pub room: &'a RoomId,
    pub events: &'a [Event],
    /// Where the room's next read starts, if this one moves that.
    pub cursor: Option<&'a str>,
}

#[derive(Clone)]
pub struct Recorder {
    pub ledger: Arc<Ledger>,
    pub rules: Arc<Rules>,
    pub ciphertexts: Arc<Ciphertexts>,
}

impl Recorder {
    pub async fn record_push(
        &self,
        Push { id, body_sha256, events }: &Push,
        now: Timestamp,
    ) -> Result<Durable, RetryReason> {
        let events = Vec::from_iter(events.iter().filter(|event| !matches!(event.body, Body::Other)));
        let rooms =
            Vec::from_iter(HashSet::<_>::from_iter(events.iter().flat_map(|event| self.rooms_changed_by(event))));
        if !rooms.is_empty() {
            capacity::refresh_count(&self.ledger).await?;
        }
        let mut transaction = self.ledger.begin_durable(&rooms, now).await?;
        let facts = rooms::facts_of(&rooms).only_if(!rooms.is_empty());
        let read = (events::has_transaction(id, body_sha256), events::fingerprints(&events), facts);
        let (is_repeat, mut known, rooms) = transaction.read(read).await?;
        if !is_repeat {
            events::insert_transaction(&mut transaction, id, body_sha256);
            let new = keep_new(&mut transaction, events, &mut known, Some(id));
            self.take_in(&mut transaction, &new, rooms, Some(id)).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// It takes as much as fits under the bounds. If that is not all, the cursor stays and the page must come again.
    pub async fn record_page(
        &self,
        Page { room, events, cursor }: Page<'_>,
        now: Timestamp,
    ) -> Result<(), RetryReason> {
        let events =
            Vec::from_iter(events.iter().filter(|event| matches!(event.body, Body::Message(_) | Body::Encrypted(_))));
        capacity::refresh_count(&self.ledger).await?;
        let mut transaction = self.ledger.begin(&[room], now).await?;
        let mut known = transaction.read(events::fingerprints(&events)).await?;
        let new = keep_new(&mut transaction, events, &mut known, None);
        let mut rest = &new[..];
        while !rest.is_empty() {
            let facts = transaction.read(rooms::facts(room)).await?;
            let free = FreeSlots::new(&facts, capacity::used_in_all(&transaction), &self.rules.limits);
            let fitting = usize::try_from(free.in_room.min(free.in_all)).unwrap_or_default().min(rest.len());
            if fitting == 0 {
                transaction.commit().await?;
                return Err(RetryReason::waiting_for("room in the queue"));
            }
            self.take_in(&mut transaction, &rest[..fitting], [(room.clone(), facts)].into(), None).await?;
            rest = &rest[fitting..];
        }
        cursor.into_iter().for_each(|cursor| rooms::set_cursor(&mut transaction, room, cursor));
        Ok(transaction.commit().await?)
    }

    /// The rooms whose locks the event needs. A ghost's own message only leaves a tombstone.
    fn rooms_changed_by<'a>(&self, event: &'a Event) -> Vec<&'a RoomId> {
        match &event.body {
            Body::Upgrade(successor) => vec![&event.room, successor],
            Body::Inert => Vec::new(),
            Body::Message(_) | Body::Encrypted(_) | Body::Cancel(_) if self.rules.namespace.contains(&event.sender) => {
                Vec::new()
            }
            _ => vec![&event.room],
        }
    }

    /// `rooms` are facts that have been read already. Small talk and envelopes are written in sets.
    async fn take_in(
        &self,
        transaction: &mut Transaction<'_>,
        new: &[&Event],
        mut rooms: HashMap<RoomId, RoomFacts>,
        pushed_in: Option<&str>,
    ) -> Result<(), RetryReason> {
        events::insert_tombstones(transaction, new);
        let mut sealed = Vec::new();
        for event in new.iter().filter(|event| !self.rooms_changed_by(event).is_empty()) {
            if !matches!(event.body, Body::Encrypted(_) | Body::Message(_)) {
                self.store_envelopes(transaction, std::mem::take(&mut sealed), pushed_in).await?;
            }
            let mut room = match rooms.remove(&event.room) {
                Some(room) => room,
                None => transaction.read(rooms::facts(&event.room)).await?,
            };
            match &event.body {
                Body::Encrypted(_) => sealed.push(self.envelop(transaction, event, &mut room, &sealed)),
                Body::Message(_) | Body::Cancel(_) => {
                    let origin = event.origin(transaction.now);
                    let facts = transaction
                        .read(admission::routing_facts(&self.ledger.key, &origin, &event.body, &room))
                        .await?;
                    if let Some(routed) = routing::route(origin, &event.body, &room, &facts, &self.rules) {
                        self.store_envelopes(transaction, std::mem::take(&mut sealed), pushed_in).await?;
                        admission::admit(transaction, &self.rules, &Request::clear(routed), transaction.now).await?;
                        continue;
                    }
                }
                _ => {
                    apply_state_event(transaction, &self.rules, event, &room).await?;
                    // An upgrade changes two rooms.
                    rooms.clear();
                    continue;
                }
            }
            // Only what has left the room's facts as they were gets here.
            rooms.insert(event.room.clone(), room);
        }
        self.store_envelopes(transaction, sealed, pushed_in).await
    }

    /// `unstored` have taken their slots, though the transaction has not been told yet.
    fn envelop<'a>(
        &self,
        transaction: &Transaction,
        event: &'a Event,
        room: &mut RoomFacts,
        unstored: &[NewEnvelope],
    ) -> NewEnvelope<'a> {
        let ciphertext = if let Body::Encrypted(ciphertext) = &event.body { ciphertext.as_ref() } else { None };
        let taken = unstored.iter().filter(|envelope| envelope.end.is_none()).count() as i64;
        let free = FreeSlots::new(room, capacity::used_in_all(transaction) + taken, &self.rules.limits);
        let end = refuse(event, ciphertext, free, &self.rules, transaction.now);
        if let (None, Some(ciphertext)) = (end, ciphertext) {
            room.used_slots += 1;
            self.ciphertexts.hold(&event.id, &ciphertext.json);
        }
        NewEnvelope { event, session_hash: ciphertext.map_or("", |ciphertext| &ciphertext.session_hash), end }
    }

    async fn store_envelopes(
        &self,
        transaction: &mut Transaction<'_>,
        sealed: Vec<NewEnvelope<'_>>,
        pushed_in: Option<&str>,
    ) -> Result<(), RetryReason> {
        let now = transaction.now;
        envelopes::insert(transaction, &sealed, pushed_in, now + self.rules.limits.key_wait);
        let loss = |envelope: &NewEnvelope| {
            Some(Loss { origin: envelope.event.origin(now), end: envelope.end?, mention: None, is_withheld: false })
        };
        let losses = Vec::from_iter(sealed.iter().filter_map(loss));
        Ok(losses::report(transaction, &self.rules, &losses).await?)
    }
}

/// Leaves out the events that have been seen, and audits any that has come back as another event.
fn keep_new<'a>(
    transaction: &mut Transaction,
    mut events: Vec<&'a Event>,
    known: &mut HashMap<EventId, String>,
    pushed_in: Option<&str>,
) -> Vec<&'a Event> {
    events.retain(|event| {
        let Some(fingerprint) = known.get(&event.id) else {
            known.insert(event.id.clone(), event.fingerprint.clone());
            return true;
        };
        transaction.apply((*fingerprint != event.fingerprint).then(|| {
            Effect::Audit(Record::Transaction {
                transaction_id: pushed_in.map(Into::into),
                matrix_event_id: event.id.clone(),
                room_id: event.room.clone(),
                outcome: "skipped",
                terminal_reason: "event_identity_conflict",
            })
        }));
        false
    });
    events
}
