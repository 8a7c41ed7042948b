//! Reads what an agent sends, in any dialect, forgiving what real agents get wrong.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::Error;
use crate::model::{
    Private,
    answer::{Artifact, Artifacts, Part, Status, TaskState, Update},
    digest,
    file::File,
    job::AgentIds,
};

const TASK_NOT_FOUND: i64 = -32001;
const MAX_ID_BYTES: usize = 1_024;
/// Bounds the memory that parsing takes. Brackets in text count too, and a megabyte of code has far fewer.
const MAX_BRACKETS: usize = 300_000;
/// A larger data part is shown as it came, without being parsed.
const MAX_INDENTED_BYTES: usize = 256 << 10;

/// Any A2A object. They share their field names, so one shape reads them all.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    error: Option<RpcError>,
    #[serde(alias = "task", alias = "statusUpdate", alias = "artifactUpdate")]
    result: Option<Box<Object>>,
    message: Option<Box<Object>>,
    id: Option<Box<RawValue>>,
    task_id: Option<String>,
    context_id: Option<String>,
    #[serde(alias = "artifactId")]
    message_id: Option<String>,
    status: Option<Box<Object>>,
    state: Option<String>,
    artifacts: Option<Vec<Object>>,
    artifact: Option<Box<Object>>,
    append: Option<bool>,
    role: Option<String>,
    #[serde(alias = "content")]
    parts: Option<Vec<WirePart>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RpcError {
    code: i64,
}

/// A part, or the file that version 0.3 nests in one.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePart {
    text: Option<String>,
    data: Option<Box<RawValue>>,
    file: Option<Box<WirePart>>,
    #[serde(alias = "bytes")]
    raw: Option<String>,
    file_with_bytes: Option<String>,
    #[serde(alias = "uri", alias = "fileWithUri")]
    url: Option<String>,
    #[serde(alias = "name")]
    filename: Option<String>,
    #[serde(alias = "mimeType")]
    media_type: Option<String>,
    metadata: Option<Metadata>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    adk_thought: Option<bool>,
}

pub fn read(body: &[u8]) -> Result<Update, Error> {
    if body.iter().filter(|byte| matches!(byte, b'{' | b'[')).count() > MAX_BRACKETS {
        return Err(Error::TooLarge);
    }
    let mut object: Object = serde_json::from_slice(body).map_err(|_| Error::Unreadable)?;
    match object.error {
        Some(RpcError { code: TASK_NOT_FOUND }) => return Err(Error::TaskNotFound),
        Some(RpcError { code }) => return Err(Error::Refused(code)),
        None => {}
    }
    while let Some(inner) = object.result.take().or_else(|| object.message.take()) {
        object = *inner;
    }
    object.into_update().ok_or(Error::Unreadable)
}

impl Object {
    fn into_update(mut self) -> Option<Update> {
        let own_id = self.id.take().and_then(|id| serde_json::from_str(id.get()).ok());
        let is_whole_task = own_id.is_some();
        let ids = AgentIds { task: usable(own_id.or(self.task_id.take())), context: usable(self.context_id.take()) };
        let (status, artifacts) = match (self.status.take(), self.artifact.take()) {
            (Some(status), _) if is_whole_task => {
                let artifacts = self.artifacts.into_iter().flatten().map(Object::into_artifact);
                (Some(status.into_status()), Artifacts::All(artifacts.collect()))
            }
            (Some(status), _) => (Some(status.into_status()), Artifacts::Unchanged),
            (None, Some(chunk)) if self.append == Some(true) => (None, Artifacts::Append(chunk.into_artifact())),
            (None, Some(artifact)) => (None, Artifacts::Replace(artifact.into_artifact())),
            (None, None) if self.parts.is_none() && self.role.is_none() => return None,
            // Some agents open a stream with the prompt that they were sent.
            (None, None) if self.is_echo() => (None, Artifacts::Unchanged),
            (None, None) => {
                let status = Status { state: TaskState::Completed, message: self.into_parts(), id: String::new() };
                (Some(status), Artifacts::Unchanged)
            }
        };
        Some(Update { ids, status, artifacts })
    }

    fn into_status(self) -> Status {
        let id = digest(&[self.message.as_ref().and_then(|message| message.message_id.as_deref()).unwrap_or_default()]);
        let message = self.message.map(|message| message.into_parts()).unwrap_or_default();
        Status { state: state(self.state.as_deref().unwrap_or_default()), message, id }
    }

    fn into_artifact(mut self) -> Artifact {
        Artifact { id: Private(self.message_id.take().unwrap_or_default()), parts: self.into_parts() }
    }

    fn is_echo(&self) -> bool {
        matches!(self.role.as_deref(), Some("ROLE_USER" | "user"))
    }

