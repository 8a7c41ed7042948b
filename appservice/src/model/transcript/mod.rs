//! What an agent has said so far in one turn: a pure reducer over its updates.
//!
//! The answer is in the artifacts. With none, it is in what the agent said beside them. Either way, the final status
//! is added if it says something new.

mod artifacts;
mod closing;
mod markdown;
mod overlap;
mod passages;
mod reasoning;
mod seam;
mod speech;

use artifacts::Artifacts;
pub use artifacts::Fingerprint;
use closing::{is_stock_phrase, with_closing};
use overlap::{includes, is_richer, squashed};
use passages::Source;
use reasoning::{unfinished_tag, without_reasoning};
use speech::{LastNote, Speech};

use super::{
    Private,
    file::File,
    job::AgentIds,
    update::{Artifact, Change, Message, Part, Status, TaskState, Update},
};

/// What is kept of one turn. Above the largest file.
const MAX_KEPT_BYTES: usize = 32 << 20;
/// Measuring is linear, so it is done only after this much has passed.
const MEASURE_EVERY_BYTES: usize = 1 << 20;

/// What is known of a turn before its first update.
#[derive(Clone, Debug, Default)]
pub struct Earlier {
    pub prompt: Private<String>,
    /// The text that an earlier worker of this turn got to show.
    pub draft: Private<String>,
    pub shown_before_questions: Vec<Fingerprint>,
    /// The context that the agent was sent.
    pub context_id: Option<String>,
    /// The question that this turn answers.
    pub question_id: Option<String>,
}

/// What the agent is doing now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Activity {
    Tool(Option<Private<String>>),
    Note(Private<String>),
}

pub struct Answer {
    pub text: Private<String>,
    pub files: Vec<File>,
    /// Its stream broke, and the agent has kept no copy.
    pub may_be_cut_short: bool,
}

pub struct Question {
    pub id: String,
    /// What the agent said before it asked.
    pub preamble: Private<String>,
    pub text: Private<String>,
    /// Of the artifacts in those two, and in earlier turns.
    pub shown: Vec<Fingerprint>,
}

#[derive(Clone, Debug, Default)]
pub struct Transcript {
    pub ids: AgentIds,
    earlier: Earlier,
    /// Its message is kept only once the task has stopped working.
    status: Status,
    artifacts: Artifacts,
    speech: Speech,
    activity: Option<Activity>,
    /// The task has been seen in another state than that of the question which this turn answers.
    has_moved_on: bool,
    /// Some of a stream was missed, and no snapshot has made up for it.
    has_gap: bool,
    measured_bytes: usize,
    unmeasured_bytes: usize,
}

impl Transcript {
    pub fn new(ids: AgentIds, earlier: Earlier) -> Self {
        Self { ids, earlier, ..Self::default() }
    }

    pub fn apply(&mut self, Update { ids, change }: Update) {
        self.ids.task = self.ids.task.take().or(ids.task);
        self.ids.context = self.ids.context.take().or(ids.context);
        self.unmeasured_bytes += change.size();
        match change {
            Change::Snapshot { status, artifacts, history } => self.apply_snapshot(status, artifacts, history),
            Change::Status(status) => {
                self.has_moved_on = true;
                self.apply_status(status);
            }
            Change::Artifact { artifact, appends } => {
                self.note_activity(&artifact.parts);
                self.artifacts.add(artifact, appends);
            }
            Change::Message(message) => self.hear(message, Source::Message),
            Change::Echo => {}
            Change::Gap => self.has_gap = true,
        }
        if self.unmeasured_bytes > MEASURE_EVERY_BYTES {
            self.measured_bytes = self.artifacts.size() + self.speech.size();
            self.unmeasured_bytes = 0;
        }
    }

    fn apply_status(&mut self, status: Status) {
        if status.state == TaskState::Working {
            // A stream that has said how the task ends may still be flushing its text.
            if matches!(self.status.state, TaskState::InputRequired | TaskState::AuthRequired) {
                self.status = Status::default();
            }
            self.hear(status.message, Source::Status);
        } else if status.state != self.status.state || !status.message.parts.is_empty() {
            self.status = status;
        }
    }

