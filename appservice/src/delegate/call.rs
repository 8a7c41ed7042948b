//! The one call: everything that can refuse it comes first, then the commit that forbids a second.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::{Step, Stop, Worker};
use crate::{
    a2a::{self, Ask, Card, CardError},
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Standing,
    model::{
        agent::Agent,
        answer::TaskState,
        job::{Arrival, JobEnd, Prompt},
    },
    sidecar::Audience,
};

const JUST_OPENED: Duration = Duration::from_secs(1);

impl Worker {
    pub(super) async fn call(&mut self) -> Step {
        let context = self.context.clone();
        let Context { ledger, a2a, config, .. } = &*context;
        let (mention, prompt) = (self.job.work.mention.clone(), self.job.work.prompt.clone());
        let agent = context.agent(&mention.ghost_mxid);
        mention.vet(agent.as_deref(), &config.limits, clock::now()).map_err(Stop::End)?;
        let card = self.clear_to_send(&prompt, mention.arrived_as).await?;

        let (texts, files) = self.gather(&prompt).await?;
        let (message_id, sender) = (mention.a2a_message_id(&mention.matrix_event_id), &mention.sender_mxid);
        // Offered even for a first message, because an agent that answers in a plain message may name none.
        let context_id = self.context_id().await?.unwrap_or_else(|| Uuid::new_v5(&message_id, b"context").to_string());
        let ask = Ask { message_id, context_id: Some(&context_id), task_id: None, sender, texts, files };

        ledger.prepare_call(&mut self.job, &card.version, clock::now()).await?;
        let (mut task, mut updates) = match a2a.send(&card, &ask).await {
            Ok(response) => response,
            Err(error @ a2a::Error::NeverLeft(_)) => {
                insist(|| ledger.never_left(&self.job, clock::now())).await?;
                return Err(Stop::Unreachable(error.to_string()));
            }
            Err(error) => return Err(failed(error)),
        };
        drop(ask);
        let deadline = Instant::now() + config.request_timeout;
        loop {
            if task.ids.task.is_some() || task.status.state != TaskState::Working {
                task.ids.context.get_or_insert_with(|| context_id.clone());
            }
            if let Some(outcome) = self.outcome(&task) {
                return Ok(self.conclude(&outcome, &task.ids).await?);
            }
            if task.ids.task.is_some() {
                self.job.work = insist(|| ledger.task_accepted(&self.job, &task.ids, clock::now())).await?;
                return self.follow(Some((task, updates))).await;
            }
            // A stream may open with something that names no task.
            let next = timeout_at(deadline, async { updates.as_mut()?.next().await });
            task.apply(next.await.ok().flatten().unwrap_or(Err(a2a::Error::Unreadable)).map_err(failed)?);
        }
    }

    /// The checks before any words go to the agent. It also starts the reads that the reply's seal will need.
    pub(super) async fn clear_to_send(&self, prompt: &Prompt, arrived_as: Arrival) -> Step<Arc<Card>> {
        let (Context { ledger, homeserver, sidecar, .. }, mention) = (&*self.context, &self.job.work.mention);
        let (room_id, ghost) = (&mention.room_id, &mention.ghost_mxid);
        let agent = self.target().map_err(Stop::End)?;
        agent.policy.takes(&mention.sender_mxid, room_id, arrived_as).map_err(Stop::End)?;
        let sealed_under = match ledger.standing(room_id, ghost).await? {
            Some((Standing::Joined, sealed_under)) => sealed_under,
            Some((Standing::Invited, _)) => return Err(Setback::waiting_for("the ghost to join").into()),
            _ => return Err(Stop::End(JobEnd::GhostNotInRoom)),
        };
        let card = self.card(&agent).await?;
        let room = homeserver.room(room_id, ghost);
        // Anyone who can write to the homeserver can forge a clear event, so it counts only in a clear room.
        if arrived_as == Arrival::Clear
            && (sealed_under.is_some() || room.is_encrypted().await.map_err(unreadable_room)?)
        {
            ledger.remember_encrypted(room_id, clock::now()).await?;
            return Err(Stop::End(JobEnd::ClearInEncryptedRoom));
        }
        // A third member's arrival may never have been pushed, and then these words could be for them.
        if prompt.is_direct {
            let read_at = clock::now();
            let members = room.members().await.map_err(unreadable_room)?.len();
            if members > 2 {
                ledger.count_members(room_id, members, read_at).await?;
                return Err(Stop::End(JobEnd::NotDirect));
            }
        }
        // Opening the event has asked for them, unless it has waited since.
        if let (Some(sidecar), Some(settings_version)) = (sidecar, &sealed_under)
            && clock::now().since(self.job.work.turn_began_at) > JUST_OPENED
        {
            sidecar.prepare_room(Audience {
                ghost,
                room: room_id,
                triggered_at: self.job.work.turn_began_at,
                trigger: Some(&mention.matrix_event_id),
                settings_version,
            });
        }
        Ok(card)
    }

    /// The job's agent, as it was when the job was admitted.
    pub(super) fn target(&self) -> Result<Arc<Agent>, JobEnd> {
        let agent = self.context.agent(&self.job.work.mention.ghost_mxid).ok_or(JobEnd::AgentRemoved)?;
        if agent.fingerprint() == self.job.work.target_fingerprint { Ok(agent) } else { Err(JobEnd::TargetChanged) }
    }

    async fn card(&self, agent: &Arc<Agent>) -> Step<Arc<Card>> {
        self.context.a2a.card(agent).await.map_err(|error| match error {
            CardError::Unreachable(_) => Stop::Unreachable(error.to_string()),
            CardError::Unverified(_) => Stop::fail(JobEnd::Quarantined, error),
            CardError::Unusable(_) | CardError::Credentials(_) => Stop::fail(JobEnd::CardUnusable, error),
        })
    }

    /// The conversation's context, unless it could tell the asker of things said before they joined.
    async fn context_id(&self) -> Step<Option<String>> {
        let mention = &self.job.work.mention;
        let Some(kept) = self.context.ledger.context(&self.job.work).await? else { return Ok(None) };
        let was_there =
            kept.asker_mxid.as_ref() == Some(&mention.sender_mxid) || self.asker_was_there(kept.began_at).await?;
        Ok(was_there.then_some(kept.a2a_context_id))
    }
}

pub(super) fn unreadable_room(error: crate::homeserver::Error) -> Stop {
    if error.is_final() { Stop::End(JobEnd::GhostNotInRoom) } else { error.into() }
}

/// How a message ends that has left, and has got no usable response.
pub(super) fn failed(error: a2a::Error) -> Stop {
    let end = match error {
        a2a::Error::NeverLeft(_) | a2a::Error::Lost(_) => JobEnd::AcknowledgementLost,
        a2a::Error::Refused(_) | a2a::Error::TaskNotFound => JobEnd::AgentRefused,
        a2a::Error::Quarantined(_) => JobEnd::Quarantined,
        a2a::Error::Unreadable => JobEnd::ResponseUnreadable,
        a2a::Error::TooLarge => JobEnd::ResponseTooLarge,
    };
    Stop::fail(end, error)
}
