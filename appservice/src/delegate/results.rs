//! Turns what an agent has said into what the ledger stores: an outcome, a question or a draft, each screened first.

use super::{Step, Worker};
use crate::{
    clock,
    dispatch::insist,
    model::{
        answer::{Task, TaskState},
        catalogue,
        job::{JobEnd, Outcome},
        outgoing::Body,
        policy::CredentialScan,
    },
};

impl Worker {
    /// What a task comes to, unless it goes on.
    pub(super) fn outcome(&self, task: &Task) -> Option<Outcome> {
        Some(Outcome::Ended(match task.status.state {
            TaskState::Working | TaskState::InputRequired => return None,
            TaskState::Completed => {
                let (task, was_masked) = self.screened(task);
                let mut answer = task.answer(self.prompt(), &self.context.config.files);
                if was_masked && let Outcome::Answer { bodies, .. } = &mut answer {
                    bodies.push(Body::plain(catalogue::MASKED));
                }
                return Some(answer);
            }
            TaskState::Failed => JobEnd::AgentFailed,
            TaskState::Rejected => JobEnd::AgentRejected,
            TaskState::Cancelled => JobEnd::Cancelled,
            TaskState::AuthRequired => JobEnd::AuthRequired,
        }))
    }

    /// Commits what the task has come to. Returns whether that has ended the lease.
    pub(super) async fn settle(&self, task: &Task) -> Step<bool> {
        if let Some(outcome) = self.outcome(task) {
            self.conclude(&outcome, &task.ids).await?;
        } else if self.is_working(task) {
            return self.report(task).await.map(|()| false);
        } else {
            let (task, was_masked) = self.screened(task);
            // Some agents put the question in an artifact, and others put it behind one.
            let (mut draft, mut question) = (task.draft(self.prompt()), task.status_words(self.prompt()));
            if question.is_empty() || draft.as_ref() == question.first() {
                question = vec![draft.take().unwrap_or_else(|| Body::plain(catalogue::UNWORDED_QUESTION))];
            }
            if was_masked {
                question.insert(0, Body::plain(catalogue::MASKED));
            }
            insist(|| self.context.ledger.ask(&self.job, &task.status.id, draft.as_ref(), &question, clock::now()))
                .await?;
        }
        Ok(true)
    }

    pub(super) async fn report(&self, task: &Task) -> Step {
        let (task, _) = self.screened(task);
        let draft = task.draft(self.prompt());
        // Once the answer itself is coming, a note could only repeat it.
        let has_news = draft.is_none() && task.status.state == TaskState::Working;
        let note = has_news.then(|| task.status_words(self.prompt()).into_iter().next()).flatten();
        if draft.is_some() || note.is_some() {
            self.context.ledger.report(&self.job, draft.as_ref(), note.as_ref(), clock::now()).await?;
        }
        Ok(())
    }

    /// The task as it may be stored and shown, and whether that took any masking.
    fn screened(&self, task: &Task) -> (Task, bool) {
        let (mut task, agent) = (task.clone(), self.context.agent(&self.job.work.mention.ghost_mxid));
        let is_scanned = agent.is_none_or(|agent| agent.policy.credential_scan == CredentialScan::Mask);
        let was_masked = is_scanned && task.mask_credentials(task.status.state != TaskState::Working);
        (task, was_masked)
    }

    fn prompt(&self) -> &str {
        &self.job.work.prompt.said.text.0
    }
}
