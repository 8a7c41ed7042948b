//! Everything that ghosts say, from the commit that decides it to the event that carries it.

use serde_json::Value;

use super::{Lease, Leased, Ledger, Queue, Result, Work, capacity::Bucket, columns::Json, commit::Commit};
use crate::model::{
    EventId, Private, RoomId, Timestamp, UserId, catalogue, digest,
    job::{Arrival, JobEnd, Mention},
    limits::Rate,
    outgoing::{Body, Kind},
};

/// A job's messages go out one after another.
pub const IS_NEXT: &str = "NOT EXISTS (SELECT 1 FROM bridge_outbox ahead
    WHERE ahead.job_id = q.job_id AND ahead.id < q.id AND ahead.due_at IS NOT NULL)";

// The notice plane. The sender's limit keeps one person from spending a whole room's.
const NOTICES_PER_SENDER: Rate = Rate { per_minute: 2, burst: 3 };
const NOTICES_PER_ROOM: Rate = Rate { per_minute: 6, burst: 10 };
const NOTICES_IN_ALL: Rate = Rate { per_minute: 120, burst: 200 };

/// A message, and all that its sender must know.
#[derive(Debug, sqlx::FromRow)]
pub struct Outgoing {
    pub marker: String,
    job_id: Option<i64>,
    pub room_id: RoomId,
    pub ghost_mxid: UserId,
    pub kind: Kind,
    content: Json<Private<Value>>,
    pub triggered_at: Timestamp,
    pub created_at: Timestamp,
    /// `None` on the first attempt.
    pub first_attempt_at: Option<Timestamp>,
    pub pinned_device_id: Option<String>,
    pub device_id: Option<String>,
    pub arrived_as: Option<Arrival>,
    pub encrypted_since: Option<Timestamp>,
    pub settings_version: Option<String>,
}

impl Outgoing {
    pub fn content(&self) -> &Private<Value> {
        &self.content.0
    }
}

impl Work for Outgoing {
    const QUEUE: Queue = Queue::Outbox;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        let outgoing: Self = commit
            .one(sql!(
                "SELECT o.*, g.device_id, j.arrived_as, r.encrypted_since, r.settings_version FROM bridge_outbox o
                 LEFT JOIN bridge_ghosts g ON g.ghost_mxid = o.ghost_mxid
                 LEFT JOIN bridge_delegations j ON j.id = o.job_id
                 LEFT JOIN bridge_rooms r ON r.room_id = o.room_id
                 WHERE o.id = $1",
                lease.id
            ))
            .await?;
        if outgoing.first_attempt_at.is_none() {
            let pin = "UPDATE bridge_outbox SET first_attempt_at = $2, pinned_device_id = $3 WHERE id = $1";
            commit.run(sql!(pin, lease.id, commit.now, &outgoing.device_id)).await?;
        }
        Ok(outgoing)
    }
}

pub struct Draft<'a> {
    marker: String,
    job: Option<i64>,
    room: &'a RoomId,
    ghost: &'a UserId,
    kind: Kind,
    content: Private<Value>,
    triggered_at: Option<Timestamp>,
}

impl<'a> Draft<'a> {
    pub fn reply(job: i64, mention: &'a Mention, kind: Kind, part: usize, body: &Body) -> Self {
        let (room, ghost) = (&mention.room_id, &mention.ghost_mxid);
        let marker = digest(&[ghost, &mention.matrix_event_id, &kind.to_string(), &part.to_string()]);
        let content = body.content(Some(mention));
        Self { marker, job: Some(job), room, ghost, kind, content, triggered_at: Some(mention.received_at) }
    }

    fn announcement(room: &'a RoomId, ghost: &'a UserId, kind: Kind, about: &str, text: &str) -> Self {
        let (marker, content) = (digest(&[ghost, about, "announcement"]), Body::plain(text).content(None));
        Self { marker, job: None, room, ghost, kind, content, triggered_at: None }
    }
}

impl Ledger {
    /// Records the event, and ends the job if this was the last of its outcome.
    pub async fn sent(&self, message: &Leased<Outgoing>, event: &EventId, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.settle(message.lease, Some(event)).await?;
        if let (Kind::Outcome, Some(job)) = (message.work.kind, message.work.job_id) {
            let record = sql!(
                "UPDATE bridge_delegations SET reply_event_id = COALESCE(reply_event_id, $2) WHERE id = $1 RETURNING
                     terminal_reason, terminal_stage,
                     (SELECT COUNT(*) FROM bridge_outbox WHERE job_id = $1 AND due_at IS NOT NULL)",
                job,
                event,
            );
            match commit.one::<(JobEnd, String, i64)>(record).await? {
                (JobEnd::Answered, _, 0) => commit.end_job(job, JobEnd::Answered, "reply_pending").await?,
                (end, stage, 0) => commit.end_job(job, end, &stage).await?,
                _ => commit.wakes.queue(Queue::Outbox),
            }
        }
        commit.finish().await
    }

