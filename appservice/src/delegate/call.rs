//! The one call: everything that can refuse it comes first, then the commit that forbids a second.

use std::sync::Arc;

use super::{
    Delegation, Step, Stop, Worker,
    request::{Background, Gathered},
};
use crate::{
    backend::{Backend, Exchange, SendPermit},
    clock, homeserver,
    intake::rooms::{note_encrypted, note_member_count},
    ledger::{conversations, rooms},
    model::{
        EventId, Private, Timestamp,
        agent::Agent,
        catalogue,
        job::{Arrival, Context, JobEnd, Prompt},
        room::{MAX_DIRECT_CHAT_MEMBERS, MembershipState, RoomFacts},
    },
    policy::admission::vet,
    retry::RetryReason,
    sidecar::Audience,
};

/// What the checks before a call have found out.
pub(super) struct Cleared {
    pub backend: Arc<dyn Backend>,
    pub asker_name: Option<Private<String>>,
}

impl Worker {
    pub(super) async fn call(&mut self) -> Step<Exchange> {
        let stage = self.stage.clone();
        let mention = self.job.work.mention.clone();
        let prompt = self.job.work.turn.prompt.clone().ok_or(Stop::End(JobEnd::ContentLost))?;
        let agent = stage.rules.agent(&mention.ghost_mxid);
        let agent = vet(&mention, agent.as_deref(), &stage.rules.limits, clock::now()).map_err(Stop::End)?;
        let job = &self.job.work;
        let read = (rooms::facts(&mention.room_id), conversations::context(job), conversations::context_of_root(job));
        let (room, own_context, context_of_root) = stage.ledger.read(read).await?;
        let Cleared { backend, asker_name } = self.clear_to_send(&prompt, mention.arrived_as, &room).await?;
        self.check_for_rollback(&mention.matrix_event_id, Some(mention.origin_server_ts), &room).await?;
        let own_context = self.shareable(own_context).await?;
        // A recap has the root among its messages, under their rules.
        let root = mention.thread_root.as_ref().filter(|_| own_context.is_none() && prompt.recap.is_none());
        let context_id = own_context.or(self.shareable(context_of_root).await?);
        let excerpt = self.history(&prompt, agent, &room).await?;
        let tally = excerpt.as_ref().map(|excerpt| excerpt.tally);
        let background = Background { excerpt, root };
        let Gathered { mut request, oldest, left_out } =
            self.request(&prompt, &mention.matrix_event_id, background, agent, asker_name).await?;
        request.context_id = context_id.or(agent.protocol.first_context_id(request.message_id));
        self.context_began_at = oldest.into_iter().fold(self.context_began_at, Ord::min);

        let prepared = self.prepare(|plan| {
            oldest.into_iter().for_each(|written_at| plan.quote(written_at, request.context_id.as_deref()));
            tally.into_iter().for_each(|tally| plan.count_history(tally));
            left_out.iter().for_each(|cause| plan.remark("root", &catalogue::root_file_left_out(&cause.0)));
            plan.prepare_call(&backend.profile().version)
        });
        let (permit, context_id) = (SendPermit::Recorded(prepared.await?), request.context_id.clone());
        let message_id = request.message_id;
        stage.rollbacks.note_call(message_id);
        match backend.start(request, permit).await {
            Ok(updates) => {
                stage.backends.note_response(&mention.ghost_mxid);
                Ok(self.exchange(backend, Some(updates), context_id))
            }
            Err(failure) => {
                if failure.end == JobEnd::AgentUnreachable {
                    stage.rollbacks.note_call_never_left(message_id);
                    self.record(|plan| plan.call_never_left()).await?;
                }
                Err(self.retry_or_fail(failure))
            }
        }
    }

