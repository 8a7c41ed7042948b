//! The second commit: an envelope ends, and its jobs are admitted.

use std::collections::{HashMap, HashSet};

use sotto_common::sql::Sql;

use super::{Ledger, Result, admission::Origin, columns::Json, commit::Commit};
use crate::model::{
    EventId, Private, RoomId, Timestamp,
    audit::Record,
    catalogue,
    envelope::{Attempt, Envelope, EnvelopeEnd, Episode, Next},
    replay::SeenIndexes,
};

/// The replay records that one commit has touched, by session.
type Sessions<'a> = HashMap<(&'a RoomId, &'a str), SeenIndexes>;

impl Ledger {
    pub async fn rooms_with_envelopes(&self) -> Result<Vec<RoomId>> {
        let rooms =
            self.read(sql!("SELECT DISTINCT room_id FROM bridge_encrypted_intake WHERE terminal_reason IS NULL"));
        Ok(rooms.await?.into_iter().map(|(room,)| room).collect())
    }

    /// The room's live envelopes, in arrival order.
    pub async fn envelopes(&self, room: &RoomId) -> Result<Vec<Envelope>> {
        self.read(sql!(
            "SELECT * FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1 ORDER BY arrival",
            room
        ))
        .await
    }

    /// The event as it was pushed, until the envelope's first attempt is committed.
    pub fn pushed_ciphertext(&self, event: &EventId) -> Option<Private<String>> {
        self.ciphertexts.get(event)
    }

    /// Makes the envelopes of these sessions due, or with `None` all of the room's.
    pub async fn wake_envelopes(
        &self,
        room: &RoomId,
        sessions: Option<&HashSet<String>>,
        now: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(now).await?;
        for session in sessions.map_or(vec![None], |sessions| sessions.iter().map(Some).collect()) {
            commit
                .run(sql!(
                    "UPDATE bridge_encrypted_intake SET next_attempt_at = $3 WHERE terminal_reason IS NULL
                     AND room_id = $1 AND session_hash = COALESCE($2, session_hash) AND next_attempt_at > $3",
                    room,
                    session,
                    now,
                ))
                .await?;
        }
        commit.finish_lazily().await
    }

    /// Commits the attempts, in order. One whose envelope has ended meanwhile changes nothing.
    pub async fn derive(&self, attempts: &[Attempt], now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        let mut sessions = Sessions::new();
        for run in attempts.chunk_by(|one, next| {
            one.is_small_talk() && next.is_small_talk() && one.envelope.room_id == next.envelope.room_id
        }) {
            match run {
                [attempt] if !attempt.is_small_talk() => commit.derive(attempt, &mut sessions).await?,
                _ => commit.pass_over(run, &mut sessions).await?,
            }
        }
        for ((room, session), seen) in sessions {
            commit
                .run(sql!(
                    "INSERT INTO bridge_megolm_indexes VALUES ($1, $2, $3)
                     ON CONFLICT (room_id, session_hash) DO UPDATE SET seen = $3",
                    room,
                    session,
                    Json(seen),
                ))
                .await?;
        }
        commit.finish_tentatively().await
    }
}

