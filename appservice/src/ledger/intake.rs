//! The first commit: events are recorded, and only then acknowledged.

use std::collections::HashMap;

use sotto_common::sql::{Sql, Value};

use super::{Ledger, Result, admission::Origin, capacity::Full, commit::Commit};
use crate::model::{
    EventId, RoomId, Timestamp,
    audit::Record,
    envelope::EnvelopeEnd,
    event::{Body, Ciphertext, Event},
    job::Arrival,
};

const ENTOMB: &str = "INSERT INTO bridge_events (matrix_event_id, room_id, sender_mxid, fingerprint, thread_root,
    replies_to, replaces, retained_from) VALUES {rows} ON CONFLICT DO NOTHING RETURNING matrix_event_id, id";
const ENVELOP: &str = "INSERT INTO bridge_encrypted_intake (matrix_event_id, arrival, room_id, sender_mxid,
    origin_server_ts, transaction_id, intake_fingerprint, session_hash, state, received_at, next_attempt_at, deadline)
    VALUES {rows}";

pub struct Transaction {
    pub id: String,
    pub body_sha256: String,
    pub events: Vec<Event>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CatchUp {
    Recorded,
    /// A bound was reached. The cursor has not moved, and the page must be offered again.
    Paused,
}

impl Ledger {
    pub async fn record_transaction(&self, transaction: &Transaction, now: Timestamp) -> Result<()> {
        let Transaction { id, body_sha256, events } = transaction;
        let mut commit = self.begin(now).await?;
        let record =
            sql!("INSERT INTO bridge_transactions VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", id, body_sha256, now);
        if commit.run(record).await? == 1 {
            commit.take_in(events, Some(id)).await?;
        }
        commit.finish().await
    }

    /// Records a page that was read from the room, oldest first, and moves the room's cursor if one is given.
    pub async fn record_page(
        &self,
        room: &RoomId,
        events: &[Event],
        cursor: Option<&str>,
        now: Timestamp,
    ) -> Result<CatchUp> {
        let mut commit = self.begin(now).await?;
        for mut run in runs(events).filter(|run| matches!(run[0].body, Body::Message(_) | Body::Encrypted(_))) {
            while let [next, ..] = run {
                let (in_room, global) = commit.free_slots(room).await?;
                if in_room.min(global) == 0 && commit.fingerprint_of(&next.id).await?.is_none() {
                    return commit.finish().await.map(|()| CatchUp::Paused);
                }
                let (fitting, rest) = run.split_at(in_room.min(global).clamp(1, run.len()));
                commit.take_in(fitting, None).await?;
                run = rest;
            }
        }
        if let Some(cursor) = cursor {
            commit.run(sql!("UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1", room, cursor)).await?;
        }
        commit.finish().await.map(|()| CatchUp::Recorded)
    }
}

/// Each is one event, or encrypted ones in a row. Those are most of any transaction, and share their statements.
fn runs(events: &[Event]) -> impl Iterator<Item = &[Event]> {
    events.chunk_by(|one, next| matches!((&one.body, &next.body), (Body::Encrypted(_), Body::Encrypted(_))))
}

impl Commit<'_> {
    async fn take_in(&mut self, events: &[Event], transaction: Option<&String>) -> Result<()> {
        for run in runs(events) {
            let mut arrivals = self.entomb(run).await?;
            let (mut envelopes, mut refused) = (Vec::new(), Vec::new());
            for event in run.iter().filter(|event| !matches!(event.body, Body::Other)) {
                match (arrivals.remove(&event.id), &event.body) {
                    (None, _) => self.check_identity(event, transaction).await?,
                    (Some(arrival), Body::Encrypted(ciphertext)) if !self.rules.namespace.contains(&event.sender) => {
                        let refusal = self.take_slot(event, ciphertext.as_ref()).await?;
                        refused.extend(refusal.map(|end| (event, end)));
                        envelopes.push(self.envelope(event, ciphertext.as_ref(), arrival, transaction));
                    }
                    (Some(_), _) => self.act_on(event).await?,
                }
            }
            for insert in Sql::batches(ENVELOP, envelopes) {
                self.run(insert).await?;
            }
            for (event, end) in refused {
                // It has taken no slot, and ending it frees one.
                self.usage.change(&event.room, 1);
                self.end_envelope(&event.room, &event.id, end).await?;
            }
        }
        Ok(())
    }

