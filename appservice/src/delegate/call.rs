//! The one call: everything that can refuse it comes first, then the commit that forbids a second.

use std::{sync::Arc, time::Duration};

use super::{Step, Stop, Worker};
use crate::{
    backend::{Backend, Exchange},
    clock,
    context::{Context, Setback},
    dispatch::insist,
    ledger::Standing,
    model::{
        agent::Agent,
        job::{Arrival, JobEnd, Prompt},
    },
    sidecar::Audience,
};

const JUST_OPENED: Duration = Duration::from_secs(1);

impl Worker {
    pub(super) async fn call(&mut self) -> Step<Exchange> {
        let context = self.context.clone();
        let Context { ledger, config, .. } = &*context;
        let (mention, prompt) = (self.job.work.mention.clone(), self.job.work.prompt.clone());
        let agent = context.agent(&mention.ghost_mxid);
        let agent = mention.vet(agent.as_deref(), &config.limits, clock::now()).map_err(Stop::End)?;
        let backend = self.clear_to_send(&prompt, mention.arrived_as).await?;
        let mut request = self.request(&prompt, &mention.matrix_event_id, self.context_id().await?).await?;
        request.context_id = request.context_id.or(agent.protocol.first_context_id(request.message_id));

        ledger.prepare_call(&mut self.job, &backend.profile().version, clock::now()).await?;
        match backend.start(&request).await {
            Ok(updates) => Ok(self.exchange(backend, Some(updates), request.context_id)),
            Err(failure) => {
                if failure.end == JobEnd::AgentUnreachable {
                    insist(|| ledger.never_left(&self.job, clock::now())).await?;
                }
                Err(self.retry_or_fail(failure))
            }
        }
    }

    /// The checks before any words go to the agent. It also starts the reads that the reply's seal will need.
    pub(super) async fn clear_to_send(&self, prompt: &Prompt, arrived_as: Arrival) -> Step<Arc<dyn Backend>> {
        let (Context { ledger, homeserver, sidecar, .. }, mention) = (&*self.context, &self.job.work.mention);
        let (room_id, ghost) = (&mention.room_id, &mention.ghost_mxid);
        let agent = self.target().map_err(Stop::End)?;
        agent.policy.takes(&mention.sender_mxid, room_id, arrived_as).map_err(Stop::End)?;
        let sealed_under = match ledger.standing(room_id, ghost).await? {
            Some((Standing::Joined, sealed_under)) => sealed_under,
            Some((Standing::Invited, _)) => return Err(Setback::waiting_for("the ghost to join").into()),
            _ => return Err(Stop::End(JobEnd::GhostNotInRoom)),
        };
        let backend = self.context.backends.of(&agent).await.map_err(|failure| self.retry_or_fail(failure))?;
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
        Ok(backend)
    }

    /// The job's agent, as it was when the job was admitted.
    pub(super) fn target(&self) -> Result<Arc<Agent>, JobEnd> {
        let agent = self.context.agent(&self.job.work.mention.ghost_mxid).ok_or(JobEnd::AgentRemoved)?;
        if agent.fingerprint() == self.job.work.target_fingerprint { Ok(agent) } else { Err(JobEnd::TargetChanged) }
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
