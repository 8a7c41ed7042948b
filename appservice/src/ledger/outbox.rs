//! Everything that ghosts say, from the commit that decides it to the event that carries it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::Value;

use super::{Lease, Leased, Ledger, Queue, Result, Standing, Work, columns::Json, commit::Commit, jobs::JobRow};
use crate::model::{
    EventId, Private, RoomId, Timestamp, UserId, catalogue, digest,
    file::File,
    job::{Arrival, JobEnd},
    outgoing::{Content, Kind},
};

/// A job's messages go out one after another. A room's welcome goes before them all, unless its ghost is failing.
pub const IS_NEXT: &str = "NOT EXISTS (SELECT 1 FROM bridge_outbox ahead
        WHERE ahead.job_id = q.job_id AND ahead.id < q.id AND ahead.due_at IS NOT NULL)
    AND NOT EXISTS (SELECT 1 FROM bridge_outbox w
        WHERE w.kind = 'welcome' AND w.due_at IS NOT NULL AND w.room_id = q.room_id AND q.kind <> 'welcome'
        AND (w.ghost_mxid = q.ghost_mxid OR w.failures < 5))";

/// A message, and all that its sender must know.
#[derive(Deserialize)]
pub struct Outgoing {
    pub marker: String,
    job_id: Option<i64>,
    turn: i64,
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub kind: Kind,
    content: Json<Private<Value>>,
    file: Option<String>,
    pub triggered_at: Timestamp,
    pub created_at: Timestamp,
    /// `None` on the first attempt.
    pub first_attempt_at: Option<Timestamp>,
    pub pinned_device_id: Option<String>,
    pub device_id: Option<String>,
    pub prompt_id: Option<EventId>,
    pub arrived_as: Option<Arrival>,
    pub encrypted_since: Option<Timestamp>,
    pub settings_version: Option<String>,
    pub standing: Option<Standing>,
    /// Those of the message's turn. All that was ahead of it is settled, so every attempt sees the same.
    pub placeholder: Option<EventId>,
    pub armed: Option<String>,
    floor_at: Timestamp,
    job_turn: Option<i64>,
    /// The other member, if the room is a direct chat.
    direct_with: Option<UserId>,
}

impl Outgoing {
    /// The turn's placeholder, if this message is an edit of it.
    fn replaces(&self) -> Option<&EventId> {
        self.placeholder.as_ref().filter(|_| matches!(self.kind, Kind::Status | Kind::Outcome))
    }

    /// The placeholder, if this is its last edit.
    pub fn ends_placeholder(&self) -> Option<&EventId> {
        self.replaces().filter(|_| self.kind == Kind::Outcome || self.job_turn > Some(self.turn))
    }

    pub fn content(&self, agent_notifies: bool) -> Content {
        let mut content = Content(self.content.0.clone());
        // An edit notifies nobody, so the placeholder has to.
        let is_answer = matches!(self.kind, Kind::Status | Kind::Outcome | Kind::Sequel);
        if is_answer && (agent_notifies || self.direct_with.is_some()) {
            content = content.noticeable();
        }
        match self.replaces() {
            Some(placeholder) => content.replacing(placeholder),
            None => content,
        }
    }

    pub fn file(&self) -> Option<Private<Vec<u8>>> {
        BASE64_STANDARD.decode(self.file.as_ref()?).ok().map(Private)
    }
}