    /// Gives each event a tombstone, and returns the place in the order of arrival of those that are new.
    async fn entomb(&mut self, events: &[Event]) -> Result<HashMap<EventId, i64>> {
        let tombstone = |Event { id, room, sender, fingerprint, relation, sent_at, .. }: &Event| {
            // An event dated in the future could otherwise outlive its tombstone and run again.
            values![
                id,
                room,
                sender,
                fingerprint,
                relation.thread,
                relation.replies_to,
                relation.replaces,
                self.now.max(*sent_at)
            ]
        };
        let tombstones = events.iter().filter(|event| !matches!(event.body, Body::Other)).map(tombstone).collect();
        let mut arrivals = HashMap::new();
        for insert in Sql::batches(ENTOMB, tombstones) {
            arrivals.extend(self.all::<(EventId, i64)>(insert).await?);
        }
        Ok(arrivals)
    }

    async fn act_on(&mut self, event: &Event) -> Result<()> {
        let is_own = self.rules.namespace.contains(&event.sender);
        match &event.body {
            Body::Message(_) | Body::Cancel(_) if !is_own => {
                let origin = Origin {
                    event: &event.id,
                    room: &event.room,
                    sender: &event.sender,
                    sent_at: event.sent_at,
                    received_at: self.now,
                    arrived_as: Arrival::Clear,
                };
                self.admit(&origin, &event.body, None).await
            }

            Body::Upgrade(successor) => self.follow_upgrade(event, successor).await,
            Body::Membership { user, membership } => self.change_membership(event, user, *membership).await,
            Body::EncryptionSettings => {
                self.change_settings(event).await?;
                self.remember_encrypted(&event.room).await
            }
            Body::HistorySettings => self.change_settings(event).await,
            _ => Ok(()),
        }
    }

    async fn fingerprint_of(&mut self, event: &EventId) -> Result<Option<String>> {
        let known = self.optional(sql!("SELECT fingerprint FROM bridge_events WHERE matrix_event_id = $1", event));
        Ok(known.await?.map(|(fingerprint,)| fingerprint))
    }

    async fn check_identity(&mut self, event: &Event, transaction: Option<&String>) -> Result<()> {
        if self.fingerprint_of(&event.id).await?.as_ref() == Some(&event.fingerprint) {
            return Ok(());
        }
        self.audit(Record::Transaction {
            transaction_id: transaction.cloned(),
            matrix_event_id: event.id.clone(),
            room_id: event.room.clone(),
            outcome: "skipped",
            terminal_reason: "event_identity_conflict",
        })
        .await
    }

    /// Returns why the event gets none, if it does not.
    async fn take_slot(&mut self, event: &Event, ciphertext: Option<&Ciphertext>) -> Result<Option<EnvelopeEnd>> {
        let limits = &self.rules.limits;
        let refusal = if !self.rules.has_sidecar {
            Some(EnvelopeEnd::NoSidecar)
        } else if ciphertext.is_none() {
            Some(EnvelopeEnd::UnsupportedEncryption)
        } else if event.sent_at + limits.retention < self.now {
            Some(EnvelopeEnd::TooOld)
        } else {
            self.full(&event.room).await?.map(|full| match full {
                Full::Room => EnvelopeEnd::RoomCapacity,
                Full::Global => EnvelopeEnd::GlobalCapacity,
            })
        };
        if let (None, Some(ciphertext)) = (refusal, ciphertext) {
            self.usage.change(&event.room, 1);
            self.ledger.ciphertexts.hold(&event.id, &ciphertext.json);
            self.wakes.rooms.insert(event.room.clone());
        }
        Ok(refusal)
    }

    fn envelope(
        &self,
        event: &Event,
        ciphertext: Option<&Ciphertext>,
        arrival: i64,
        transaction: Option<&String>,
    ) -> Vec<Value> {
        let Event { id, room, sender, sent_at, fingerprint, .. } = event;
        let (session, deadline) =
            (ciphertext.map_or("", |ciphertext| &ciphertext.session_hash), self.now + self.rules.limits.key_wait);
        values![
            id,
            arrival,
            room,
            sender,
            sent_at,
            transaction,
            fingerprint,
            session,
            "awaiting_key",
            self.now,
            self.now,
            deadline
        ]
    }
}
