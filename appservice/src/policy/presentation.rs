//! Turns what an agent has said into what its room is shown. Every word passes the credential scan here.

use crate::model::{
    Private,
    agent::Agent,
    catalogue, credentials,
    file::{File, FilePolicy},
    job::{JobEnd, Outcome, Question},
    outgoing::Body,
    placeholder::{Placeholder, StatusLine},
    policy::CredentialScan,
    render,
    transcript::{Activity, Answer, Transcript},
    update::TaskState,
};

/// Past this many events, an answer becomes a file.
const MAX_EVENTS: usize = 10;
const MAX_FILES: usize = 10;
/// What is stored of a draft, which is about as much as the most events hold.
const MAX_DRAFT_BYTES: usize = MAX_EVENTS * render::MAX_BODY_BYTES;
const MAX_STATUS_CHARS: usize = 200;
const MAX_ERROR_CHARS: usize = 1_000;

pub struct Presentation {
    masks_credentials: bool,
    shows_errors: bool,
    files: FilePolicy,
    /// The agent has asked a question, so it has done some work whatever happens now.
    has_asked: bool,
}

/// Scans text after text, and remembers whether any had to be masked.
struct Scan {
    is_on: bool,
    has_masked: bool,
}

impl Scan {
    fn whole(&mut self, text: &str) -> String {
        self.bytes(text.as_bytes()).map_or_else(|| text.into(), |masked| String::from_utf8_lossy(&masked).into())
    }

    /// What may be the start of a credential is held back.
    fn unfinished(&mut self, text: &str) -> String {
        let end = credentials::unfinished_from(text).filter(|_| self.is_on);
        self.whole(&text[..end.unwrap_or(text.len())])
    }

    fn file(&mut self, file: File) -> File {
        // An image or a document would be broken by a change of its length.
        let is_text = infer::get(&file.bytes.0).is_none_or(|kind| kind.matcher_type() == infer::MatcherType::Text);
        let bytes = is_text.then(|| self.bytes(&file.bytes.0)).flatten().map_or(file.bytes, Private);
        File { name: Private(self.whole(&file.name.0)), media_type: file.media_type, bytes }
    }

    fn bytes(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        let masked = self.is_on.then(|| credentials::masked(text)).flatten();
        self.has_masked |= masked.is_some();
        masked
    }

    fn note(&self) -> Option<Body> {
        self.has_masked.then(|| Body::plain(catalogue::MASKED))
    }
}

impl Presentation {
    /// An agent that has been removed gets the safe defaults.
    pub fn new(agent: Option<&Agent>, has_asked: bool) -> Self {
        Self {
            masks_credentials: agent.is_none_or(|agent| agent.policy.credential_scan == CredentialScan::Mask),
            shows_errors: agent.is_some_and(|agent| agent.shows_errors),
            files: agent.map(|agent| agent.files.clone()).unwrap_or_default(),
            has_asked,
        }
    }

    /// The next state of `current`, while the task works.
    pub fn placeholder(&self, transcript: &Transcript, current: &Placeholder) -> Placeholder {
        let mut scan = self.scan();
        let mut draft = scan.unfinished(&transcript.draft().0);
        draft.truncate(draft.floor_char_boundary(MAX_DRAFT_BYTES));
        let progress = transcript.activity().map(|activity| match activity {
            Activity::Tool(name) => catalogue::using_tool(name.as_ref().map(|name| &*name.0)),
            Activity::Note(note) => note.0,
        });
        let progress = progress.map(|text| one_line(&scan.unfinished(&text), MAX_STATUS_CHARS));
        Placeholder {
            draft: Private(if draft.trim().is_empty() { String::new() } else { draft }),
            line: progress
                .filter(|text| !text.is_empty())
                .map_or(StatusLine::Working, |text| StatusLine::Progress(Private(text))),
            shown_before_questions: current.shown_before_questions.clone(),
        }
    }

    /// Of a task that has ended.
    pub fn outcome(&self, transcript: &Transcript) -> Outcome {
        let end = match transcript.state() {
            TaskState::Completed => return self.answer(transcript.answer()),
            TaskState::Rejected => JobEnd::AgentRejected,
            TaskState::Cancelled => JobEnd::Cancelled,
            TaskState::AuthRequired => JobEnd::AuthRequired,
            TaskState::Failed | TaskState::Working | TaskState::InputRequired => JobEnd::AgentFailed,
        };
        // A demand to sign in holds a link that is for the asker alone.
        let error = transcript.error().filter(|_| matches!(end, JobEnd::AgentFailed | JobEnd::AgentRejected));
        self.interruption(end, &transcript.draft(), error.as_ref())
    }