    /// A snapshot replaces what was streamed, unless it holds less.
    fn apply_snapshot(&mut self, status: Status, artifacts: Vec<Artifact>, mut history: Vec<Message>) {
        // A server's store can lag behind its stream.
        if self.is_settled() && status.state != self.status.state {
            return;
        }
        let mut polled =
            Self::new(AgentIds::default(), Earlier { prompt: self.earlier.prompt.clone(), ..Earlier::default() });
        let is_repeat = |id: &String| *id == status.message.id || Some(id) == self.earlier.question_id.as_ref();
        history.retain(|message| message.id.is_empty() || !is_repeat(&message.id));
        history.into_iter().for_each(|message| polled.hear(message, Source::Status));
        for artifact in artifacts {
            polled.note_activity(&artifact.parts);
            polled.artifacts.push(artifact);
        }
        self.has_moved_on |= status.state != TaskState::InputRequired;
        if status.state == TaskState::Working {
            self.status = Status::default();
            polled.hear(status.message, Source::Status);
        } else if !self.is_settled() || self.status.message.parts.is_empty() {
            self.status = status;
        }

        let prompt = &self.earlier.prompt.0;
        let spoken = |speech: &Speech| speech.text(LastNote::UnlessUnfinished, prompt);
        let keeps_artifacts = self.artifacts.hold_more_than(&polled.artifacts);
        let keeps_speech = is_richer(&spoken(&self.speech), &spoken(&polled.speech));
        let has_own_copy = !keeps_artifacts && polled.artifacts.size() > 0 || !keeps_speech && polled.speech.size() > 0;
        self.has_gap &= !has_own_copy;
        self.activity = polled.activity;
        if !keeps_artifacts {
            self.artifacts = polled.artifacts;
        }
        if !keeps_speech {
            self.speech = polled.speech;
        }
    }

    fn hear(&mut self, message: Message, source: Source) {
        self.note_activity(&message.parts);
        let says_something = message.parts.iter().any(|part| matches!(part, Part::Text(text) if !text.0.is_empty()));
        self.speech.hear(message, source, &self.earlier.prompt.0);
        if says_something && self.activity.is_none() {
            self.activity = self.speech.latest_note().map(|note| Activity::Note(Private(note.text.clone())));
        }
    }

    fn note_activity(&mut self, parts: &[Part]) {
        for part in parts {
            match part {
                Part::ToolCall(name) => self.activity = Some(Activity::Tool(name.clone())),
                Part::Text(text) if text.0.is_empty() => {}
                Part::Text(_) | Part::ToolResult => self.activity = None,
                _ => {}
            }
        }
    }

    pub fn state(&self) -> TaskState {
        self.status.state
    }

    /// An agent may go on showing a question for a moment after it has been answered.
    pub fn shows_old_question(&self) -> bool {
        self.is_old_question(&self.status)
    }

    fn is_old_question(&self, status: &Status) -> bool {
        let is_same = self.earlier.question_id.as_ref() == Some(&status.message.id);
        status.state == TaskState::InputRequired && is_same && !self.has_moved_on
    }

    fn is_settled_by(&self, status: &Status) -> bool {
        status.state != TaskState::Working && !self.is_old_question(status)
    }

    /// Whether the turn is over, by a question or by the end of the task.
    pub fn is_settled(&self) -> bool {
        self.is_settled_by(&self.status)
    }

    pub fn would_be_settled_by(&self, change: &Change) -> bool {
        matches!(change, Change::Snapshot { status, .. } if self.is_settled_by(status))
    }

    /// Those that the agent gave. If it named no context, it goes on with the one that it was sent.
    pub fn ids(&self) -> AgentIds {
        AgentIds { task: self.ids.task.clone(), context: self.ids.context.clone().or(self.earlier.context_id.clone()) }
    }

    pub fn has_spoken(&self) -> bool {
        self.size() > 0
    }

    /// The bytes that it keeps, or somewhat more.
    pub fn size(&self) -> usize {
        self.measured_bytes + self.unmeasured_bytes
    }

    /// Whether a poll may know more than the stream has told.
    pub fn may_lack_something(&self) -> bool {
        // Files from before a question come with the answer, and a new stream does not repeat them.
        self.has_gap
            || self.earlier.question_id.is_some()
            || self.artifacts.size() == 0 && self.answer().text.0.is_empty()
    }

    pub fn has_gap(&self) -> bool {
        self.has_gap
    }

    pub fn is_too_large(&self) -> bool {
        self.measured_bytes > MAX_KEPT_BYTES
    }

    /// The text so far, without any note on progress.
    pub fn draft(&self) -> Private<String> {
        let mut text = self.body(LastNote::Never);
        if text.trim() == self.earlier.prompt.0.trim() {
            text.clear();
        }
        text.truncate(unfinished_tag(&text).unwrap_or(text.len()));
        Private(if includes(&self.earlier.draft.0, &text) { self.earlier.draft.0.clone() } else { text })
    }

