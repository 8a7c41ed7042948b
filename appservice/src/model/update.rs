//! What any back end reports of a call, with its protocol and its framework's marks already read.

use super::{Private, file::File, job::AgentIds};

/// A response, or one event of a stream.
#[derive(Clone, Debug)]
pub struct Update {
    pub ids: AgentIds,
    pub change: Change,
}

#[derive(Clone, Debug)]
pub enum Change {
    /// The whole task. Its `history` is what the agent has said since it was last spoken to.
    Snapshot {
        status: Status,
        artifacts: Vec<Artifact>,
        history: Vec<Message>,
    },
    Status(Status),
    /// A new artifact, the replacement of one with the same ID, or more of it.
    Artifact {
        artifact: Artifact,
        appends: bool,
    },
    Message(Message),
    /// The prompt, sent back.
    Echo,
    /// An event could not be read, so something may be missing.
    Gap,
}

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

impl TaskState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Working | Self::InputRequired)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub state: TaskState,
    pub message: Message,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    /// A hash of the agent's name for it, or empty if it has none.
    pub id: String,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default)]
pub struct Artifact {
    pub id: Private<String>,
    pub name: Private<String>,
    pub purpose: Purpose,
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Answer,
    Question,
    /// Reasoning or a tool's traffic. A server may mark only the first chunk.
    Internal,
}

/// Reasoning has no variant, so it cannot get past a back end.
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
    /// A tool was called. Only its name is kept.
    ToolCall(Option<Private<String>>),
    /// A tool has returned.
    ToolResult,
    /// The text of an error, which only `show_errors` lets into a room.
    Error(Private<String>),
}

impl Part {
    pub fn as_file(&self) -> Option<&File> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let content = match self {
            Self::Text(text) | Self::Data(text) | Self::Error(text) => text.0.len(),
            Self::Link { url, name } => url.0.len() + name.as_ref().map_or(0, |name| name.0.len()),
            Self::File(file) => file.bytes.0.len() + file.name.0.len() + file.media_type.0.len(),
            Self::ToolCall(name) => name.as_ref().map_or(0, |name| name.0.len()),
            Self::ToolResult => 0,
        };
        size_of::<Self>() + content
    }
}

impl Artifact {
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.id.0.len() + self.name.0.len() + self.parts.iter().map(Part::size).sum::<usize>()
    }
}

impl Change {
    /// About how much keeping it would add.
    pub fn size(&self) -> usize {
        let size = |message: &Message| message.parts.iter().map(Part::size).sum::<usize>();
        match self {
            Self::Snapshot { status, artifacts, history } => {
                size(&status.message)
                    + artifacts.iter().map(Artifact::size).chain(history.iter().map(size)).sum::<usize>()
            }
            Self::Status(Status { message, .. }) | Self::Message(message) => size(message),
            Self::Artifact { artifact, .. } => artifact.size(),
            Self::Echo | Self::Gap => 0,
        }
    }
}
