//! Who may cancel what. The asker may at once; anyone else waits for their power level to be read.

use serde::Deserialize;

use super::{Lease, Leased, Ledger, Origin, Queue, Result, Work, commit::Commit, jobs::JobRow};
use crate::model::{EventId, RoomId, Timestamp, UserId, envelope::EnvelopeEnd};

/// Requests that one person may have waiting in one room.
const MAX_WAITING_REQUESTS: i64 = 64;

/// A cancel by someone other than the asker.
#[derive(Debug, Deserialize)]
pub struct CancelRequest {
    matrix_event_id: EventId,
    pub room_id: RoomId,
    pub sender_mxid: UserId,
    target_event_id: EventId,
}

impl Work for CancelRequest {
    const QUEUE: Queue = Queue::CancelRequests;

    async fn load(commit: &mut Commit<'_>, lease: Lease) -> Result<Self> {
        commit.one(sql!("SELECT * FROM bridge_cancel_requests WHERE id = $1", lease.id)).await
    }
}

/// What an event stands for: the jobs that it prompted or that posted it, and its envelope's sender if that waits.
pub struct Targets {
    jobs: Vec<JobRow>,
    envelope: Option<UserId>,
}

impl Targets {
    pub fn asker(&self) -> Option<&UserId> {
        self.envelope.as_ref().or(self.jobs.first().map(|job| &job.mention.sender_mxid))
    }
}

impl Ledger {
    pub async fn settle_cancel_request(
        &self,
        request: &Leased<CancelRequest>,
        is_moderator: bool,
        now: Timestamp,
    ) -> Result<()> {
        let CancelRequest { matrix_event_id: event, room_id: room, target_event_id: target, .. } = &request.work;
        let mut commit = self.begin(now).await?;
        commit.fence(request.lease).await?;
        commit.run(sql!("DELETE FROM bridge_cancel_requests WHERE id = $1", request.lease.id)).await?;
        if is_moderator {
            let targets = commit.targets(room, target).await?;
            commit.cancel(room, target, targets, event).await?;
        }
        commit.finish().await
    }
}

impl Commit<'_> {
    /// Returns whether `target` stands for anything that can be cancelled.
    pub async fn cancel_target(&mut self, origin: &Origin<'_>, target: &EventId) -> Result<bool> {
        let targets = self.targets(origin.room, target).await?;
        let Some(asker) = targets.asker() else {
            return Ok(false);
        };
        if asker == origin.sender {
            return self.cancel(origin.room, target, targets, origin.event).await.map(|()| true);
        }
        self.wakes.queue(Queue::CancelRequests);
        let request = sql!(
            "INSERT INTO bridge_cancel_requests (matrix_event_id, room_id, sender_mxid, target_event_id, due_at)
             SELECT $1, $2, $3, $4, $5 WHERE (SELECT COUNT(*) FROM bridge_cancel_requests WHERE room_id = $2 AND sender_mxid = $3) < $6
             ON CONFLICT DO NOTHING",
            origin.event,
            origin.room,
            origin.sender,
            target,
            self.now,
            MAX_WAITING_REQUESTS,
        );
        self.run(request).await.map(|_| true)
    }

    /// A bare `!cancel`: all that the sender asked before it, in the thread or the room, or else the latest of anyone's.
    pub async fn cancel_all(&mut self, origin: &Origin<'_>, thread: Option<&EventId>) -> Result<bool> {
        let earlier = sql!(
            "SELECT e.matrix_event_id, e.sender_mxid FROM bridge_events e WHERE e.matrix_event_id IN (
                 SELECT matrix_event_id FROM bridge_delegations WHERE ended_at IS NULL AND room_id = $1 AND terminal_reason IS NULL
                 UNION SELECT matrix_event_id FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1 AND sender_mxid = $4
             ) AND e.id < (SELECT id FROM bridge_events WHERE matrix_event_id = $2)
             AND ($3 IS NULL OR $3 = e.thread_root OR $3 = e.matrix_event_id) ORDER BY e.id DESC",
            origin.room,
            origin.event,
            thread,
            origin.sender,
        );
        let mut prompts: Vec<(EventId, UserId)> = self.all(earlier).await?;
        if prompts.iter().any(|(_, asker)| asker == origin.sender) {
            prompts.retain(|(_, asker)| asker == origin.sender);
        } else {
            prompts.truncate(1);
        }
        for (prompt, _) in &prompts {
            self.cancel_target(origin, prompt).await?;
        }
        Ok(!prompts.is_empty())
    }

    pub async fn targets(&mut self, room: &RoomId, target: &EventId) -> Result<Targets> {
        let jobs = sql!(
            "SELECT * FROM bridge_delegations j WHERE ended_at IS NULL AND room_id = $1 AND terminal_reason IS NULL
             AND (matrix_event_id = $2 OR EXISTS (SELECT 1 FROM bridge_outbox WHERE job_id = j.id AND event_id = $2))",
            room,
            target,
        );
        let envelope = sql!(
            "SELECT sender_mxid FROM bridge_encrypted_intake WHERE matrix_event_id = $2 AND room_id = $1 AND terminal_reason IS NULL",
            room,
            target,
        );
        Ok(Targets { jobs: self.all(jobs).await?, envelope: self.optional(envelope).await?.map(|(sender,)| sender) })
    }

    async fn cancel(&mut self, room: &RoomId, target: &EventId, targets: Targets, by: &EventId) -> Result<()> {
        self.end_envelope(room, target, EnvelopeEnd::Cancelled).await?;
        for job in &targets.jobs {
            self.cancel_job(job, by).await?;
        }
        Ok(())
    }
}
