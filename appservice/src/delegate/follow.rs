//! Polls a known task. It is resumed after any interruption, and never sent again.

use std::time::Duration;

use tokio::time::sleep;

use super::Worker;
use crate::{
    a2a, clock,
    context::{Context, Setback},
    model::{Timestamp, job::JobEnd},
};

const SHORTEST_POLL: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_secs(5);
/// A longer pause is spent in the ledger, holding no worker.
const LONGEST_HELD_PAUSE: Duration = Duration::from_millis(500);

impl Worker {
    pub(super) async fn follow(&self, task_id: &str, called_at: Timestamp) -> Result<(), Setback> {
        let Context { ledger, a2a, config, draining, .. } = &*self.context;
        let agent = match self.context.agent(&self.job.work.mention.ghost_mxid) {
            Some(agent) if agent.fingerprint() == self.job.work.target_fingerprint => agent,
            _ => return self.fail(JobEnd::TaskLost, "the task's agent was removed or moved").await,
        };
        loop {
            // Asked even past the deadline: after an outage the answer may be waiting.
            let polled = match a2a.card(&agent).await {
                Ok(card) => a2a.task(&card, task_id).await,
                Err(error) => Err(a2a::Error::NeverLeft(error.to_string())),
            };
            let setback = match polled {
                Ok(task) => match self.outcome(&task) {
                    Some(outcome) => return self.conclude(&outcome, &task.ids).await,
                    None => None,
                },
                Err(error @ a2a::Error::TaskNotFound) => return self.fail(JobEnd::TaskLost, error).await,
                Err(error @ a2a::Error::TooLarge) => return self.fail(JobEnd::ResponseTooLarge, error).await,
                Err(error) => Some(Setback::Waiting(error.to_string())),
            };
            let (now, running_for) = (clock::now(), clock::now().since(called_at));
            if running_for > config.task_timeout {
                return self.end(JobEnd::TaskTimeout).await;
            }
            setback.map_or(Ok(()), Err)?;
            let pause = (running_for / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
            if pause > LONGEST_HELD_PAUSE || draining.is_cancelled() {
                return Ok(ledger.rest(self.job.lease, now + pause, now).await?);
            }
            sleep(pause).await;
        }
    }
}