impl Work for Outgoing {
    const QUEUE: Queue = Queue::Outbox;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        let mut outgoing: Self = commit
            .one(sql!(
                "SELECT o.*, g.device_id, j.matrix_event_id AS prompt_id, j.arrived_as, r.encrypted_since,
                    r.settings_version, m.state AS standing, j.turn AS job_turn,
                     CASE WHEN m.crowded_at IS NULL THEN m.direct_with END AS direct_with,
                     (SELECT floor_at FROM bridge_ledger) AS floor_at,
                     (SELECT event_id FROM bridge_outbox WHERE job_id = o.job_id AND turn = o.turn AND kind = 'status'
                      AND event_id IS NOT NULL ORDER BY id LIMIT 1) AS placeholder,
                     (SELECT delay_id FROM bridge_outbox WHERE job_id = o.job_id AND turn = o.turn AND kind = 'arm') AS armed
                 FROM bridge_outbox o
                 LEFT JOIN bridge_ghosts g ON g.ghost_mxid = o.ghost_mxid
                 LEFT JOIN bridge_delegations j ON j.id = o.job_id
                 LEFT JOIN bridge_rooms r ON r.room_id = o.room_id
                 LEFT JOIN bridge_memberships m ON m.room_id = o.room_id AND m.ghost_mxid = o.ghost_mxid
                 WHERE o.id = $1",
                lease.id
            ))
            .await?;
        if outgoing.first_attempt_at.is_none() {
            let pin = "UPDATE bridge_outbox SET first_attempt_at = $2, pinned_device_id = $3 WHERE id = $1";
            commit.run(sql!(pin, lease.id, commit.now, &outgoing.device_id)).await?;
        }
        // The ledger was restored since this was set off, so it may have been sent by attempts that are forgotten.
        if outgoing.triggered_at < outgoing.floor_at {
            (outgoing.first_attempt_at, outgoing.pinned_device_id) = (Some(outgoing.triggered_at), None);
        }
        Ok(outgoing)
    }
}

/// What became of a message.
#[derive(Debug)]
pub enum Delivery {
    Sent(EventId),
    /// With the homeserver's name for the delayed event.
    Armed(String),
    /// Done, with no event to show for it.
    Done,
    /// It can never be sent.
    Impossible,
}

pub struct Draft<'a> {
    pub marker: String,
    pub room: &'a RoomId,
    pub content: Content,
    ghost: &'a UserId,
    job: Option<&'a JobRow>,
    kind: Kind,
    file: Option<&'a File>,
    due_at: Option<Timestamp>,
}

impl<'a> Draft<'a> {
    /// `name` tells it from the turn's other messages of its kind. Storing the same one twice changes nothing.
    pub fn reply(job: &'a JobRow, kind: Kind, name: &str, content: Content) -> Self {
        Self::of_job(job, kind, name, content.replying(&job.mention.matrix_event_id, job.mention.thread_root.as_ref()))
    }

    /// The same, for a further part, which does not quote the prompt again.
    pub fn sequel(job: &'a JobRow, kind: Kind, name: &str, content: Content) -> Self {
        Self::of_job(job, kind, name, content.following(&job.mention.matrix_event_id, job.mention.thread_root.as_ref()))
    }

    fn of_job(job: &'a JobRow, kind: Kind, name: &str, content: Content) -> Self {
        let mention = &job.mention;
        // A job has one outcome, though a restored ledger may have missed some of its turns.
        let turn = if matches!(kind, Kind::Outcome | Kind::Sequel) { 0 } else { job.turn };
        let about = digest(&[&mention.matrix_event_id, &turn.to_string(), name]);
        Self { job: Some(job), ..Self::announcement(&mention.room_id, &mention.ghost_mxid, kind, &about, content) }
    }

    pub fn announcement(room: &'a RoomId, ghost: &'a UserId, kind: Kind, about: &str, content: Content) -> Self {
        let marker = digest(&[ghost, &kind.to_string(), about]);
        Self { marker, room, content, ghost, job: None, kind, file: None, due_at: None }
    }

    pub fn carrying(self, file: &'a File) -> Self {
        Self { file: Some(file), ..self }
    }

    pub fn due(self, due_at: Timestamp) -> Self {
        Self { due_at: Some(due_at), ..self }
    }
}

