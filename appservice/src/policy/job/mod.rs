//! What each step in a job's life changes: its state, its controls, and what its room is shown.

mod controls;
mod messages;
mod placeholder;

use std::time::Duration;

pub use controls::{Answering, answering};
pub use placeholder::first_status;

use crate::model::{
    Private, Timestamp,
    audit::Record,
    catalogue,
    effect::Effect,
    history::Tally,
    job::{AgentIds, IllegalTransition, Job, JobEnd, JobSnapshot, JobState, Outcome, Question, Transition},
    limits::Conduct,
    outbox::Draft,
    outgoing::{Body, Content, Kind},
    placeholder::{Placeholder, StatusLine},
    render::with_footer,
};

pub type Planned = Result<(), IllegalTransition>;

/// Collects the effects of steps on one job. Each step sees the job as those before it have left it.
pub struct JobPlan<'a> {
    snapshot: JobSnapshot,
    conduct: &'a Conduct,
    now: Timestamp,
    has_changed: bool,
    effects: Vec<Effect>,
}

impl<'a> JobPlan<'a> {
    pub fn new(snapshot: JobSnapshot, conduct: &'a Conduct, now: Timestamp) -> Self {
        Self { snapshot, conduct, now, has_changed: false, effects: Vec::new() }
    }

    /// Takes the same step for each job.
    pub fn for_each(
        jobs: Vec<JobSnapshot>,
        conduct: &'a Conduct,
        now: Timestamp,
        step: impl Fn(&mut Self) -> Planned,
    ) -> Result<Vec<Effect>, IllegalTransition> {
        let mut effects = Vec::new();
        for snapshot in jobs {
            let mut plan = Self::new(snapshot, conduct, now);
            step(&mut plan)?;
            effects.extend(plan.finish().1);
        }
        Ok(effects)
    }

    pub fn job(&self) -> &Job {
        &self.snapshot.job
    }

    /// The job as it will be, and the effects that make it so.
    pub fn finish(self) -> (Job, Vec<Effect>) {
        let saved = self.has_changed.then(|| Effect::SaveJob(Box::new(self.job().clone())));
        (self.snapshot.job, saved.into_iter().chain(self.effects).collect())
    }

    /// From here on the prompt is never sent again, unless [`Self::call_never_left`].
    pub fn prepare_call(&mut self, agent_version: &str) -> Planned {
        self.advance(Transition::Prepare)?;
        self.snapshot.job.agent_version = Some(agent_version.into());
        self.show(self.job().turn.placeholder.with_line(StatusLine::Working));
        Ok(())
    }

    /// A cancel that came meanwhile now ends the job with no call.
    pub fn call_never_left(&mut self) -> Planned {
        self.advance(Transition::CallNeverLeft)?;
        if self.has_pending_control() {
            self.conclude(&Outcome::ended(JobEnd::Cancelled), &AgentIds::default())?;
        }
        Ok(())
    }

    /// From here on the task is resumed, whatever happens.
    pub fn accept(&mut self, task: &str, context: Option<&str>) -> Planned {
        self.advance(Transition::Accept { task: task.into(), context: context.map(Into::into) })
    }

    /// The conversation goes on in `context`, whose oldest message was written at `began_at`.
    pub fn keep_context(&mut self, context: &str, began_at: Timestamp) {
        let Job { mention, target_fingerprint, .. } = self.job().clone();
        self.effects.push(Effect::KeepContext { mention, target_fingerprint, context: context.into(), began_at });
    }

    /// The agent is about to be shown a message that was written then, so nobody who joined later may share its context.
    pub fn quote(&mut self, written_at: Timestamp, context: Option<&str>) {
        let (mention, context) = (self.job().mention.clone(), context.map(Into::into));
        self.effects.push(Effect::BackdateContext { mention, context, to: written_at });
    }

    pub fn count_history(&mut self, tally: Tally) {
        self.snapshot.job.history = tally;
        self.has_changed = true;
    }

    /// Tells the room something that does not end the job. `name` tells it from the turn's other remarks.
    pub fn remark(&mut self, name: &str, text: &str) {
        self.say(Draft::reply(self.job(), Kind::Remark, name, Content::words(text)));
    }

    /// Gives the job back until `until`, or at once if it has a control.
    pub fn rest(&mut self, until: Timestamp) {
        let until = if self.has_pending_control() { self.now } else { until };
        self.effects.push(Effect::RestJob { id: self.id(), until });
    }

