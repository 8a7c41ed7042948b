//! All that is known of single frameworks: how each marks what is not its answer. The marks on the wire choose the rule.

use std::collections::BTreeMap;

use reqwest::header::{HeaderMap, SERVER};
use serde_json::value::RawValue;

use crate::model::{Private, update::Part};

/// What a part, a message or an artifact is, if it is not simply something that the agent says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Reasoning,
    ToolCall(Option<String>),
    ToolResult,
    Error,
}

/// The top level of a JSON object. What is below it is not parsed.
#[derive(Default)]
pub struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn of(json: Option<&'a RawValue>) -> Self {
        Self(json.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default())
    }

    pub fn get(&self, key: &str) -> Option<&'a RawValue> {
        self.0.get(key).copied().filter(|value| value.get() != "null")
    }

    pub fn text(&self, key: &str) -> Option<String> {
        serde_json::from_str(self.get(key)?.get()).ok()
    }

    fn is_true(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.get() == "true")
    }

    fn has_structure(&self, keys: &[&str]) -> bool {
        keys.iter().filter_map(|key| self.get(key)).any(|value| value.get().starts_with(['{', '[']))
    }
}

/// By the `metadata` of anything, and the `data` and the media type of a part.
pub fn role(metadata: &Fields, data: &Fields, media_type: &str) -> Option<Role> {
    let role =
        adk(metadata).or_else(|| agno(metadata)).or_else(|| ag2(media_type)).or_else(|| by_convention(metadata, data));
    match role? {
        Role::ToolCall(None) => {
            Some(Role::ToolCall(metadata.text("tool_name").or(data.text("name")).or(data.text("tool_name"))))
        }
        role => Some(role),
    }
}

/// Google's ADK, and kagent, which has the same marks under its own prefix.
fn adk(metadata: &Fields) -> Option<Role> {
    ["adk", "kagent"].into_iter().find_map(|prefix| {
        let is_thought = metadata.is_true(&format!("{prefix}_thought")).then_some(Role::Reasoning);
        // A model's error comes as a working status, before the task fails.
        let is_error = metadata.get(&format!("{prefix}_error_code")).map(|_| Role::Error);
        is_thought.or(is_error).or_else(|| named(&metadata.text(&format!("{prefix}_type"))?))
    })
}

fn agno(metadata: &Fields) -> Option<Role> {
    match metadata.text("agno_event_type").as_deref() {
        Some("tool_call_started") => Some(Role::ToolCall(None)),
        Some("tool_call_completed" | "tool_call_error") => Some(Role::ToolResult),
        _ => named(&metadata.text("agno_content_category")?),
    }
}

fn ag2(media_type: &str) -> Option<Role> {
    named(media_type.strip_prefix("application/vnd.ag2.")?.strip_suffix("+json")?)
}

/// What several frameworks do, Pydantic AI and LangGraph among them, and what models' own APIs look like.
fn by_convention(metadata: &Fields, data: &Fields) -> Option<Role> {
    const KIND_KEYS: [&str; 7] =
        ["type", "kind", "part_kind", "part_type", "content_type", "event_type", "message_type"];
    const RESULT_KEYS: [&str; 6] =
        ["tool_results", "tool_result", "toolResult", "function_response", "functionResponse", "function_result"];
    const CALL_KEYS: [&str; 6] = ["tool_calls", "tool_call", "toolCall", "toolUse", "function_call", "functionCall"];
    let is_thought = ["thought", "is_thought", "thinking", "reasoning"].iter().any(|key| metadata.is_true(key));
    let is_result =
        data.has_structure(&RESULT_KEYS) || ["tool_call_id", "toolCallId"].iter().any(|key| data.get(key).is_some());
    let by_kind = |fields: &Fields| KIND_KEYS.iter().find_map(|key| named(&fields.text(key)?));
    is_thought
        .then_some(Role::Reasoning)
        .or_else(|| by_kind(metadata).or_else(|| by_kind(data)))
        .or(is_result.then_some(Role::ToolResult))
        .or(data.has_structure(&CALL_KEYS).then_some(Role::ToolCall(None)))
}

/// By the value of a mark, or by the name of an artifact.
pub fn named(name: &str) -> Option<Role> {
    Some(match name.to_lowercase().replace(['_', '-', ' '], "").as_str() {
        "reasoning" | "textreasoning" | "thinking" | "thought" | "thoughts" => Role::Reasoning,
        "functioncall" | "toolcall" | "toolcalls" | "tooluse" | "executablecode" => Role::ToolCall(None),
        "functionresponse"
        | "functionresult"
        | "toolresponse"
        | "toolresult"
        | "toolresults"
        | "toolreturn"
        | "codeexecutionresult" => Role::ToolResult,
        _ => return None,
    })
}

/// LangGraph asks in an artifact. Returns the question, if this is one.
pub fn langgraph_interrupt(artifact_name: &str, data: &Fields) -> Option<Part> {
    let value = data.get("value").filter(|_| artifact_name == "Interrupt")?;
    Some(data.text("value").map_or_else(|| super::wire::data_part(value), |text| Part::Text(Private(text))))
}

/// LangGraph's server adds this to every poll of a completed task.
pub fn is_langgraph_filler(closing: &[Part]) -> bool {
    matches!(closing, [Part::Text(text)] if text.0 == "Task completed successfully")
}

/// In 0.3 over HTTP+JSON, the Python SDK takes a file's bytes to be base64 themselves. The specification does not, nor
/// do other SDKs, and only the server's name gives it away.
pub fn encodes_files_twice(card_headers: &HeaderMap) -> bool {
    let server = card_headers.get(SERVER).and_then(|name| name.to_str().ok()).unwrap_or_default();
    ["uvicorn", "hypercorn", "granian", "daphne"].iter().any(|python| server.starts_with(python))
}