    fn into_parts(self) -> Vec<Part> {
        if self.is_echo() {
            Vec::new()
        } else {
            self.parts.into_iter().flatten().filter_map(WirePart::into_part).collect()
        }
    }
}

impl WirePart {
    fn into_part(self) -> Option<Part> {
        if self.metadata.and_then(|metadata| metadata.adk_thought) == Some(true) {
            return None;
        }
        let name = self.filename.filter(|name| !name.is_empty()).map(Private);
        // The official SDK encodes `fileWithBytes` twice, and the specification once.
        let twice =
            self.file_with_bytes.and_then(|text| decode(text.as_bytes())).map(|once| decode(&once).unwrap_or(once));
        if let Some(bytes) = self.raw.and_then(|text| decode(text.as_bytes())).or(twice) {
            let media_type = Private(self.media_type.unwrap_or_default());
            return Some(Part::File(File { name: name.unwrap_or_default(), media_type, bytes: Private(bytes) }));
        }
        let text = self.text.map(|text| Part::Text(Private(text)));
        let data = self.data.map(|data| Part::Data(Private(indented(data.get()))));
        text.or(data).or(self.url.map(|url| Part::Link { url: Private(url), name })).or_else(|| self.file?.into_part())
    }
}

/// Protocol Buffers' JSON allows either alphabet, padded or not.
fn decode(base64: &[u8]) -> Option<Vec<u8>> {
    let unpadded = base64.strip_suffix(b"==").or(base64.strip_suffix(b"=")).unwrap_or(base64);
    BASE64_STANDARD_NO_PAD.decode(unpadded).or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(unpadded)).ok()
}

fn indented(json: &str) -> String {
    let indent = || {
        let value: Value = serde_json::from_str(Some(json).filter(|json| json.len() <= MAX_INDENTED_BYTES)?).ok()?;
        // Deep nesting would multiply the size, so the room for it is fixed.
        let mut room = std::io::Cursor::new(vec![0; json.len() * 4].into_boxed_slice());
        serde_json::to_writer_pretty(&mut room, &value).ok()?;
        Some(String::from_utf8_lossy(&room.get_ref()[..room.position() as usize]).into_owned())
    };
    indent().unwrap_or_else(|| json.into())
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
    use serde_json::json;

    use super::*;
    use crate::model::{answer::Task, job::Outcome};

    fn answer(results: &[Value]) -> String {
        let mut task = Task::default();
        results
            .iter()
            .for_each(|result| task.apply(read(json!({ "id": 1, "result": result }).to_string().as_bytes()).unwrap()));
        let Outcome::Answer { bodies, .. } = task.answer("the prompt", &Default::default()) else { panic!() };
        bodies.into_iter().map(|body| body.plain.0).collect()
    }

    #[test]
    fn an_unknown_state_and_a_missing_context_are_no_error() {
        let update =
            read(br#"{"result": {"task": {"id": "t", "status": {"state": "TASK_STATE_PONDERING"}}}}"#).unwrap();
        assert_eq!((update.ids.task.unwrap(), update.status.unwrap().state), ("t".into(), TaskState::Working));
    }

    #[test]
    fn chunks_append_and_a_whole_artifact_replaces_them() {
        let chunk = |text: &str, append: bool| json!({"artifactUpdate": {"append": append, "artifact": {"artifactId": "a", "parts": [{"text": text}]}}});
        assert_eq!(answer(&[chunk("ha", false), chunk("ha", true), chunk("!", true)]), "haha!");
        assert_eq!(answer(&[chunk("ha", true), chunk("final", false)]), "final");
    }

    #[test]
    fn an_answer_of_several_parts_that_is_repeated_as_the_status_appears_once() {
        let parts = json!([{"text": "one "}, {"text": "two"}]);
        let status = json!({"state": "completed", "message": {"parts": parts}});
        assert_eq!(answer(&[json!({"id": "t", "status": status, "artifacts": [{"parts": parts}]})]), "one two");
    }

    #[test]
    fn data_becomes_a_code_block_and_an_address_a_link_that_cannot_break_out() {
        let parts = json!([{"data": {"a": "```"}}, {"url": "https://a.example/>) [x](y", "filename": "a]b"}]);
        let expected = "```json\n{\n  \"a\": \"```\"\n}\n```\n\n[a\\]b](<https://a.example/\\>) \\[x\\](y>)";
        assert_eq!(answer(&[json!({"message": {"parts": parts}})]), expected);
    }

    #[test]
    fn a_response_cannot_multiply_in_memory() {
        let empties = format!(r#"{{"id": "t", "status": {{}}, "artifacts": [{}[]]}}"#, "[],".repeat(MAX_BRACKETS));
        assert!(matches!(read(empties.as_bytes()), Err(Error::TooLarge)));
        let deep = format!("{}{}0{}", "[".repeat(100), "0,".repeat(10_000), "]".repeat(100));
        assert_eq!(indented(&deep), deep);
    }
}