    /// The turn ends with the question, and the task's clock stops.
    pub fn ask(&mut self, question: &Question, input_wait: Duration) -> Planned {
        self.advance(Transition::Ask { question_id: question.id.clone() })?;
        self.withdraw_untried();
        let waiting = Body::plain(catalogue::WAITING_FOR_REPLY);
        if let Some(last_status) = question.preamble.first().or(self.has_tried(Kind::Status).then_some(&waiting)) {
            self.say(Draft::reply(self.job(), Kind::Status, "last", Content::notice(last_status)));
        }
        let bodies = Vec::from_iter(question.preamble.iter().skip(1).chain(&question.bodies));
        for (part, body) in bodies.iter().enumerate() {
            let (job, name) = (self.job(), part.to_string());
            self.say(match part + 1 == bodies.len() {
                true => {
                    let content = Content::notice(&with_footer((*body).clone(), catalogue::HOW_TO_ANSWER)).by_agent();
                    Draft::reply(job, Kind::Question, &name, content.notifying(&job.mention.sender_mxid))
                }
                false => Draft::sequel(job, Kind::Question, &name, Content::notice(body).by_agent()),
            });
        }
        self.undo_extras();
        let turn = &mut self.snapshot.job.turn;
        turn.number += 1;
        turn.placeholder = Placeholder {
            draft: Private::default(),
            line: StatusLine::Working,
            shown_before_questions: question.shown.clone(),
        };
        self.rest(self.now + input_wait);
        Ok(())
    }

    /// The prompt is erased, and the outcome goes into the outbox. Its files must have been stored.
    pub fn conclude(&mut self, Outcome { end, bodies, files }: &Outcome, ids: &AgentIds) -> Planned {
        self.close(*end, ids)?;
        let content = |part: usize, body: &Body| match (*end == JobEnd::Answered, self.job().history) {
            (true, Tally { shown, left_out: Some(left_out) }) if part + 1 == bodies.len() => {
                Content::notice(&with_footer(body.clone(), &catalogue::recap_tally(shown, left_out))).by_agent()
            }
            (true, _) => Content::notice(body).by_agent(),
            (false, _) => Content::notice(body),
        };
        let mut parts = Vec::from_iter(bodies.iter().enumerate().map(|(part, body)| content(part, body))).into_iter();
        let first = parts.next().unwrap_or_else(|| Content::words(catalogue::job_ended(*end)));
        self.say(Draft::reply(self.job(), Kind::Outcome, "", first));
        for (part, content) in (1..).zip(parts) {
            self.say(Draft::sequel(self.job(), Kind::Sequel, &format!("text {part}"), content));
        }
        for (place, file) in files.iter().enumerate() {
            self.say(Draft::file(self.job(), place, Content::file(file).by_agent(), file.bytes.0.len()));
        }
        // Neither an edit nor a notice would tell an asker who has looked away.
        let is_late = self.now.since(self.job().turn.began_at) > self.conduct.notify_after;
        if is_late && !matches!(end, JobEnd::Cancelled | JobEnd::AskerRemoved | JobEnd::Merged) {
            let ping = Content::words(catalogue::FINISHED).notifying(&self.job().mention.sender_mxid);
            self.say(Draft::reply(self.job(), Kind::Sequel, "ping", ping));
        }
        self.undo_extras();
        Ok(())
    }

    /// Ends the job with nothing said, unless its placeholder is in the room and must be taken back.
    pub fn conclude_quietly(&mut self, end: JobEnd) -> Planned {
        if self.has_tried(Kind::Status) {
            return self.conclude(&Outcome::ended(end), &AgentIds::default());
        }
        self.close(end, &AgentIds::default())?;
        self.end(true)
    }

    fn close(&mut self, end: JobEnd, ids: &AgentIds) -> Planned {
        self.advance(Transition::Conclude(end, ids.clone()))?;
        self.snapshot.job.turn.prompt = None;
        self.snapshot.job.turn.placeholder = Placeholder::default();
        self.close_controls();
        self.withdraw_untried();
        Ok(())
    }

    fn end(&mut self, was_posted_whole: bool) -> Planned {
        self.advance(Transition::End { was_posted_whole })?;
        self.effects.extend(audit_record(self.job()).map(Effect::Audit));
        self.effects.push(Effect::FreeJob { id: self.id(), conversation: self.job().mention.conversation() });
        Ok(())
    }

    fn advance(&mut self, transition: Transition) -> Planned {
        self.snapshot.job.state = self.job().state.clone().after(transition, self.now)?;
        self.has_changed = true;
        Ok(())
    }

    fn say(&mut self, draft: Draft) {
        self.effects.push(draft.into());
    }

    /// A snapshot is always of a stored job.
    fn id(&self) -> i64 {
        self.job().id.unwrap_or_default()
    }
}

/// `None` until the job has ended.
pub fn audit_record(job: &Job) -> Option<Record> {
    let JobState::Ended(conclusion, ended_at) = job.state.clone() else { return None };
    let mention = job.mention.clone();
    Some(Record::Delegation {
        duration_ms: ended_at.since(mention.received_at).as_millis(),
        history_messages: job.history.shown,
        matrix_event_id: mention.matrix_event_id,
        room_id: mention.room_id,
        sender_mxid: mention.sender_mxid,
        ghost_mxid: mention.ghost_mxid,
        target_fingerprint: job.target_fingerprint.clone(),
        agent_version: job.agent_version.clone(),
        a2a_attempted: conclusion.called_at.is_some(),
        a2a_context_id: conclusion.ids.context,
        a2a_task_id: conclusion.ids.task,
        reply_event_id: conclusion.reply,
        outcome: conclusion.end.outcome(),
        terminal_stage: conclusion.stage,
        terminal_reason: conclusion.end,
    })
}