    /// The checks before any words go to the agent. It also starts the reads that the reply's seal will need.
    pub(super) async fn clear_to_send(&self, prompt: &Prompt, arrived_as: Arrival, facts: &RoomFacts) -> Step<Cleared> {
        let Delegation { ledger, rules, homeserver, backends, access, .. } = &*self.stage;
        let mention = &self.job.work.mention;
        let agent = self.target().map_err(Stop::End)?;
        agent.policy.takes(&mention.sender_mxid, &facts.id, arrived_as).map_err(Stop::End)?;
        let ghost = facts.ghost(&mention.ghost_mxid).ok_or(Stop::End(JobEnd::GhostNotInRoom))?;
        if ghost.state != MembershipState::Joined || prompt.is_direct && ghost.is_uncounted() {
            return Err(RetryReason::waiting_for("the ghost to join").into());
        }
        let backend = backends.of(&agent).await.map_err(|failure| self.retry_or_fail(failure))?;
        self.prepare_room(facts);
        let asker_name = access.check(mention, facts, homeserver).await.map_err(Stop::End)?;
        let room = homeserver.room(&facts.id, &mention.ghost_mxid);
        // Anyone who can write to the homeserver can forge a clear event, so it counts only in a clear room.
        if arrived_as == Arrival::Clear
            && (facts.encrypted_since.is_some() || room.is_encrypted().await.map_err(unreadable_room)?)
        {
            note_encrypted(ledger, rules, &facts.id, clock::now()).await?;
            return Err(Stop::End(JobEnd::ClearInEncryptedRoom));
        }
        // A third member's arrival may never have been pushed, and then these words could be for them.
        if prompt.is_direct {
            let read_at = clock::now();
            let members = room.members().await.map_err(unreadable_room)?.len();
            if members > MAX_DIRECT_CHAT_MEMBERS {
                note_member_count(ledger, rules, &facts.id, members, read_at).await?;
                return Err(Stop::End(JobEnd::NotDirect));
            }
        }
        Ok(Cleared { backend, asker_name })
    }

    /// `event` is the message that is about to go to the agent.
    pub(super) async fn check_for_rollback(
        &self,
        event: &EventId,
        sent_at: Option<Timestamp>,
        room: &RoomFacts,
    ) -> Step {
        let mention = &self.job.work.mention;
        match self.stage.rollbacks.check_call(mention.a2a_message_id(event), sent_at, &mention.ghost_mxid, room).await {
            Err(RetryReason::Homeserver(error)) => Err(unreadable_room(error)),
            checked => Ok(checked?),
        }
    }

    fn prepare_room(&self, room: &RoomFacts) {
        let job = &self.job.work;
        if let Some(sidecar) = self.stage.sidecar.as_ref().filter(|_| room.encrypted_since.is_some()) {
            sidecar.prepare_room(Audience {
                ghost: &job.mention.ghost_mxid,
                room: &room.id,
                triggered_at: job.turn.began_at,
                trigger: Some(&job.mention.matrix_event_id),
                settings_version: &room.settings_version,
            });
        }
    }

    /// The job's agent, as it was when the job was admitted.
    pub(super) fn target(&self) -> Result<Arc<Agent>, JobEnd> {
        let agent = self.stage.rules.agent(&self.job.work.mention.ghost_mxid).ok_or(JobEnd::AgentRemoved)?;
        if agent.fingerprint() == self.job.work.target_fingerprint { Ok(agent) } else { Err(JobEnd::TargetChanged) }
    }

    /// The conversation's context, unless it could tell the asker of things said before they joined.
    async fn shareable(&mut self, context: Option<Context>) -> Step<Option<String>> {
        let Some(Context { a2a_context_id, began_at, asker_mxid }) = context else { return Ok(None) };
        if asker_mxid.as_ref() != Some(&self.job.work.mention.sender_mxid) && !self.asker_was_there(began_at).await? {
            return Ok(None);
        }
        self.context_began_at = self.context_began_at.min(began_at);
        Ok(Some(a2a_context_id))
    }
}

pub(super) fn unreadable_room(error: homeserver::Error) -> Stop {
    if error.is_final() { Stop::End(JobEnd::GhostNotInRoom) } else { error.into() }
}
