//! Turns a message into jobs and controls. Clear and decrypted messages both come through here.

use std::time::Duration;

use super::{
    Queue, Result,
    capacity::{Bucket, Full},
    columns::Json,
    commit::Commit,
    jobs::JobRow,
    routing::{Addressed, Route},
};
use crate::model::{
    EventId, RoomId, Timestamp, UserId,
    agent::Agent,
    catalogue,
    envelope::Envelope,
    event::Body,
    job::{Arrival, JobEnd, Mention, Prompt},
    message::{Message, Said},
    placeholder::Placeholder,
};

/// Mention-free messages in a row, which is how a loop with another bot looks. A pause starts the count again.
const MAX_FOLLOW_UPS: i64 = 50;
const PAUSE_ENDS_FOLLOW_UPS: Duration = Duration::from_mins(10);

/// The event that carried a message.
pub struct Origin<'a> {
    pub event: &'a EventId,
    pub room: &'a RoomId,
    pub sender: &'a UserId,
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
    pub arrived_as: Arrival,
}

impl<'a> Origin<'a> {
    pub fn of(envelope: &'a Envelope) -> Self {
        Self {
            event: &envelope.matrix_event_id,
            room: &envelope.room_id,
            sender: &envelope.sender_mxid,
            sent_at: envelope.origin_server_ts,
            received_at: envelope.received_at,
            arrived_as: Arrival::Encrypted,
        }
    }

    pub(super) fn mention(&self, ghost: &UserId, thread: Option<&EventId>) -> Mention {
        Mention {
            matrix_event_id: self.event.clone(),
            room_id: self.room.clone(),
            sender_mxid: self.sender.clone(),
            ghost_mxid: ghost.clone(),
            thread_root: thread.cloned(),
            arrived_as: self.arrived_as,
            origin_server_ts: self.sent_at,
            received_at: self.received_at,
        }
    }
}

