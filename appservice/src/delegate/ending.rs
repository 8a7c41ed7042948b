//! How a worker ends its job: with the agent's outcome, or with the reason why there is none.

use super::{Stop, Worker};
use crate::{
    backend::{Exchange, SendPermit, Task},
    clock,
    ledger::{Durable, files},
    memory::off_thread_if_large,
    model::{
        Timestamp, catalogue,
        failure::Failure,
        job::{AgentIds, JobEnd, JobState, KnownTask, Outcome},
        outbox::Draft,
        outgoing::{Body, Content},
        placeholder::StatusLine,
        retries::Cause,
        transcript::Transcript,
    },
    retry::{RetryReason, retry_commit},
};

/// About 25 seconds of backoff: enough for an agent to restart, short enough for a person to wait.
const MAX_FAILED_CONNECTS: u32 = 8;

impl Worker {
    /// For a task that has ended.
    pub(super) async fn finish(&mut self, transcript: Transcript) -> Result<(), RetryReason> {
        let (ids, presentation) = (transcript.ids(), self.presentation());
        let outcome = off_thread_if_large(transcript.size(), move || presentation.outcome(&transcript)).await;
        self.store_files(&outcome).await?;
        let new_context = self.new_context(&ids);
        self.record(|plan| {
            new_context.iter().for_each(|(context, began_at)| plan.keep_context(context, *began_at));
            plan.conclude(&outcome, &ids)
        })
        .await
    }

    pub(super) async fn stop(&mut self, stop: Stop, exchange: Option<Exchange>) -> Result<(), RetryReason> {
        let (end, failure) = match stop {
            Stop::Retry(reason) => return Err(reason),
            Stop::AgentFailed(cause, failure) => {
                let mut placeholder = self.placeholder(exchange.as_ref());
                if failure.is_outage() && !matches!(self.job.work.state, JobState::AwaitingInput { .. }) {
                    placeholder.line = StatusLine::Unreachable;
                }
                self.stage.backends.note_failure(&self.job.work.mention.ghost_mxid, &failure);
                self.show(placeholder).await?;
                return Err(RetryReason::Other(cause, failure.detail));
            }
            Stop::Refuse(end, cause) => {
                let refusal =
                    Outcome { bodies: vec![Body::plain(catalogue::prompt_refused(&cause.0))], ..Outcome::ended(end) };
                return self.record(|plan| plan.conclude(&refusal, &AgentIds::default())).await;
            }
            Stop::Fail(failure) => (failure.end, Some(failure)),
            Stop::End(end) => (end, None),
        };
        if let Some(failure) = &failure {
            let mention = &self.job.work.mention;
            tracing::warn!(event = %mention.matrix_event_id, ghost = %mention.ghost_mxid, %end, "{failure}");
            self.stage.backends.note_failure(&mention.ghost_mxid, failure);
        }
        // Dropping the rest hangs up.
        let transcript = exchange.map(|exchange| exchange.transcript);
        let draft =
            transcript.as_ref().map_or_else(|| self.job.work.turn.placeholder.draft.clone(), |said| said.draft());
        let ids = transcript.map(|said| said.ids).unwrap_or_default();
        let (error, presentation) = (failure.and_then(|failure| failure.words), self.presentation());
        let outcome =
            off_thread_if_large(draft.0.len(), move || presentation.interruption(end, &draft, error.as_ref())).await;
        self.store_files(&outcome).await?;

        let (task, new_context) = (self.job.work.state.task().cloned(), self.new_context(&ids));
        let conclude = || {
            self.commits().durable(&self.job, clock::now(), |plan| {
                new_context.iter().for_each(|(context, began_at)| plan.keep_context(context, *began_at));
                if end == JobEnd::AskerRemoved { plan.conclude_quietly(end) } else { plan.conclude(&outcome, &ids) }
            })
        };
        let (job, concluded) = retry_commit(conclude).await?;
        self.job.work = job;
        if let Some(task) = task.filter(|_| !matches!(end, JobEnd::Cancelled | JobEnd::TaskLost | JobEnd::Quarantined))
        {
            self.abandon(&task, concluded).await;
        }
        Ok(())
    }

    /// Tells the agent to drop a task, once a commit has made sure that it is not told twice.
    pub(super) async fn abandon(&self, task: &KnownTask, durable: Durable) {
        let Ok(agent) = self.target() else { return };
        if let Ok(backend) = self.stage.backends.of(&agent).await {
            let task = Task { id: &task.id, asker: &self.job.work.mention.sender_mxid, allowance: &self.allowance };
            let _ = backend.cancel(task, SendPermit::Recorded(durable)).await;
        }
    }

    /// A call that never left is tried again for a while.
    pub(super) fn retry_or_fail(&self, failure: Failure) -> Stop {
        if failure.end != JobEnd::AgentUnreachable {
            return Stop::Fail(failure);
        }
        self.stage.backends.forget(&self.job.work.mention.ghost_mxid);
        if self.may_connect_again() { Stop::AgentFailed(Cause::Connect, failure) } else { Stop::Fail(failure) }
    }

    pub(super) fn may_connect_again(&self) -> bool {
        self.job.lease.retries.count(Cause::Connect) < MAX_FAILED_CONNECTS
    }

    /// A known task's context was kept when it was accepted, and may have been forgotten on purpose since.
    pub(super) fn new_context(&self, ids: &AgentIds) -> Option<(String, Timestamp)> {
        let is_first_response = matches!(self.job.work.state, JobState::Prepared { .. });
        ids.context.clone().filter(|_| is_first_response).map(|context| (context, self.context_began_at))
    }

    async fn store_files(&self, outcome: &Outcome) -> Result<(), RetryReason> {
        for (place, file) in outcome.files.iter().enumerate() {
            let marker = Draft::file(&self.job.work, place, Content::file(file), file.bytes.0.len()).marker;
            retry_commit(|| async {
                Ok(files::store(&self.stage.ledger, &self.job.lease, &marker, &file.bytes).await?)
            })
            .await?;
        }
        Ok(())
    }
}