    pub fn activity(&self) -> Option<Activity> {
        match self.activity.clone()? {
            Activity::Note(note) => {
                let mut note = without_reasoning(&note.0);
                note.truncate(unfinished_tag(&note).unwrap_or(note.len()));
                let is_news = note.trim() != self.earlier.prompt.0.trim() && !includes(&self.draft().0, &note);
                is_news.then_some(Activity::Note(Private(note)))
            }
            tool => Some(tool),
        }
    }

    /// Of a completed task.
    pub fn answer(&self) -> Answer {
        let closing = self.closing();
        let says_little = closing.trim().is_empty() || is_stock_phrase(&closing);
        let body = self.body(if says_little { LastNote::UnlessUnfinished } else { LastNote::UnlessProgress });
        let draft = &self.earlier.draft.0;
        let has_only_draft = says_little && is_richer(draft, &body);
        let mut text = with_closing(if has_only_draft { draft.clone() } else { body }, &closing);
        let files = self.files();
        if text.trim().is_empty() && files.is_empty() {
            // An agent may confirm what it showed before its question by keeping it as it is.
            let whole = Some(self.artifacts.text(&[], "")).filter(|text| !text.is_empty());
            text = without_reasoning(whole.as_deref().or(self.speech.last_resort()).unwrap_or_default());
        }
        let may_be_cut_short = has_only_draft || self.has_gap && says_little && !text.is_empty();
        Answer { text: Private(text), files, may_be_cut_short }
    }

    /// Of a task that waits for input. Its text is empty if the agent did not say what it needs.
    pub fn question(&self) -> Question {
        let asked = Some(self.closing()).filter(|text| !text.trim().is_empty()).or(self.artifacts.question());
        let (preamble, text) = match asked {
            Some(asked) if includes(&asked, &self.draft().0) => (String::new(), asked),
            Some(asked) => {
                let draft = self.draft().0;
                (draft.trim_end().strip_suffix(asked.trim()).unwrap_or(&draft).into(), asked)
            }
            None => (String::new(), with_closing(self.draft().0, &self.body(LastNote::UnlessUnfinished))),
        };
        let mut shown = self.earlier.shown_before_questions.clone();
        shown.extend(self.artifacts.fingerprint(&shown));
        Question { id: self.status.message.id.clone(), preamble: Private(preamble), text: Private(text), shown }
    }

    /// What the agent said of its failure.
    pub fn error(&self) -> Option<Private<String>> {
        let said = self.status.message.parts.iter().filter_map(|part| match part {
            Part::Text(text) | Part::Error(text) => Some(&*text.0),
            _ => None,
        });
        let words = Vec::from_iter(self.speech.error.iter().map(|error| &*error.0).chain(said)).join(" ");
        Some(Private(without_reasoning(&words))).filter(|words| !words.0.trim().is_empty())
    }

    /// The artifacts, or else the speech.
    fn body(&self, last_note: LastNote) -> String {
        let Earlier { prompt, shown_before_questions, .. } = &self.earlier;
        let written = without_reasoning(&self.artifacts.text(shown_before_questions, &prompt.0));
        let has_files = self.artifacts.files().next().is_some();
        let last_note = if has_files && last_note != LastNote::Never { LastNote::UnlessProgress } else { last_note };
        let spoken = without_reasoning(&self.speech.text(last_note, &prompt.0));
        let is_echo = written.trim() == prompt.0.trim() && !spoken.trim().is_empty();
        // A broken stream may have brought only the start of what the history has.
        let is_cut_short = is_richer(&spoken, &written) && squashed(&spoken).starts_with(&squashed(&written));
        if written.trim().is_empty() || is_echo || is_cut_short { spoken } else { written }
    }

    /// The words of the status in which the task has stopped.
    fn closing(&self) -> String {
        let prompt = &self.earlier.prompt.0;
        let closing = without_reasoning(&markdown::of_message(&self.status.message.parts, prompt));
        let is_echo = closing.trim() == prompt.trim() && !self.body(LastNote::UnlessProgress).trim().is_empty();
        if is_echo { String::new() } else { closing }
    }

    fn files(&self) -> Vec<File> {
        let mut files = Vec::from_iter(self.artifacts.files());
        let closing = self.status.message.parts.iter().filter_map(Part::as_file);
        // A server may send a file both in a status and as an artifact.
        for copies in [Vec::from_iter(&self.speech.files), closing.collect()] {
            let known = files.len();
            for file in copies {
                if files[..known].iter().all(|known| known.bytes != file.bytes) {
                    files.push(file);
                }
            }
        }
        files.into_iter().cloned().collect()
    }
}
