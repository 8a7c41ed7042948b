//! Follows a known task, by its stream or by polling. It is resumed after any interruption, and never sent again.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Step, Stop, Worker};
use crate::{
    a2a::{self, Card, CardError, Updates},
    clock,
    context::{Context, Setback},
    model::{
        answer::{Task, TaskState},
        job::{JobEnd, JobState, KnownTask},
        limits::edit_interval,
    },
};

const SHORTEST_POLL: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_secs(5);
/// A longer pause is spent in the ledger, holding no worker.
const LONGEST_HELD_PAUSE: Duration = Duration::from_millis(30);
/// For this long after its answer, an agent that still shows the same question has not yet moved on.
const OLD_QUESTION_LINGERS: Duration = Duration::from_secs(10);
const ABANDON_TIMEOUT: Duration = Duration::from_secs(10);

/// The latest that is known of a task, and its stream if one is open.
pub type News = (Task, Option<Updates>);

impl Worker {
    pub(super) async fn follow(&mut self, mut news: Option<News>) -> Step {
        let context = self.context.clone();
        let (mut controls, mut may_subscribe) = (context.ledger.signals.controls.subscribe(), true);
        loop {
            if let Some((mut task, updates)) = news.take() {
                if let Some(updates) = updates {
                    may_subscribe = false;
                    self.listen(&mut task, updates).await?;
                }
                if self.settle(&task).await? {
                    return Ok(());
                }
            }
            controls.mark_unchanged();
            if let Some(control) = context.ledger.next_control(&self.job).await? {
                news = self.apply(&control).await?;
                may_subscribe = true;
                continue;
            }
            let known = match &self.job.work.state {
                JobState::AwaitingInput(_) => return self.wait_for_input().await,
                _ => self.known_task()?.clone(),
            };
            let (card, mut task) = self.poll(&known).await?;
            if self.settle(&task).await? {
                return Ok(());
            }
            self.check_clock(&known)?;
            if std::mem::take(&mut may_subscribe)
                && let Some(updates) = context.a2a.subscribe(&card, &known.id).await
            {
                // Chunks may have fallen between the poll and the stream, so the next poll has the last word.
                self.listen(&mut task, updates).await?;
                continue;
            }
            let pause = (self.turn_age() / 4).clamp(SHORTEST_POLL, LONGEST_POLL);
            if pause > LONGEST_HELD_PAUSE || context.draining.is_cancelled() {
                return self.rest(clock::now() + pause).await;
            }
            let _ = timeout(pause, controls.changed()).await;
        }
    }

    /// An outage times nothing out: the answer may have been given, and not have been read yet.
    async fn wait_for_input(&self) -> Step {
        let Context { ledger, config, is_caught_up, .. } = &*self.context;
        let since = ledger.unanswered_since(&self.job).await?.filter(|_| *is_caught_up.borrow());
        match since.map(|since| since + config.conduct.input_wait) {
            Some(until) if until <= clock::now() => Err(Stop::End(JobEnd::InputTimeout)),
            until => self.rest(until.unwrap_or(clock::now() + LONGEST_POLL)).await,
        }
    }

    /// Tells the agent to drop a task whose job has already ended, which is why it cannot be told twice.
    pub(super) async fn abandon_task(&self) {
        let cancel = async {
            let (card, known) = (self.card_of_task().await.ok()?, self.known_task().ok()?);
            self.context.a2a.cancel(&card, &known.id).await.ok()
        };
        let _ = timeout(ABANDON_TIMEOUT, cancel).await;
    }

    pub(super) fn known_task(&self) -> Step<&KnownTask> {
        match &self.job.work.state {
            JobState::AwaitingTask(task) | JobState::AwaitingInput(task) => Ok(task),
            JobState::Pending | JobState::Prepared => Err(Stop::End(JobEnd::TaskLost)),
        }
    }

    /// A task whose agent has been removed or moved is as good as unknown.
    pub(super) async fn card_of_task(&self) -> Result<Arc<Card>, a2a::Error> {
        let agent = self.target().map_err(|_| a2a::Error::TaskNotFound)?;
        self.context.a2a.card(&agent).await.map_err(|error| match error {
            CardError::Unverified(_) => a2a::Error::Quarantined(error),
            _ => a2a::Error::NeverLeft(error.to_string()),
        })
    }

    /// Asks even past the deadline: after an outage the answer may be waiting.
    async fn poll(&self, known: &KnownTask) -> Step<(Arc<Card>, Task)> {
        let poll = async {
            let card = self.card_of_task().await?;
            self.context.a2a.task(&card, &known.id).await.map(|task| (card, task))
        };
        poll.await.or_else(|error| match error {
            a2a::Error::TaskNotFound => Err(Stop::fail(JobEnd::TaskLost, error)),
            a2a::Error::Quarantined(_) => Err(Stop::fail(JobEnd::Quarantined, error)),
            a2a::Error::TooLarge => Err(Stop::fail(JobEnd::ResponseTooLarge, error)),
            _ => self.check_clock(known).and(Err(Setback::Waiting(error.to_string()).into())),
        })
    }

    /// Applies updates until the task stops working, or something else needs the worker.
    async fn listen(&self, task: &mut Task, mut updates: Updates) -> Step {
        let Context { ledger, draining, config, .. } = &*self.context;
        let mut controls = ledger.signals.controls.subscribe();
        controls.mark_changed();
        let mut out_of_time =
            std::pin::pin!(sleep((self.known_task()?.called_at + config.task_timeout).since(clock::now())));
        let mut report_at = None;
        while self.is_working(task) {
            tokio::select! {
                update = updates.next() => match update {
                    Some(Ok(update)) => {
                        task.apply(update);
                        report_at.get_or_insert_with(|| Instant::now() + edit_interval(self.turn_age()) / 2);
                    }
                    _ => break,
                },
                () = sleep_until(report_at.unwrap_or_else(Instant::now)), if report_at.is_some() => {
                    report_at = None;
                    self.report(task).await?;
                }
                _ = controls.changed() => {
                    if ledger.next_control(&self.job).await?.is_some() {
                        break;
                    }
                }
                () = &mut out_of_time => break,
                () = draining.cancelled() => break,
            }
        }
        Ok(())
    }

    pub(super) fn is_working(&self, task: &Task) -> bool {
        let was_asked = self.known_task().is_ok_and(|known| known.question_id.as_ref() == Some(&task.status.id));
        match task.status.state {
            TaskState::InputRequired => was_asked && self.turn_age() < OLD_QUESTION_LINGERS,
            state => state == TaskState::Working,
        }
    }

    fn check_clock(&self, known: &KnownTask) -> Step {
        let is_over = clock::now().since(known.called_at) >= self.context.config.task_timeout;
        if is_over { Err(Stop::End(JobEnd::TaskTimeout)) } else { Ok(()) }
    }

    async fn rest(&self, until: crate::model::Timestamp) -> Step {
        Ok(self.context.ledger.rest(&self.job, until, clock::now()).await?)
    }

    /// How long the agent has been at this turn. Time in the queue does not count.
    fn turn_age(&self) -> Duration {
        let called_at = self.known_task().ok().map(|known| known.called_at);
        clock::now().since(called_at.into_iter().fold(self.job.work.turn_began_at, Ord::max))
    }
}
