//! Reads what an agent sends, in any dialect, forgiving what real agents get wrong.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    dialect::Dialect,
    frameworks::{self, Fields, Role},
};
use crate::{
    backend::Result,
    model::{
        Private, digest,
        failure::Failure,
        file::File,
        job::{AgentIds, JobEnd},
        update::{Artifact, Change, Message, Part, Purpose, Status, TaskState, Update},
    },
};

const MAX_ID_BYTES: usize = 1_024;
/// Bounds the memory that parsing takes. Brackets in text count too, and a megabyte of code has far fewer.
const MAX_BRACKETS: usize = 300_000;
/// A larger data part is shown as it came, without being parsed.
const MAX_INDENTED_BYTES: usize = 256 << 10;

/// Any A2A object. They share their field names, so one shape reads them all.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Object<'a> {
    error: Option<&'a RawValue>,
    #[serde(alias = "task", alias = "statusUpdate", alias = "artifactUpdate")]
    result: Option<Box<Object<'a>>>,
    message: Option<Box<Object<'a>>>,
    id: Option<&'a RawValue>,
    task_id: Option<String>,
    context_id: Option<String>,
    #[serde(alias = "artifactId")]
    message_id: Option<String>,
    name: Option<String>,
    status: Option<Box<Object<'a>>>,
    state: Option<String>,
    artifacts: Option<Vec<Object<'a>>>,
    history: Option<Vec<Object<'a>>>,
    artifact: Option<Box<Object<'a>>>,
    append: Option<bool>,
    role: Option<String>,
    #[serde(alias = "content")]
    parts: Option<Vec<WirePart<'a>>>,
    metadata: Option<&'a RawValue>,
}

/// A part, or the file that version 0.3 nests in one.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct WirePart<'a> {
    text: Option<String>,
    data: Option<&'a RawValue>,
    file: Option<Box<WirePart<'a>>>,
    #[serde(alias = "bytes")]
    raw: Option<String>,
    file_with_bytes: Option<String>,
    #[serde(alias = "uri", alias = "fileWithUri")]
    url: Option<String>,
    #[serde(alias = "name")]
    filename: Option<String>,
    #[serde(alias = "mimeType")]
    media_type: Option<String>,
    metadata: Option<&'a RawValue>,
}

/// What a part takes from where it stands.
#[derive(Clone)]
struct Place {
    dialect: Dialect,
    /// Of the event, the message or the artifact around it.
    role: Option<Role>,
    /// In a question, a tool's call is what is being asked about.
    is_question: bool,
}

pub fn read(json: &str, dialect: Dialect) -> Result<Update> {
    if json.bytes().filter(|byte| matches!(byte, b'{' | b'[')).count() > MAX_BRACKETS {
        return Err(Failure::too_large());
    }
    let mut object: Object =
        serde_json::from_str(json).map_err(|_| error_in(json).unwrap_or_else(Failure::unreadable))?;
    if let Some(error) = object.error {
        return Err(failure(error));
    }
    while let Some(inner) = object.result.take().or_else(|| object.message.take()) {
        object = *inner;
    }
    object.into_update(Place { dialect, role: None, is_question: false }).ok_or_else(Failure::unreadable)
}

/// The error that a body reports, over JSON-RPC or HTTP+JSON.
pub fn error_in(json: &str) -> Option<Failure> {
    Fields::of(serde_json::from_str(json).ok()).get("error").map(failure)
}

/// Whether the body of a 404 comes from an agent, and not from a router that knows no such path.
pub fn is_about_a_task(body: &str) -> bool {
    body.starts_with('{') && body.to_lowercase().replace("tasks/", "").contains("task")
}

pub fn unknown_task() -> Failure {
    Failure::new(JobEnd::TaskLost, "the agent does not know the task")
}

fn failure(error: &RawValue) -> Failure {
    let fields = Fields::of(Some(error));
    let code = fields.get("code").and_then(|code| code.get().parse::<i64>().ok()).unwrap_or_default();
    let is = |number: i64, reason: &str| {
        code == number || fields.get("details").is_some_and(|details| details.get().contains(reason))
    };
    let failure = if is(-32001, "TASK_NOT_FOUND") {
        unknown_task()
    } else if is(-32005, "CONTENT_TYPE_NOT_SUPPORTED") {
        Failure::new(JobEnd::ContentRefused, "the agent does not take that type of content")
    } else if is(-32008, "EXTENSION_SUPPORT_REQUIRED") {
        Failure::new(JobEnd::ExtensionRequired, "the agent requires an extension")
    } else {
        Failure::new(JobEnd::AgentRefused, format_args!("the agent answered with error {code}"))
    };
    Failure { words: fields.text("message").or(serde_json::from_str(error.get()).ok()).map(Private), ..failure }
}

