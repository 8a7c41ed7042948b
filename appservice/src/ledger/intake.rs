//! The first commit: events are recorded, and only then acknowledged.

use super::{Ledger, Result, admission::Origin, capacity::Full, commit::Commit};
use crate::model::{
    EventId, RoomId, Timestamp,
    audit::Record,
    envelope::EnvelopeEnd,
    event::{Body, Ciphertext, Event},
    job::Arrival,
};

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
            for event in events {
                commit.take_in(event, Some(id)).await?;
            }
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
        for event in events.iter().filter(|event| matches!(event.body, Body::Message(_) | Body::Encrypted(_))) {
            if commit.full(room).await?.is_some() && commit.fingerprint_of(&event.id).await?.is_none() {
                return commit.finish().await.map(|()| CatchUp::Paused);
            }
            commit.take_in(event, None).await?;
        }
        if let Some(cursor) = cursor {
            commit.run(sql!("UPDATE bridge_rooms SET catch_up_cursor = $2 WHERE room_id = $1", room, cursor)).await?;
        }
        commit.finish().await.map(|()| CatchUp::Recorded)
    }
}

impl Commit<'_> {
    async fn take_in(&mut self, event: &Event, transaction: Option<&String>) -> Result<()> {
        if matches!(event.body, Body::Other) {
            return Ok(());
        }
        let tombstone = sql!(
            "INSERT INTO bridge_events (matrix_event_id, room_id, sender_mxid, fingerprint, thread_root, replies_to, replaces,
                 retained_from) VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING RETURNING id",
            &event.id,
            &event.room,
            &event.sender,
            &event.fingerprint,
            &event.relation.thread,
&event.relation.replies_to,
&event.relation.replaces,
            // An event dated in the future could otherwise outlive its tombstone and run again.
            self.now.max(event.sent_at),
        );
        let Some((arrival,)) = self.optional(tombstone).await? else {
            return self.check_identity(event, transaction).await;
        };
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
            Body::Encrypted(ciphertext) if !is_own => {
                self.envelop(event, ciphertext.as_ref(), arrival, transaction).await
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

    async fn envelop(
        &mut self,
        event: &Event,
        ciphertext: Option<&Ciphertext>,
        arrival: i64,
        transaction: Option<&String>,
    ) -> Result<()> {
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
        self.run(sql!(
            "INSERT INTO bridge_encrypted_intake (matrix_event_id, arrival, room_id, sender_mxid, origin_server_ts,
                 transaction_id, intake_fingerprint, session_hash, state, received_at, next_attempt_at, deadline)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'awaiting_key', $9, $9, $10)",
            &event.id,
            arrival,
            &event.room,
            &event.sender,
            event.sent_at,
            transaction,
            &event.fingerprint,
            ciphertext.map_or("", |ciphertext| &ciphertext.session_hash),
            self.now,
            self.now + limits.key_wait,
        ))
        .await?;
        self.usage.change(&event.room, 1);
        if let Some(end) = refusal {
            self.end_envelope(&event.room, &event.id, end).await?;
        } else if let Some(ciphertext) = ciphertext {
            self.ledger.ciphertexts.hold(&event.id, &ciphertext.json);
            self.wakes.rooms.insert(event.room.clone());
        }
        Ok(())
    }
}