    /// Whether a due message has yet to be sent, or to fail, for the first time.
    pub async fn has_untried_messages(&self, now: Timestamp) -> Result<bool> {
        let untried =
            format!("SELECT id FROM bridge_outbox q WHERE due_at <= $1 AND failures = 0 AND {IS_NEXT} LIMIT 1");
        Ok(!self.read::<(i64,)>(sql!(sqlx::AssertSqlSafe(untried), now)).await?.is_empty())
    }

    /// Drops a message that can never be sent. If it is a job's outcome, the job is `dead`.
    pub async fn undeliverable(&self, message: &Leased<Outgoing>, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.settle(message.lease, None).await?;
        if let (Kind::Outcome, Some(job)) = (message.work.kind, message.work.job_id) {
            commit.run(sql!("UPDATE bridge_outbox SET content = NULL, due_at = NULL WHERE job_id = $1", job)).await?;
            // An unknown outcome or a refusal matters more to the operator than the lost notice of it.
            let (end,): (JobEnd,) =
                commit.one(sql!("SELECT terminal_reason FROM bridge_delegations WHERE id = $1", job)).await?;
            let end = if end.verdict().0 == "delivered" { JobEnd::ReplyUndeliverable } else { end };
            commit.end_job(job, end, "reply_pending").await?;
        }
        commit.finish().await
    }
}

impl Commit<'_> {
    pub async fn enqueue(&mut self, draft: Draft<'_>) -> Result<()> {
        self.wakes.queue(Queue::Outbox);
        let insert = sql!(
            "INSERT INTO bridge_outbox (marker, job_id, room_id, ghost_mxid, kind, content, triggered_at, created_at, due_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $8) ON CONFLICT DO NOTHING",
            draft.marker,
            draft.job,
            draft.room,
            draft.ghost,
            draft.kind,
            Json(draft.content),
            draft.triggered_at.unwrap_or(self.now),
            self.now,
        );
        self.run(insert).await.map(drop)
    }

    /// A bounded notice that replies to a refused mention.
    pub async fn tell_asker(&mut self, job: i64, mention: &Mention, text: &str) -> Result<()> {
        let draft = Draft::reply(job, mention, Kind::Notice, 0, &Body::plain(text));
        self.notice(draft, Some(&mention.sender_mxid)).await
    }

    /// A bounded notice to the room, from one of its ghosts.
    pub async fn tell_room(&mut self, room: &RoomId, about: &EventId, text: &str) -> Result<()> {
        let Some(ghost) = self.spokesman(room).await? else { return Ok(()) };
        self.notice(Draft::announcement(room, &ghost, Kind::Notice, about, text), None).await
    }

    /// Tells an encrypted room, once and for all, that there is no sidecar.
    pub async fn refuse_room(&mut self, room: &RoomId) -> Result<()> {
        let Some(ghost) = self.spokesman(room).await? else { return Ok(()) };
        let claim = "UPDATE bridge_rooms SET refused_at = $2 WHERE room_id = $1 AND refused_at IS NULL";
        if self.run(sql!(claim, room, self.now)).await? == 0 {
            return Ok(());
        }
        self.notice(Draft::announcement(room, &ghost, Kind::Refusal, room, catalogue::NO_ENCRYPTION), None).await
    }

    /// Makes every unsent message look for itself in the room first.
    pub async fn distrust_unsent(&mut self) -> Result<()> {
        let distrust =
            "UPDATE bridge_outbox SET first_attempt_at = created_at, pinned_device_id = NULL WHERE due_at IS NOT NULL";
        self.run(sql!(distrust)).await.map(drop)
    }

    async fn notice(&mut self, draft: Draft<'_>, sender: Option<&UserId>) -> Result<()> {
        let mut buckets = vec![
            Bucket { name: "notices".into(), rate: NOTICES_IN_ALL },
            Bucket { name: format!("notices {}", draft.room), rate: NOTICES_PER_ROOM },
        ];
        buckets.extend(sender.map(|sender| Bucket { name: format!("notices {sender}"), rate: NOTICES_PER_SENDER }));
        match self.spend(&buckets, self.now).await? {
            None => self.enqueue(draft).await,
            Some(_) => Ok(()),
        }
    }

    async fn settle(&mut self, lease: Lease, event: Option<&EventId>) -> Result<()> {
        self.fence(lease).await?;
        self.wakes.scrub = true;
        let settle =
            "UPDATE bridge_outbox SET content = NULL, due_at = NULL, lease_owner = NULL, event_id = $2 WHERE id = $1";
        self.run(sql!(settle, lease.id, event)).await.map(drop)
    }
}