impl Commit<'_> {
    async fn derive<'a>(&mut self, attempt: &'a Attempt, sessions: &mut Sessions<'a>) -> Result<()> {
        let Attempt { envelope, opened, next } = attempt;
        let (room, event) = (&envelope.room_id, &envelope.matrix_event_id);
        let request = opened.as_ref().and_then(|opened| opened.request.as_ref());
        let mut next = *next;
        if let Some(opened) = opened
            && !self.seen(envelope, sessions).await?.record(opened.message_index)
            && request.is_some()
            && !self.has_recorded_its_index(event).await?
        {
            return self.end_envelope(room, event, EnvelopeEnd::Replay).await.map(drop);
        }
        // By now it could only be stale, whatever is mended.
        if next == Next::AwaitRepair && envelope.deadline + self.rules.limits.max_prompt_age < self.now {
            next = Next::End(EnvelopeEnd::TooOld);
        }
        if !matches!(next, Next::End(_)) && envelope.attempts == 0 && self.has_used_keyless_share(envelope).await? {
            next = Next::End(if next == Next::AwaitKey {
                EnvelopeEnd::SenderKeylessShare
            } else {
                EnvelopeEnd::RoomCapacity
            });
        }
        let was_live = match next {
            Next::End(end) => self.end_envelope(room, event, end).await?,
            Next::AwaitKey | Next::AwaitRepair => self.keep_waiting(attempt).await?,
        };
        let Some((body, holders)) = request.filter(|_| was_live) else { return Ok(()) };
        self.admit(&Origin::of(envelope), body, Some(holders)).await
    }

    /// Ends one room's envelopes that concern no agent, in a statement or two.
    async fn pass_over<'a>(&mut self, attempts: &'a [Attempt], sessions: &mut Sessions<'a>) -> Result<()> {
        for Attempt { envelope, opened, .. } in attempts {
            let seen = self.seen(envelope, sessions).await?;
            opened.iter().for_each(|opened| _ = seen.record(opened.message_index));
            self.ledger.ciphertexts.forget(&envelope.matrix_event_id);
        }
        let end = "UPDATE bridge_encrypted_intake SET state = 'derived', terminal_reason = 'opened'
            WHERE state = 'awaiting_key' AND matrix_event_id IN (VALUES {rows})";
        for end in Sql::batches(end, attempts.iter().map(|attempt| values![attempt.envelope.matrix_event_id]).collect())
        {
            let ended = self.run(end).await?;
            self.usage.change(&attempts[0].envelope.room_id, -(ended as i64));
        }
        Ok(())
    }

    async fn seen<'a, 's>(
        &mut self,
        envelope: &'a Envelope,
        sessions: &'s mut Sessions<'a>,
    ) -> Result<&'s mut SeenIndexes> {
        let key @ (room, session) = (&envelope.room_id, envelope.session_hash.as_str());
        if !sessions.contains_key(&key) {
            let stored =
                sql!("SELECT seen FROM bridge_megolm_indexes WHERE room_id = $1 AND session_hash = $2", room, session);
            sessions.extend(self.optional(stored).await?.map(|(Json(seen),)| (key, seen)));
        }
        Ok(sessions.entry(key).or_default())
    }

    /// Read afresh, because another replica may have admitted some of its targets a moment ago.
    async fn has_recorded_its_index(&mut self, event: &EventId) -> Result<bool> {
        let recorded =
            "SELECT arrival FROM bridge_encrypted_intake WHERE matrix_event_id = $1 AND index_recorded_at IS NOT NULL";
        Ok(self.optional::<(i64,)>(sql!(recorded, event)).await?.is_some())
    }

    async fn has_used_keyless_share(&mut self, envelope: &Envelope) -> Result<bool> {
        let (keyless,): (i64,) = self
            .one(sql!(
                "SELECT COUNT(*) FROM bridge_encrypted_intake
                 WHERE terminal_reason IS NULL AND room_id = $1 AND sender_mxid = $2 AND attempts > 0",
                &envelope.room_id,
                &envelope.sender_mxid,
            ))
            .await?;
        Ok(keyless >= self.rules.limits.keyless_share().into())
    }

    async fn keep_waiting(&mut self, Attempt { envelope, opened, .. }: &Attempt) -> Result<bool> {
        self.ledger.ciphertexts.forget(&envelope.matrix_event_id);
        let (attempts, next_attempt_at) = envelope.after_attempt(self.now);
        let wait = sql!(
            "UPDATE bridge_encrypted_intake SET attempts = $2, next_attempt_at = $3,
                 index_recorded_at = COALESCE(index_recorded_at, $4)
             WHERE matrix_event_id = $1 AND terminal_reason IS NULL",
            &envelope.matrix_event_id,
            attempts,
            next_attempt_at,
            opened.as_ref().map(|_| self.now),
        );
        Ok(self.run(wait).await? == 1)
    }

    /// Returns whether the envelope was live.
    pub async fn end_envelope(&mut self, room: &RoomId, event: &EventId, end: EnvelopeEnd) -> Result<bool> {
        self.ledger.ciphertexts.forget(event);
        let finish = sql!(
            "UPDATE bridge_encrypted_intake SET state = $2, terminal_reason = $3
             WHERE matrix_event_id = $1 AND terminal_reason IS NULL",
            event,
            end.state(),
            end,
        );
        if self.run(finish).await? == 0 {
            return Ok(false);
        }
        self.usage.change(room, -1);
        if end.is_loss() {
            let (room_id, matrix_event_id) = (room.clone(), event.clone());
            let (outcome, terminal_reason) = (end.state(), end.into());
            self.audit(Record::EncryptedIntake { room_id, matrix_event_id, outcome, terminal_reason }).await?;
            match end {
                EnvelopeEnd::NoSidecar => self.refuse_room(room).await?,
                _ => self.extend_episode(room, event, end).await?,
            }
        }
        Ok(true)
    }

    /// The marker is claimed first, so an episode whose notice finds no capacity stays silent.
    async fn extend_episode(&mut self, room: &RoomId, event: &EventId, end: EnvelopeEnd) -> Result<()> {
        let marker = sql!(
            "SELECT episode_began_at, episode_last_at FROM bridge_rooms WHERE room_id = $1 AND episode_began_at IS NOT NULL",
            room
        );
        let episode = self.optional(marker).await?.map(|(began_at, last_at)| Episode { began_at, last_at });
        let open = episode.filter(|episode| episode.is_open(self.now));
        let began_at = open.map_or(self.now, |episode| episode.began_at);
        let mark = "UPDATE bridge_rooms SET episode_began_at = $2, episode_last_at = $3 WHERE room_id = $1";
        self.run(sql!(mark, room, began_at, self.now)).await?;
        match open {
            Some(_) => Ok(()),
            None => self.tell_room(room, event, &catalogue::envelopes_lost(end)).await,
        }
    }
}
