//! One turn with an agent: its stream or its polls, fed to its transcript.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::time::{sleep, timeout};

use super::{Backend, Result, SendPermit, Task, Updates};
use crate::{
    clock,
    memory::{Allowance, SMALL_BYTES},
    model::{
        Timestamp, UserId,
        agent::Timeouts,
        failure::Failure,
        job::{AgentIds, JobEnd},
        limits::edit_interval,
        transcript::Transcript,
        update::{Change, TaskState, Update},
    },
    policy::next_step::{OpenStream, Read, Situation, TaskName},
};

/// Many agents say their whole answer just before they finish. This lets the finish overtake a first draft.
const FIRST_DRAFT_AFTER: Duration = Duration::from_millis(100);

pub struct Exchange {
    pub transcript: Transcript,
    backend: Arc<dyn Backend>,
    asker: UserId,
    allowance: Allowance,
    began_at: Timestamp,
    stream: Option<(Updates, OpenStream)>,
    /// The stream was joined late, so it is no full account.
    was_resumed: bool,
    needs_poll: bool,
    may_resume_stream: bool,
    draft_due_at: Option<Timestamp>,
    has_shown_news: bool,
    /// The latest trouble on the stream that did not end the turn.
    stream_failure: Option<Failure>,
}

impl Exchange {
    /// With no `updates`, the task was started earlier and is picked up by a poll.
    pub fn new(
        backend: Arc<dyn Backend>,
        asker: UserId,
        allowance: Allowance,
        transcript: Transcript,
        updates: Option<Updates>,
        began_at: Timestamp,
    ) -> Self {
        Self {
            transcript,
            asker,
            allowance,
            began_at,
            was_resumed: false,
            needs_poll: updates.is_none(),
            may_resume_stream: backend.profile().resumes_streams,
            stream: updates.map(opened),
            draft_due_at: None,
            has_shown_news: false,
            stream_failure: None,
            backend,
        }
    }

    /// `called_at` is when the task's clock started.
    pub fn situation(&self, is_recorded: bool, called_at: Timestamp, timeouts: &Timeouts) -> Situation {
        let transcript = &self.transcript;
        Situation {
            state: transcript.state(),
            task: match (&transcript.ids.task, is_recorded) {
                (None, _) => TaskName::Unnamed { has_spoken: transcript.has_spoken() },
                (Some(_), false) => TaskName::Unrecorded,
                (Some(_), true) => TaskName::Recorded,
            },
            stream: self.stream.as_ref().map(|(_, stream)| *stream),
            shows_old_question: transcript.shows_old_question(),
            needs_poll: self.needs_poll,
            may_resume_stream: self.may_resume_stream,
            draft_due_at: self.draft_due_at,
            has_control: false,
            is_draining: false,
            turn_began_at: self.began_at,
            deadline: called_at + timeouts.task,
            request_timeout: timeouts.request,
        }
    }

    /// It may be dropped at any point and begun again.
    pub async fn read(&mut self, read: Read) -> Result<()> {
        match read {
            Read::Listen { until } => self.listen(until).await?,
            Read::PollBesideStream => self.poll_beside_stream().await,
            Read::HangUp => self.close_stream(),
            Read::Poll => self.poll().await?,
            Read::PollAfter(pause) => {
                sleep(pause).await;
                self.needs_poll = true;
            }
            Read::ResumeStream => {
                self.may_resume_stream = false;
                self.stream = self.backend.resume(self.task()).await.map(opened);
                self.was_resumed = self.stream.is_some();
            }
        }
        if self.transcript.is_too_large() { Err(Failure::too_large()) } else { Ok(()) }
    }

    /// Asks the agent to stop. The stream stays open unless it has.
    pub async fn cancel(&mut self, permit: SendPermit) -> Result<()> {
        let update = self.backend.cancel(self.task(), permit).await?;
        self.apply_beside_stream(update);
        Ok(())
    }

    pub async fn poll_beside_stream(&mut self) {
        if let Ok(update) = self.backend.poll(self.task()).await {
            self.apply_beside_stream(update);
        }
        if let Some((_, stream)) = &mut self.stream {
            stream.checked_at = clock::now();
        }
    }

    pub fn draft_was_shown(&mut self, has_news: bool) {
        self.draft_due_at = None;
        self.has_shown_news |= has_news;
    }

    /// The failure behind a decision to give up with `end`.
    pub fn failure_for(&self, end: JobEnd) -> Option<Failure> {
        let silence = || Failure::lost("it named no task, and did not finish");
        (end == JobEnd::AcknowledgementLost).then(|| self.stream_failure.clone().unwrap_or_else(silence))
    }

    async fn listen(&mut self, until: Timestamp) -> Result<()> {
        let Some((updates, stream)) = &mut self.stream else { return Ok(()) };
        let (allowance, is_large) = (&self.allowance, self.transcript.size() > SMALL_BYTES);
        let next = async {
            if is_large {
                allowance.cover(None).await;
            }
            updates.next().await
        };
        let Ok(next) = timeout(until.since(clock::now()), next).await else { return Ok(()) };
        *stream = OpenStream { heard_at: clock::now(), checked_at: clock::now() };
        match next {
            Some(Ok(update)) => self.apply(update),
            None => self.close_stream(),
            // Some servers follow a failed status with the error behind it.
            Some(Err(_)) if self.transcript.is_settled() => self.close_stream(),
            Some(Err(failure))
                if self.was_resumed || failure.is_outage() || failure.end == JobEnd::ResponseUnreadable =>
            {
                self.apply(Update { ids: AgentIds::default(), change: Change::Gap });
                self.stream_failure = Some(failure);
            }
            Some(Err(failure)) => return Err(failure),
        }
        Ok(())
    }

    fn close_stream(&mut self) {
        self.stream = None;
        let transcript = &self.transcript;
        let may_lack_something = self.was_resumed || transcript.may_lack_something();
        self.needs_poll = !transcript.is_settled() || transcript.state() == TaskState::Completed && may_lack_something;
    }

    async fn poll(&mut self) -> Result<()> {
        match self.backend.poll(self.task()).await {
            Ok(update) => self.apply(update),
            // The poll could only have added to an answer that is already here.
            Err(_) if self.transcript.is_settled() && !self.was_resumed && !self.transcript.has_gap() => {}
            Err(failure) => return Err(failure),
        }
        self.needs_poll = false;
        Ok(())
    }

    /// A snapshot of a working task may hold chunks that the stream has yet to bring, and they would then count twice.
    fn apply_beside_stream(&mut self, update: Update) {
        if self.stream.is_none() || self.transcript.would_be_settled_by(&update.change) {
            self.stream = None;
            self.needs_poll = false;
            self.apply(update);
        }
    }

    fn apply(&mut self, update: Update) {
        self.transcript.apply(update);
        if self.transcript.size() <= SMALL_BYTES {
            self.allowance.release();
        }
        let now = clock::now();
        let wait = if self.has_shown_news { edit_interval(now.since(self.began_at)) / 2 } else { FIRST_DRAFT_AFTER };
        self.draft_due_at.get_or_insert(now + wait);
    }

    fn task(&self) -> Task<'_> {
        Task {
            id: self.transcript.ids.task.as_deref().unwrap_or_default(),
            asker: &self.asker,
            allowance: &self.allowance,
        }
    }
}

fn opened(updates: Updates) -> (Updates, OpenStream) {
    (updates, OpenStream { heard_at: clock::now(), checked_at: clock::now() })
}
