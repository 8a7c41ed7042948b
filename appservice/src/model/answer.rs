//! What an agent has said so far, and the one answer that it amounts to.

use super::{Private, job::AgentIds};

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
}

#[derive(Clone, Debug, Default)]
pub struct Artifact {
    pub parts: Vec<Part>,
}

/// A plain message from an agent is a task that is already complete.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub ids: AgentIds,
    pub state: TaskState,
    /// The message that came with the latest state.
    pub status: Vec<Part>,
    pub artifacts: Vec<Artifact>,
}

impl Task {
    /// The answer as Markdown, without what the agent repeated of itself or of `prompt`.
    pub fn answer(&self, prompt: &str) -> String {
        // The parts of an artifact are chunks of one text. Those of a message are paragraphs.
        let artifacts = self.artifacts.iter().map(|artifact| markdown(&artifact.parts));
        let mut sections: Vec<_> = artifacts.chain(self.status.chunks(1).map(markdown)).collect();
        let mut said = std::collections::HashSet::new();
        sections.retain(|section| !section.trim().is_empty() && said.insert(section.trim().to_owned()));
        // An agent that says nothing else may mean it.
        if sections.len() > 1 {
            sections.retain(|section| section.trim() != prompt.trim());
        }
        sections.join("\n\n")
    }
}

fn markdown(parts: &[Part]) -> String {
    let mut text = String::new();
    for part in parts {
        match part {
            Part::Text(chunk) => text.push_str(&chunk.0),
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
