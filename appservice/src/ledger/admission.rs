//! Turns a message into jobs. Clear and decrypted messages both come through here.

use super::{
    Ledger, Queue, Result,
    capacity::{Bucket, Full},
    columns::Json,
    commit::Commit,
};
use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    agent::Agent,
    catalogue,
    job::{Arrival, JobEnd, Mention, Prompt},
    message::Message,
};

/// The event that carried a message.
pub struct Origin<'a> {
    pub event: &'a EventId,
    pub room: &'a RoomId,
    pub sender: &'a UserId,
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
    pub arrived_as: Arrival,
}

impl Ledger {
    /// The ghosts that `message` is for.
    pub async fn targets(&self, room: &RoomId, message: &Message, now: Timestamp) -> Result<Vec<UserId>> {
        if !message.addressed.iter().any(|user| self.rules.namespace.contains(user)) {
            return Ok(Vec::new());
        }
        let mut commit = self.begin(now).await?;
        let targets = commit.targets(room, message).await?;
        commit.finish().await.map(|()| targets)
    }
}

impl Commit<'_> {
    pub async fn targets(&mut self, room: &RoomId, message: &Message) -> Result<Vec<UserId>> {
        if !message.addressed.iter().any(|user| self.rules.namespace.contains(user)) {
            return Ok(Vec::new());
        }
        let present = self.ghosts_in(room).await?.into_iter().map(|ghost| ghost.ghost_mxid);
        Ok(present.filter(|ghost| message.addressed.contains(ghost)).collect())
    }

    /// Makes one job for each target that has none yet. A refusal is a job too, already ended.
    pub async fn admit(&mut self, origin: &Origin<'_>, message: &Message, targets: &[UserId]) -> Result<()> {
        if targets.is_empty() {
            return Ok(());
        }
        let (mut key, mut thread) = (origin.event.clone(), message.relation.thread.clone());
        let mut refusal = self.refuse_event(origin).await?;
        if let (None, Some(original)) = (refusal, &message.relation.replaces) {
            let known =
                "SELECT sender_mxid, thread_root FROM bridge_events WHERE matrix_event_id = $1 AND room_id = $2";
            match self.optional::<(UserId, _)>(sql!(known, original, origin.room)).await? {
                // Keyed by the original, an edit finds the original's job and runs nothing again.
                Some((sender, root)) if sender == *origin.sender => (key, thread) = (original.clone(), root),
                Some(_) => return Ok(()),
                None => refusal = Some(JobEnd::UnknownOriginal),
            }
        }
        for ghost in targets {
            let mention = Mention {
                matrix_event_id: key.clone(),
                room_id: origin.room.clone(),
                sender_mxid: origin.sender.clone(),
                ghost_mxid: ghost.clone(),
                thread_root: thread.clone(),
                arrived_as: origin.arrived_as,
                origin_server_ts: origin.sent_at,
                received_at: origin.received_at,
            };
            self.admit_job(&mention, Prompt { text: message.text.clone() }, refusal).await?;
        }
        Ok(())
    }

    async fn refuse_event(&mut self, origin: &Origin<'_>) -> Result<Option<JobEnd>> {
        let (floor, encrypted_since): (Timestamp, Option<Timestamp>) = self
            .one(sql!(
                "SELECT floor_at, (SELECT encrypted_since FROM bridge_rooms WHERE room_id = $1) FROM bridge_ledger",
                origin.room
            ))
            .await?;
        Ok(if origin.arrived_as == Arrival::Clear && encrypted_since.is_some() {
            Some(JobEnd::ClearInEncryptedRoom)
        } else if origin.sent_at + self.rules.limits.retention < self.now {
            Some(JobEnd::TooOld)
        } else if origin.sent_at.min(origin.received_at) < floor {
            Some(JobEnd::BeforeRestore)
        } else {
            None
        })
    }

    async fn admit_job(&mut self, mention: &Mention, prompt: Prompt, refusal: Option<JobEnd>) -> Result<()> {
        let conversation = mention.conversation();
        let (twins, ahead): (i64, i64) = self
            .one(sql!(
                "SELECT (SELECT COUNT(*) FROM bridge_delegations WHERE matrix_event_id = $1 AND ghost_mxid = $2),
                        (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = $3)",
                &mention.matrix_event_id,
                &mention.ghost_mxid,
                &conversation,
            ))
            .await?;
        if twins > 0 {
            return Ok(());
        }
        let agent = self.rules.agents.borrow().get(&mention.ghost_mxid).cloned();
        let refusal = match refusal {
            None => self.refuse_job(mention, agent.as_deref()).await?,
            refused => refused,
        };
        let (id,) = self
            .one(sql!(
                "INSERT INTO bridge_delegations (matrix_event_id, ghost_mxid, room_id, sender_mxid, thread_root,
                     conversation, arrived_as, target_fingerprint, state, prompt, origin_server_ts, received_at, due_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'pending', $9, $10, $11, $12) RETURNING id",
                &mention.matrix_event_id,
                &mention.ghost_mxid,
                &mention.room_id,
                &mention.sender_mxid,
                &mention.thread_root,
                conversation,
                mention.arrived_as,
                agent.map(|agent| agent.fingerprint()).unwrap_or_default(),
                // A refused prompt is not written even for a moment.
                Json(refusal.is_none().then_some(prompt)),
                mention.origin_server_ts,
                mention.received_at,
                (ahead == 0).then_some(self.now),
            ))
            .await?;
        self.usage.change(&mention.room_id, 1);
        let Some(end) = refusal else {
            self.wakes.queue(Queue::Jobs);
            return Ok(());
        };
        self.end_job(id, end, "admission").await?;
        self.tell_asker(id, mention, catalogue::job_ended(end)).await
    }

    /// Policy, then the bounds, then the rates, so that a refused job uses up nothing.
    async fn refuse_job(&mut self, mention: &Mention, agent: Option<&Agent>) -> Result<Option<JobEnd>> {
        let limits = &self.rules.limits;
        if let Err(end) = mention.vet(agent, limits, self.now) {
            return Ok(Some(end));
        }
        match self.full(&mention.room_id).await? {
            Some(Full::Room) => return Ok(Some(JobEnd::RoomCapacity)),
            Some(Full::Global) => return Ok(Some(JobEnd::GlobalCapacity)),
            None => {}
        }
        let buckets = [
            Bucket { name: format!("jobs {}", mention.sender_mxid), rate: limits.sender_rate },
            Bucket { name: format!("jobs {}", mention.room_id), rate: limits.room_rate },
        ];
        // Another homeserver could backdate its events.
        let is_local = mention.sender_mxid.server() == self.rules.namespace.server;
        let happened = if is_local { mention.origin_server_ts } else { mention.received_at };
        Ok(self.spend(&buckets, happened).await?.map(|empty| [JobEnd::SenderRate, JobEnd::RoomRate][empty]))
    }
}