impl Commit<'_> {
    /// For a decrypted message, only the `holders` of its key may act on it.
    pub async fn admit(&mut self, origin: &Origin<'_>, body: &Body, holders: Option<&[UserId]>) -> Result<()> {
        let message = match body {
            Body::Message(message) => message,
            Body::Cancel(target) => return self.cancel_target(origin, target).await.map(drop),
            _ => return Ok(()),
        };
        let ghosts = self.ghosts_in(origin.room).await?;
        let holds = |ghost: &UserId| holders.is_none_or(|holders| holders.contains(ghost));
        let route = self.route(origin, message, &ghosts).await?;
        if matches!(route, Route::Nowhere) {
            return Ok(());
        }
        let refusal = self.refuse_event(origin).await?;
        if let Route::Prompt(said, mut targets) = route {
            targets.retain(|(ghost, addressed)| holds(ghost) || *addressed == Addressed::InVain);
            return self.admit_prompt(origin, message, said, &targets, refusal).await;
        }
        let is_fresh = origin.sent_at + self.rules.limits.max_prompt_age >= self.now;
        match ghosts.iter().find(|ghost| holds(&ghost.ghost_mxid)) {
            Some(speaker) if refusal.is_none() && is_fresh => {
                self.obey(
                    origin,
                    &origin.mention(&speaker.ghost_mxid, message.relation.thread.as_ref()),
                    route,
                    &ghosts,
                )
                .await
            }
            _ => Ok(()),
        }
    }

    async fn admit_prompt(
        &mut self,
        origin: &Origin<'_>,
        message: &Message,
        said: Said,
        targets: &[(UserId, Addressed)],
        mut refusal: Option<JobEnd>,
    ) -> Result<()> {
        let (mut key, mut thread, mut quotes) =
            (origin.event, message.relation.thread.clone(), message.relation.replies_to.clone());
        if let (None, Some(original)) = (refusal, &message.relation.replaces) {
            let known = "SELECT sender_mxid, thread_root, replies_to, replaces FROM bridge_events
                WHERE matrix_event_id = $1 AND room_id = $2";
            match self.optional::<(UserId, _, _, Option<EventId>)>(sql!(known, original, origin.room)).await? {
                // Keyed by the original, an edit finds the original's job and runs nothing again.
                Some((sender, root, quoted, None)) if sender == *origin.sender => {
                    (key, thread, quotes) = (original, root, quoted)
                }
                Some(_) => return Ok(()),
                None => refusal = Some(JobEnd::UnknownOriginal),
            }
        }
        for (ghost, addressed) in targets {
            let mention = Mention { matrix_event_id: key.clone(), ..origin.mention(ghost, thread.as_ref()) };
            let (quotes, is_direct) = (quotes.clone(), *addressed == Addressed::AsDirectChat);
            let refusal = refusal.or((*addressed == Addressed::InVain).then_some(JobEnd::GhostNotInRoom));
            self.admit_job(&mention, Prompt { said: said.clone(), quotes, is_direct }, *addressed, refusal).await?;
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

    /// Makes the event a job or an answer to a question, unless it is one already. A refusal is a job too.
    async fn admit_job(
        &mut self,
        mention: &Mention,
        prompt: Prompt,
        addressed: Addressed,
        refusal: Option<JobEnd>,
    ) -> Result<()> {
        let conversation = mention.conversation();
        let (twins, ahead, questions): (i64, i64, i64) = self
            .one(sql!(
                "SELECT (SELECT COUNT(*) FROM bridge_delegations WHERE matrix_event_id = $1 AND ghost_mxid = $2)
                      + (SELECT COUNT(*) FROM bridge_delegation_controls c JOIN bridge_delegations j ON j.id = c.job_id
                         WHERE c.matrix_event_id = $1 AND j.ghost_mxid = $2),
                        (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND conversation = $3),
                        (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND room_id = $4 AND state = 'awaiting_input')",
                &mention.matrix_event_id,
                &mention.ghost_mxid,
                &conversation,
                &mention.room_id,
            ))
            .await?;
        if twins > 0 || refusal.is_none() && questions > 0 && self.answer_question(mention, &prompt).await? {
            return Ok(());
        }
        let follow_ups = if matches!(addressed, Addressed::Explicitly | Addressed::InVain) {
            0
        } else {
            1 + self.follow_ups(&conversation).await?
        };
        let agent = self.rules.agents.borrow().get(&mention.ghost_mxid).cloned();
        let refusal = match refusal.or((follow_ups > MAX_FOLLOW_UPS).then_some(JobEnd::FollowUpCap)) {
            None => self.refuse_job(mention, agent.as_deref()).await?,
            refused => refused,
        };
        let job: JobRow = self
            .one(sql!(
                "INSERT INTO bridge_delegations (matrix_event_id, ghost_mxid, room_id, sender_mxid, thread_root, conversation,
                     arrived_as, target_fingerprint, state, prompt, origin_server_ts, received_at, turn_began_at, due_at, follow_ups)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'pending', $9, $10, $11, $11, $12, $13) RETURNING *",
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
                follow_ups,
            ))
            .await?;
        self.usage.change(&mention.room_id, 1);
        let Some(end) = refusal else {
            self.wakes.queue(Queue::Jobs);
            return self.open_turn(&job, &Placeholder::default()).await;
        };
        self.end_job(job.id, end, "admission").await?;
        match addressed {
            Addressed::InVain => {
                self.tell_room(&mention.room_id, &mention.matrix_event_id, catalogue::job_ended(end)).await
            }
            // A second notice would only give the other bot something to answer.
            _ if follow_ups > MAX_FOLLOW_UPS + 1 => Ok(()),
            _ => self.tell_asker(&job, catalogue::job_ended(end)).await,
        }
    }

    async fn follow_ups(&mut self, conversation: &str) -> Result<i64> {
        let latest =
            "SELECT follow_ups, ended_at FROM bridge_delegations WHERE conversation = $1 ORDER BY id DESC LIMIT 1";
        let latest: Option<(i64, Option<Timestamp>)> = self.optional(sql!(latest, conversation)).await?;
        let is_recent = |ended_at: Option<Timestamp>| ended_at.is_none_or(|at| self.now < at + PAUSE_ENDS_FOLLOW_UPS);
        Ok(latest.filter(|(_, ended_at)| is_recent(*ended_at)).map_or(0, |(follow_ups, _)| follow_ups))
    }

    /// Policy, then the bounds, then the rates, so that a refused job uses up nothing.
    async fn refuse_job(&mut self, mention: &Mention, agent: Option<&Agent>) -> Result<Option<JobEnd>> {
        let limits = &self.rules.limits;
        let (room, ghost) = (&mention.room_id, &mention.ghost_mxid);
        let budget = match mention.vet(agent, limits, self.now) {
            Ok(agent) => agent.policy.in_room(room).daily_budget,
            Err(end) => return Ok(Some(end)),
        };
        if let Some(budget) = budget
            && self.used_today(room, ghost).await? >= budget.into()
        {
            return Ok(Some(JobEnd::BudgetSpent));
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
        let empty = self.spend(&buckets, happened).await?;
        if empty.is_none() && budget.is_some() {
            self.use_today(room, ghost).await?;
        }
        Ok(empty.map(|empty| [JobEnd::SenderRate, JobEnd::RoomRate][empty]))
    }
}