    /// The text so far, and beneath it why there is no more.
    pub fn interruption(&self, end: JobEnd, draft: &Private<String>, error: Option<&Private<String>>) -> Outcome {
        let mut scan = self.scan();
        let mut outcome = fitted(end, scan.unfinished(&draft.0), Vec::new());
        let sentence = if self.has_asked { catalogue::task_ended(end) } else { catalogue::job_ended(end) };
        let error = error.filter(|_| self.shows_errors).map(|error| one_line(&scan.whole(&error.0), MAX_ERROR_CHARS));
        let error = error.map(|error| catalogue::agents_error(&error));
        match (outcome.bodies.pop(), error) {
            (None, None) => outcome.bodies.push(Body::plain(sentence)),
            (None, Some(error)) => outcome.bodies.push(Body::plain(format!("{sentence}\n\n{error}"))),
            (Some(last), error) => {
                outcome.bodies.push(render::with_footer(last, &catalogue::unfinished(sentence)));
                outcome.bodies.extend(error.map(Body::plain));
            }
        }
        outcome
    }

    pub fn question(&self, transcript: &Transcript) -> Question {
        let mut scan = self.scan();
        let mut asked = transcript.question();
        let mut preamble = Vec::from_iter(render::split(&scan.whole(&asked.preamble.0)).take(MAX_EVENTS + 1));
        let mut bodies = Vec::from_iter(render::split(&scan.whole(&asked.text.0)).take(MAX_EVENTS + 1));
        if preamble.len().max(bodies.len()) > MAX_EVENTS {
            // What does not fit here comes with the answer.
            asked.shown.clear();
            preamble.truncate(MAX_EVENTS);
            bodies.truncate(MAX_EVENTS);
        }
        if bodies.is_empty() {
            bodies.push(Body::plain(catalogue::UNWORDED_QUESTION));
        }
        bodies.splice(..0, scan.note());
        Question { id: asked.id, preamble, bodies, shown: asked.shown }
    }

    fn answer(&self, Answer { text, files: offered, may_be_cut_short }: Answer) -> Outcome {
        let mut scan = self.scan();
        let offered_count = offered.len();
        let admit = |file| self.files.admit(scan.file(file)).ok().map(File::with_extension);
        let files = Vec::from_iter(offered.into_iter().take(MAX_FILES).filter_map(admit));
        let withheld = (files.len() < offered_count).then(|| Body::plain(catalogue::FILE_WITHHELD));
        let text = if may_be_cut_short { scan.unfinished(&text.0) } else { scan.whole(&text.0) };
        let mut outcome = fitted(JobEnd::Answered, text, files);
        outcome.bodies.extend(may_be_cut_short.then(|| Body::plain(catalogue::MAY_BE_CUT_SHORT)));
        outcome.bodies.extend(withheld.into_iter().chain(scan.note()));
        if outcome.bodies.is_empty() { Outcome::ended(JobEnd::EmptyAnswer) } else { outcome }
    }

    fn scan(&self) -> Scan {
        Scan { is_on: self.masks_credentials, has_masked: false }
    }
}

/// The text as events or, if it is too long for that, as a file.
fn fitted(end: JobEnd, text: String, mut files: Vec<File>) -> Outcome {
    let mut bodies = Vec::from_iter(render::split(&text).take(MAX_EVENTS + 1));
    if bodies.len() > MAX_EVENTS {
        let name = Private("answer.md".into());
        files.insert(0, File { name, media_type: Private("text/markdown".into()), bytes: Private(text.into_bytes()) });
        bodies.clear();
    }
    if bodies.is_empty() && !files.is_empty() {
        bodies.push(Body::plain(catalogue::FILES_FOLLOW));
    }
    Outcome { end, bodies, files }
}

pub fn one_line(text: &str, most_chars: usize) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ").replace(char::is_control, "");
    line.char_indices().nth(most_chars).map_or_else(|| line.clone(), |(end, _)| format!("{}…", &line[..end]))
}