impl Ledger {
    /// Clears the message's content, and ends its job if that has nothing left to say.
    pub async fn settle(&self, message: &Leased<Outgoing>, delivery: &Delivery, now: Timestamp) -> Result<()> {
        let outgoing = &message.work;
        let mut commit = self.begin(now).await?;
        commit.fence(message.lease).await?;
        commit.wakes.scrub = true;
        let (event, delay) = match delivery {
            Delivery::Sent(event) => (Some(event), None),
            Delivery::Armed(delay) => (None, Some(delay)),
            Delivery::Impossible if outgoing.file.is_some() => {
                let mut words = Content::words(catalogue::FILE_UNDELIVERABLE);
                if let Some(relation) = outgoing.content.0.0.get("m.relates_to") {
                    words = words.with("m.relates_to", relation.clone());
                }
                let replace = "UPDATE bridge_outbox SET content = $2, file = NULL WHERE id = $1";
                commit.run(sql!(replace, message.lease.id, Json(words.0))).await?;
                commit.release(message.lease, Some(now), 0).await?;
                return commit.finish().await;
            }
            Delivery::Done | Delivery::Impossible => (None, None),
        };
        let settle =
            "UPDATE bridge_outbox SET content = NULL, file = NULL, due_at = NULL, lease_owner = NULL, event_id = $2,
            delay_id = $3 WHERE id = $1";
        commit.run(sql!(settle, message.lease.id, event, delay)).await?;
        match outgoing.job_id {
            Some(job) if outgoing.kind != Kind::Notice => commit.advance_job(job, outgoing, event).await?,
            _ => commit.wakes.queue(Queue::Outbox),
        }
        commit.finish_lazily().await
    }

    /// Whether a due message has yet to be sent, or to fail, for the first time.
    pub async fn has_untried_messages(&self, now: Timestamp) -> Result<bool> {
        let untried =
            format!("SELECT id FROM bridge_outbox q WHERE due_at <= $1 AND failures = 0 AND {IS_NEXT} LIMIT 1");
        Ok(!self.read::<(i64,)>(sql!(untried, now)).await?.is_empty())
    }
}

impl Commit<'_> {
    pub async fn enqueue(&mut self, draft: Draft<'_>) -> Result<()> {
        let due_at = draft.due_at.unwrap_or(self.now);
        self.wakes.queue_at(Queue::Outbox, due_at);
        let insert = sql!(
            "INSERT INTO bridge_outbox (marker, job_id, turn, room_id, ghost_mxid, kind, content, file, triggered_at, created_at, due_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
            draft.marker,
            draft.job.map(|job| job.id),
            draft.job.map_or(0, |job| job.turn),
            draft.room,
            draft.ghost,
            draft.kind,
            Json(draft.content.0),
            draft.file.map(|file| BASE64_STANDARD.encode(&file.bytes.0)),
            draft.job.map_or(self.now, |job| job.turn_began_at),
            self.now, due_at,
        );
        self.run(insert).await.map(drop)
    }

    async fn advance_job(&mut self, job: i64, outgoing: &Outgoing, event: Option<&EventId>) -> Result<()> {
        match (outgoing.kind, event) {
            (Kind::Status, Some(_)) => self.add_extras(job, outgoing.turn).await?,
            (Kind::Question, _) => {
                self.run(sql!("UPDATE bridge_delegations SET question_sent_at = $2 WHERE id = $1", job, self.now))
                    .await?;
            }
            (Kind::Disarm, _) => {
                let disarm = "UPDATE bridge_outbox SET delay_id = NULL WHERE job_id = $1 AND turn = $2";
                self.run(sql!(disarm, job, outgoing.turn)).await?;
            }
            _ => {}
        }
        let reply = event.filter(|_| outgoing.kind == Kind::Outcome).map(|event| outgoing.replaces().unwrap_or(event));
        let record = sql!(
            "UPDATE bridge_delegations SET reply_event_id = COALESCE(reply_event_id, $2) WHERE id = $1
             RETURNING terminal_reason, terminal_stage,
                 (SELECT COUNT(*) FROM bridge_outbox WHERE job_id = $1 AND due_at IS NOT NULL),
                 (SELECT COUNT(*) FROM bridge_outbox WHERE job_id = $1 AND kind IN ('outcome', 'sequel') AND event_id IS NULL)",
            job,
            reply,
        );
        match self.one::<(Option<JobEnd>, Option<String>, i64, i64)>(record).await? {
            // An unknown outcome or a refusal matters more to the operator than the lost notice of it.
            (Some(end), _, 0, 1..) if end.verdict().0 == "delivered" => {
                self.end_job(job, JobEnd::ReplyUndeliverable, "reply_pending").await
            }
            (Some(JobEnd::Answered), _, 0, _) => self.end_job(job, JobEnd::Answered, "reply_pending").await,
            (Some(end), Some(stage), 0, _) => self.end_job(job, end, &stage).await,
            _ => {
                self.wakes.queue(Queue::Outbox);
                Ok(())
            }
        }
    }
}