impl Place {
    fn within(&self, metadata: Option<&RawValue>) -> Self {
        let role = frameworks::role(&Fields::of(metadata), &Fields::default(), "");
        Self { role: role.or(self.role.clone()), ..*self }
    }
}

impl Object<'_> {
    fn into_update(mut self, place: Place) -> Option<Update> {
        let own_id = self.id.and_then(|id| serde_json::from_str(id.get()).ok());
        let is_whole_task = own_id.is_some();
        let ids = AgentIds { task: usable(own_id.or(self.task_id.take())), context: usable(self.context_id.take()) };
        let change = match (self.status.take(), self.artifact.take()) {
            // A task's metadata is that of all its events, merged, so it marks nothing.
            (Some(status), _) if is_whole_task => Change::Snapshot {
                status: status.into_status(&place, None),
                artifacts: self
                    .artifacts
                    .into_iter()
                    .flatten()
                    .map(|artifact| artifact.into_artifact(&place))
                    .collect(),
                history: this_turn(self.history.unwrap_or_default(), ids.task.as_deref(), &place),
            },
            (Some(status), _) => Change::Status(status.into_status(&place, self.metadata)),
            (None, Some(artifact)) => Change::Artifact {
                artifact: artifact.into_artifact(&place.within(self.metadata)),
                appends: self.append == Some(true),
            },
            (None, None) if self.parts.is_none() && self.role.is_none() => return None,
            (None, None) if self.is_users() => Change::Echo,
            (None, None) => Change::Message(self.into_message(&place)),
        };
        Some(Update { ids, change })
    }

    fn into_status(self, place: &Place, event_metadata: Option<&RawValue>) -> Status {
        let state = state(self.state.as_deref().unwrap_or_default());
        let place = match state {
            TaskState::Working => place.within(event_metadata),
            _ => Place { is_question: state == TaskState::InputRequired, ..place.clone() },
        };
        let mut message = self.message.filter(|message| !message.is_users()).unwrap_or_default().into_message(&place);
        if state == TaskState::Completed && frameworks::is_langgraph_filler(&message.parts) {
            message.parts.clear();
        }
        Status { state, message }
    }

    fn into_message(self, place: &Place) -> Message {
        let id = self.message_id.as_deref().map(|id| digest(&[id])).unwrap_or_default();
        Message { id, parts: parts(self.parts, &place.within(self.metadata)) }
    }

    fn into_artifact(self, place: &Place) -> Artifact {
        let name = self.name.unwrap_or_default();
        let id = Private(self.message_id.unwrap_or_default());
        let interrupts = self
            .parts
            .iter()
            .flatten()
            .filter_map(|part| frameworks::langgraph_interrupt(&name, &Fields::of(part.data)));
        let interrupts = Vec::from_iter(interrupts);
        if !interrupts.is_empty() {
            return Artifact { id, name: Private(name), purpose: Purpose::Question, parts: interrupts };
        }
        let mut place = place.within(self.metadata);
        place.role = place.role.or(frameworks::named(&name));
        let mut parts = parts(self.parts, &place);
        for part in &mut parts {
            match part {
                Part::File(File { name: file_name, .. }) if file_name.0.is_empty() => file_name.0.clone_from(&name),
                _ => {}
            }
        }
        let purpose = if place.role.is_some() { Purpose::Internal } else { Purpose::Answer };
        Artifact { id, name: Private(name), purpose, parts }
    }

    fn is_users(&self) -> bool {
        matches!(self.role.as_deref(), Some("ROLE_USER" | "user"))
    }
}

/// A history may hold the earlier turns of the task, and the other tasks of its context.
fn this_turn(mut history: Vec<Object>, task_id: Option<&str>, place: &Place) -> Vec<Message> {
    history.retain(|message| message.task_id.as_deref().is_none_or(|id| id.is_empty() || Some(id) == task_id));
    let first = history.iter().rposition(Object::is_users).map_or(0, |prompt| prompt + 1);
    history.drain(first..).map(|message| message.into_message(place)).collect()
}

fn parts(parts: Option<Vec<WirePart>>, place: &Place) -> Vec<Part> {
    // An event may report a tool by its metadata alone.
    let parts = parts.filter(|parts| !parts.is_empty()).unwrap_or_else(|| vec![WirePart::default()]);
    parts.into_iter().filter_map(|part| part.into_part(place)).collect()
}

