//! Reads what an agent sends, forgiving what real agents get wrong.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::Error;
use crate::model::{
    Private,
    answer::{Artifact, Part, Task, TaskState},
    job::AgentIds,
};

const TASK_NOT_FOUND: i64 = -32001;
const MAX_ID_BYTES: usize = 1_024;
/// Bounds the memory that parsing takes. Braces in text count too, and a megabyte of code has far fewer.
const MAX_OBJECTS: usize = 250_000;
/// A larger data part is shown as it came, without being parsed.
const MAX_INDENTED_BYTES: usize = 256 << 10;

/// Any A2A object. They share their field names, so one shape reads them all.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    result: Option<Box<Object>>,
    error: Option<RpcError>,
    task: Option<Box<Object>>,
    message: Option<Box<Object>>,
    /// A task's ID, or in the envelope JSON-RPC's.
    id: Option<Box<RawValue>>,
    task_id: Option<String>,
    context_id: Option<String>,
    status: Option<Box<Object>>,
    state: Option<String>,
    artifacts: Option<Vec<Object>>,
    role: Option<String>,
    parts: Option<Vec<WirePart>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RpcError {
    code: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePart {
    text: Option<String>,
    data: Option<Box<RawValue>>,
    url: Option<String>,
    filename: Option<String>,
    metadata: Option<Metadata>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    adk_thought: Option<bool>,
}

pub fn read(body: &[u8]) -> Result<Task, Error> {
    if body.iter().filter(|byte| **byte == b'{').count() > MAX_OBJECTS {
        return Err(Error::TooLarge);
    }
    let envelope: Object = serde_json::from_slice(body).map_err(|_| Error::Unreadable)?;
    match envelope.error {
        Some(RpcError { code: TASK_NOT_FOUND }) => return Err(Error::TaskNotFound),
        Some(RpcError { code }) => return Err(Error::Refused(code)),
        None => {}
    }
    let mut result = envelope.result.ok_or(Error::Unreadable)?;
    let object = result.task.take().or(result.message.take()).unwrap_or(result);
    object.into_task().ok_or(Error::Unreadable)
}

impl Object {
    fn into_task(mut self) -> Option<Task> {
        let task_id = self.id.take().and_then(|id| serde_json::from_str(id.get()).ok()).or(self.task_id.take());
        let ids = AgentIds { task: usable(task_id), context: usable(self.context_id.take()) };
        let Some(status) = self.status.take() else {
            self.parts.as_ref()?;
            return Some(Task { ids, state: TaskState::Completed, status: self.into_parts(), artifacts: Vec::new() });
        };
        let artifacts = self.artifacts.into_iter().flatten().map(|artifact| Artifact { parts: artifact.into_parts() });
        Some(Task {
            ids,
            state: state(status.state.as_deref().unwrap_or_default()),
            status: status.message.map(|message| message.into_parts()).unwrap_or_default(),
            artifacts: artifacts.collect(),
        })
    }

    fn into_parts(self) -> Vec<Part> {
        let is_echo = matches!(self.role.as_deref(), Some("ROLE_USER" | "user"));
        self.parts.into_iter().flatten().filter(|_| !is_echo).filter_map(WirePart::into_part).collect()
    }
}

impl WirePart {
    fn into_part(self) -> Option<Part> {
        if self.metadata.and_then(|metadata| metadata.adk_thought) == Some(true) {
            return None;
        }
        let link =
            |url| Part::Link { url: Private(url), name: self.filename.filter(|name| !name.is_empty()).map(Private) };
        let data = |data: Box<RawValue>| Part::Data(Private(indented(data.get())));
        self.text.map(|text| Part::Text(Private(text))).or(self.data.map(data)).or(self.url.map(link))
    }
}

fn indented(json: &str) -> String {
    let value = (json.len() <= MAX_INDENTED_BYTES).then(|| serde_json::from_str::<Value>(json).ok()).flatten();
    value.map_or_else(|| json.into(), |value| format!("{value:#}"))
}

fn usable(id: Option<String>) -> Option<String> {
    id.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains(char::is_control))
}

fn state(name: &str) -> TaskState {
    match name.trim_start_matches("TASK_STATE_").to_lowercase().replace('_', "-").as_str() {
        "completed" => TaskState::Completed,
        "failed" => TaskState::Failed,
        "rejected" => TaskState::Rejected,
        "canceled" | "cancelled" => TaskState::Cancelled,
        "input-required" => TaskState::InputRequired,
        "auth-required" => TaskState::AuthRequired,
        _ => TaskState::Working,
    }
}
