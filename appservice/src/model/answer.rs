//! What an agent has said so far, and the one answer that it amounts to.

use std::collections::HashSet;

use super::{
    Private, catalogue,
    file::{File, FilePolicy},
    job::{AgentIds, Outcome},
    outgoing::Body,
    render,
};

/// Past this many events, an answer becomes a file.
const MAX_EVENTS: usize = 10;
const MAX_FILES: usize = 10;
/// A chunk is matched against this many of the latest artifacts, so that a long stream stays linear.
const MAX_OPEN_ARTIFACTS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskState {
    /// Also any state that this version of Sotto does not know.
    #[default]
    Working,
    Completed,
    Failed,
    Rejected,
    Cancelled,
    InputRequired,
    AuthRequired,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Text(Private<String>),
    /// Indented JSON.
    Data(Private<String>),
    Link {
        url: Private<String>,
        name: Option<Private<String>>,
    },
    File(File),
}

#[derive(Clone, Debug, Default)]
pub struct Artifact {
    pub id: Private<String>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub state: TaskState,
    pub message: Vec<Part>,
    /// Tells a new question from the old one, which an agent may show for a moment after its answer.
    pub id: String,
}

/// A plain message from an agent is a task that is already complete.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub ids: AgentIds,
    pub status: Status,
    pub artifacts: Vec<Artifact>,
}

/// A response, or one event of a stream.
pub struct Update {
    pub ids: AgentIds,
    pub status: Option<Status>,
    pub artifacts: Artifacts,
}

pub enum Artifacts {
    Unchanged,
    All(Vec<Artifact>),
    Replace(Artifact),
    Append(Artifact),
}

impl Task {
    pub fn apply(&mut self, update: Update) {
        self.ids.task = self.ids.task.take().or(update.ids.task);
        self.ids.context = self.ids.context.take().or(update.ids.context);
        if let Some(status) = update.status {
            self.status = status;
        }
        let (artifact, appends) = match update.artifacts {
            Artifacts::Unchanged => return,
            Artifacts::All(artifacts) => return self.artifacts = artifacts,
            Artifacts::Replace(artifact) => (artifact, false),
            Artifacts::Append(artifact) => (artifact, true),
        };
        match self.artifacts.iter_mut().rev().take(MAX_OPEN_ARTIFACTS).find(|known| known.id == artifact.id) {
            Some(known) if appends => known.parts.extend(artifact.parts),
            Some(known) => *known = artifact,
            None => self.artifacts.push(artifact),
        }
    }

    /// The answer of a completed task, without what the agent repeated of itself or of `prompt`.
    pub fn answer(&self, prompt: &str, policy: &FilePolicy) -> Outcome {
        let mut sections: Vec<_> = self.artifact_texts().collect();
        if !sections.contains(&markdown(&self.status.message)) {
            sections.extend(self.status.message.chunks(1).map(markdown));
        }
        let mut sections = distinct(sections.into_iter());
        // An agent that says nothing else may mean it.
        if sections.len() > 1 {
            sections.retain(|section| section.trim() != prompt.trim());
        }
        let mut offered: Vec<&File> = Vec::new();
        for part in self.artifacts.iter().flat_map(|artifact| &artifact.parts).chain(&self.status.message) {
            if let Part::File(file) = part
                && offered.len() <= MAX_FILES
                && !offered.contains(&file)
            {
                offered.push(file);
            }
        }
        let mut files: Vec<_> =
            offered.iter().take(MAX_FILES).filter_map(|file| policy.admit((*file).clone()).ok()).collect();
        let withheld = (files.len() < offered.len()).then(|| Body::plain(catalogue::FILE_WITHHELD));

        let text = sections.join("\n\n");
        let mut bodies: Vec<_> = render::split(&text).take(MAX_EVENTS + 1).collect();
        if bodies.len() > MAX_EVENTS {
            let (name, media_type) = (Private("answer.md".into()), Private("text/markdown".into()));
            files.insert(0, File { name, media_type, bytes: Private(text.into_bytes()) });
            bodies.clear();
        }
        if bodies.is_empty() && !files.is_empty() {
            bodies.push(Body::plain(catalogue::FILES_FOLLOW));
        }
        bodies.extend(withheld);
        Outcome::Answer { bodies, files }
    }

    /// As much of the unfinished answer as one event holds.
    pub fn draft(&self, prompt: &str) -> Option<Body> {
        let sections = self.artifact_texts().filter(|section| section.trim() != prompt.trim());
        render::split(&distinct(sections).join("\n\n")).next()
    }

    /// The words that came with the latest state: a question, or a note on progress.
    pub fn status_words(&self, prompt: &str) -> Vec<Body> {
        let sections = self.status.message.chunks(1).map(markdown).filter(|section| section.trim() != prompt.trim());
        render::split(&distinct(sections).join("\n\n")).take(MAX_EVENTS).collect()
    }

    /// The parts of an artifact are chunks of one text, where those of a message are paragraphs.
    fn artifact_texts(&self) -> impl Iterator<Item = String> {
        self.artifacts.iter().map(|artifact| markdown(&artifact.parts))
    }
}

fn distinct(sections: impl Iterator<Item = String>) -> Vec<String> {
    let mut said = HashSet::new();
    sections.filter(|section| !section.trim().is_empty() && said.insert(section.trim().to_owned())).collect()
}

fn markdown(parts: &[Part]) -> String {
    let mut text = String::new();
    for part in parts {
        match part {
            Part::Text(chunk) => text.push_str(&chunk.0),
            Part::File(_) => {}
            // No line of JSON starts with a backtick, so none can close the fence.
            Part::Data(json) => text.push_str(&format!("\n\n```json\n{}\n```\n\n", json.0)),
            Part::Link { url, name } => {
                let label = escaped(&name.as_ref().unwrap_or(url).0);
                text.push_str(&format!("\n\n[{label}](<{}>)\n\n", escaped(&url.0)));
            }
        }
    }
    text.trim_matches('\n').into()
}

fn escaped(text: &str) -> String {
    let one_line = text.chars().filter(|c| !c.is_control());
    one_line.flat_map(|c| "\\[]<>*_`~&".contains(c).then_some('\\').into_iter().chain([c])).collect()
}
