//! The one call: everything that can refuse it comes first, then the commit that forbids a second.

use std::sync::Arc;

use super::Worker;
use crate::{
    a2a::{self, Ask, CardError},
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Standing,
    model::{
        agent::Agent,
        job::{Arrival, JobEnd},
    },
    sidecar::Audience,
};

/// About 25 seconds of backoff: enough for an agent to restart, short enough for a person to wait.
const MAX_FAILED_CONNECTS: u32 = 8;

/// What the checks before a call found.
struct Cleared {
    agent: Arc<Agent>,
    /// The version of the room's settings, if the reply will be sealed.
    sealed_under: Option<String>,
}

impl Worker {
    pub(super) async fn call(&mut self) -> Result<(), Setback> {
        let context = self.context.clone();
        let Context { ledger, a2a, sidecar, .. } = &*context;
        let Cleared { agent, sealed_under } = match self.check().await? {
            Ok(cleared) => cleared,
            Err(end) => return self.end(end).await,
        };
        let card = match a2a.card(&agent).await {
            Ok(card) => card,
            Err(error @ CardError::Unreachable(_)) => return self.unreachable(error).await,
            Err(error @ CardError::Unusable(_)) => return self.fail(JobEnd::CardUnusable, error).await,
        };
        let context_id = self.context_id().await?;
        let mention = self.job.work.mention.clone();
        if let (Some(sidecar), Some(settings_version)) = (sidecar, &sealed_under) {
            let (ghost, room, triggered_at) = (&mention.ghost_mxid, &mention.room_id, mention.received_at);
            sidecar.prepare_room(Audience { ghost, room, triggered_at, settings_version });
        }

        let called_at = clock::now();
        ledger.prepare_call(&mut self.job, &card.version, called_at).await?;
        let ask = Ask {
            message_id: mention.a2a_message_id(),
            context_id: context_id.as_deref(),
            sender: &mention.sender_mxid,
            text: &self.job.work.prompt.text,
        };
        let task = match a2a.send(&card, &ask).await {
            Ok(task) => task,
            Err(error) => return self.call_failed(error).await,
        };
        match (self.outcome(&task), &task.ids.task) {
            (Some(outcome), _) => self.conclude(&outcome, &task.ids).await,
            (None, Some(task_id)) => {
                insist(|| ledger.task_accepted(&self.job, &task.ids, clock::now())).await?;
                self.follow(task_id, called_at).await
            }
            (None, None) => self.fail(JobEnd::ResponseUnreadable, "the agent's task has no usable ID").await,
        }
    }

    async fn check(&self) -> Result<Result<Cleared, JobEnd>, Setback> {
        let (Context { ledger, homeserver, config, .. }, job) = (&*self.context, &self.job.work);
        let (room, ghost) = (&job.mention.room_id, &job.mention.ghost_mxid);
        let Some(agent) = self.context.agent(ghost) else { return Ok(Err(JobEnd::AgentRemoved)) };
        if let Err(end) = job.mention.vet(Some(&agent), &config.limits, clock::now()) {
            return Ok(Err(end));
        }
        if agent.fingerprint() != job.target_fingerprint {
            return Ok(Err(JobEnd::TargetChanged));
        }
        let sealed_under = match ledger.standing(room, ghost).await? {
            Some((Standing::Joined, sealed_under)) => sealed_under,
            Some((Standing::Invited, _)) => return Err(Setback::waiting_for("the ghost to join")),
            _ => return Ok(Err(JobEnd::GhostNotInRoom)),
        };
        // Anyone who can write to the homeserver can forge a clear event, so it counts only in a clear room.
        if job.mention.arrived_as == Arrival::Clear {
            match homeserver.room(room, ghost).is_encrypted().await {
                Ok(false) if sealed_under.is_none() => {}
                Err(error) if error.is_final() => return Ok(Err(JobEnd::GhostNotInRoom)),
                is_encrypted => {
                    is_encrypted?;
                    ledger.remember_encrypted(room, clock::now()).await?;
                    return Ok(Err(JobEnd::ClearInEncryptedRoom));
                }
            }
        }
        Ok(Ok(Cleared { agent, sealed_under }))
    }

    /// The conversation's context, unless it could tell the asker of things said before they joined.
    async fn context_id(&self) -> Result<Option<String>, Setback> {
        let mention = &self.job.work.mention;
        let Some(kept) = self.context.ledger.context(&self.job.work).await? else { return Ok(None) };
        let was_there = kept.asker_mxid.as_ref() == Some(&mention.sender_mxid) || {
            let room = self.context.homeserver.room(&mention.room_id, &mention.ghost_mxid);
            room.joined_at(&mention.sender_mxid).await?.is_some_and(|joined_at| joined_at <= kept.began_at)
        };
        Ok(was_there.then_some(kept.a2a_context_id))
    }

    async fn call_failed(&self, error: a2a::Error) -> Result<(), Setback> {
        let end = match error {
            a2a::Error::NeverLeft(_) => {
                insist(|| self.context.ledger.never_left(&self.job, clock::now())).await?;
                return self.unreachable(error).await;
            }
            a2a::Error::Lost(_) => JobEnd::AcknowledgementLost,
            a2a::Error::Refused(_) | a2a::Error::TaskNotFound => JobEnd::AgentRefused,
            a2a::Error::Unreadable => JobEnd::ResponseUnreadable,
            a2a::Error::TooLarge => JobEnd::ResponseTooLarge,
        };
        self.fail(end, error).await
    }

    async fn unreachable(&self, cause: impl std::fmt::Display) -> Result<(), Setback> {
        if self.job.lease.failures < MAX_FAILED_CONNECTS {
            return Err(Setback::Waiting(cause.to_string()));
        }
        self.fail(JobEnd::AgentUnreachable, cause).await
    }
}