impl WirePart<'_> {
    fn into_part(self, place: &Place) -> Option<Part> {
        // In 0.3 over HTTP+JSON, the data has a wrapper.
        let data = self
            .data
            .map(|data| Fields::of(Some(data)).get("data").filter(|_| place.dialect.is_legacy_rest()).unwrap_or(data));
        let media_type = self.media_type.unwrap_or_default();
        match frameworks::role(&Fields::of(self.metadata), &Fields::of(data), &media_type).or(place.role.clone()) {
            Some(Role::ToolCall(_)) if place.is_question => {}
            Some(Role::ToolCall(name)) => return Some(Part::ToolCall(name.map(Private))),
            Some(Role::ToolResult) => return Some(Part::ToolResult),
            Some(Role::Error) => return self.text.map(|text| Part::Error(Private(text))),
            Some(Role::Reasoning) => return None,
            None => {}
        }
        let name = self.filename.filter(|name| !name.is_empty()).map(Private);
        let mut bytes = self.raw.or(self.file_with_bytes).and_then(|text| decode(text.as_bytes()));
        if place.dialect.encodes_files_twice {
            bytes = bytes.map(|once| decode(&once).unwrap_or(once));
        }
        if let Some(bytes) = bytes {
            return Some(Part::File(File {
                name: name.unwrap_or_default(),
                media_type: Private(media_type),
                bytes: Private(bytes),
            }));
        }
        let text = self.text.map(|text| Part::Text(Private(text)));
        let link = self.url.map(|url| Part::Link { url: Private(url), name });
        text.or(data.map(data_part)).or(link).or_else(|| self.file?.into_part(place))
    }
}

/// Protocol Buffers' JSON allows either alphabet, padded or not.
fn decode(base64: &[u8]) -> Option<Vec<u8>> {
    let unpadded = base64.strip_suffix(b"==").or(base64.strip_suffix(b"=")).unwrap_or(base64);
    BASE64_STANDARD_NO_PAD.decode(unpadded).or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(unpadded)).ok()
}

pub fn data_part(json: &RawValue) -> Part {
    let json = json.get();
    let indent = || {
        let value: Value = serde_json::from_str(Some(json).filter(|json| json.len() <= MAX_INDENTED_BYTES)?).ok()?;
        // Deep nesting would multiply the size, so the room for it is fixed.
        let mut room = std::io::Cursor::new(vec![0; json.len() * 4].into_boxed_slice());
        serde_json::to_writer_pretty(&mut room, &value).ok()?;
        Some(String::from_utf8_lossy(&room.get_ref()[..room.position() as usize]).into_owned())
    };
    Part::Data(Private(indent().unwrap_or_else(|| json.into())))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_state_and_a_missing_context_are_no_error() {
        let json = r#"{"result": {"task": {"id": "t", "status": {"state": "TASK_STATE_PONDERING"}}}}"#;
        let Update { ids, change: Change::Snapshot { status, .. } } = read(json, Dialect::default()).unwrap() else {
            panic!()
        };
        assert_eq!((ids.task.unwrap(), status.state), ("t".into(), TaskState::Working));
    }

    #[test]
    fn a_response_cannot_multiply_in_memory() {
        let empties = format!(r#"{{"id": "t", "status": {{}}, "artifacts": [{}[]]}}"#, "[],".repeat(MAX_BRACKETS));
        assert_eq!(read(&empties, Dialect::default()).unwrap_err().end, JobEnd::ResponseTooLarge);
        let deep = format!("{}{}0{}", "[".repeat(100), "0,".repeat(10_000), "]".repeat(100));
        assert_eq!(data_part(serde_json::from_str(&deep).unwrap()), Part::Data(Private(deep.clone())));
    }

    #[test]
    fn a_file_of_base64_is_decoded_twice_only_for_a_server_that_encodes_twice() {
        let json = r#"{"message": {"content": [{"file": {"fileWithBytes": "YUdrPQ=="}}]}}"#;
        for (encodes_files_twice, expected) in [(false, "aGk="), (true, "hi")] {
            let change = read(json, Dialect { is_legacy: true, is_rest: true, encodes_files_twice }).unwrap().change;
            let Change::Message(Message { parts, .. }) = change else { panic!() };
            assert!(matches!(&parts[..], [Part::File(file)] if file.bytes.0 == expected.as_bytes()));
        }
    }
}
