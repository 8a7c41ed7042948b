//! The requests that Sotto makes of an agent, in A2A 1.0 or 0.3, over JSON-RPC or HTTP+JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{Method, RequestBuilder, header::ACCEPT};
use serde_json::{Value, json};
use url::Url;

use super::A2a;
use crate::{
    backend::{Request, Task, http::with_json},
    memory::{Allowance, Reservation},
    model::{UserId, file::File},
};

pub const VERSION_HEADER: &str = "A2A-Version";
/// Without it, kagent takes every asker for one user, with one memory.
const USER_HEADER: &str = "X-User-Id";
/// Sotto shows text and data, and passes on files. Some agents know text only by its name in the first drafts of A2A.
const OUTPUT_MODES: [&str; 6] = ["text/markdown", "text/plain", "text", "application/json", "image/png", "*/*"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    /// Version 0.3.
    pub is_legacy: bool,
    pub is_rest: bool,
    pub encodes_files_twice: bool,
}

pub enum Call<'a> {
    /// With a `task_id`, it answers that task's question.
    Send {
        request: &'a Request,
        task_id: Option<&'a str>,
        streams: bool,
        /// The request's, which moves into the body.
        reserved: Option<Reservation>,
    },
    Get {
        task: Task<'a>,
        history_length: Option<u32>,
    },
    Subscribe(Task<'a>),
    Cancel(Task<'a>),
}

impl Call<'_> {
    pub fn request(&mut self, agent: &A2a, endpoint: &Url) -> RequestBuilder {
        let dialect = agent.card.dialect;
        let mut request =
            if dialect.is_rest { self.over_rest(agent, endpoint) } else { self.over_json_rpc(agent, endpoint) };
        if !agent.extensions.is_empty() {
            let header = if dialect.is_legacy { "X-A2A-Extensions" } else { "A2A-Extensions" };
            request = request.header(header, agent.extensions.join(","));
        }
        let streams = matches!(self, Self::Send { streams: true, .. } | Self::Subscribe(_));
        request
            .header(VERSION_HEADER, if dialect.is_legacy { "0.3" } else { "1.0" })
            .header(ACCEPT, if streams { "text/event-stream" } else { "application/json" })
            .header(USER_HEADER, self.asker().as_bytes())
    }

    fn over_json_rpc(&mut self, agent: &A2a, endpoint: &Url) -> RequestBuilder {
        let (method, legacy_method) = match self {
            Self::Send { streams: false, .. } => ("SendMessage", "message/send"),
            Self::Send { streams: true, .. } => ("SendStreamingMessage", "message/stream"),
            Self::Get { .. } => ("GetTask", "tasks/get"),
            Self::Subscribe(_) => ("SubscribeToTask", "tasks/resubscribe"),
            Self::Cancel(_) => ("CancelTask", "tasks/cancel"),
        };
        let mut params = match self {
            Self::Send { request, task_id, .. } => sending(agent, request, *task_id),
            Self::Get { task, history_length: Some(length) } => json!({ "id": task.id, "historyLength": length }),
            Self::Get { task, .. } | Self::Subscribe(task) | Self::Cancel(task) => json!({ "id": task.id }),
        };
        if let Some(tenant) = &agent.card.tenant {
            params["tenant"] = json!(tenant);
        }
        let method = if agent.card.dialect.is_legacy { legacy_method } else { method };
        let mut body = json!({ "jsonrpc": "2.0", "id": 1, "method": method });
        body["params"] = params;
        let reserved = if let Self::Send { reserved, .. } = self { reserved.take() } else { None };
        with_json(agent.link.request(Method::POST, endpoint.clone()), &body, reserved)
    }

    fn over_rest(&mut self, agent: &A2a, endpoint: &Url) -> RequestBuilder {
        let at = |method: Method, resource: &[&str]| {
            let mut url = endpoint.clone();
            if let Ok(mut path) = url.path_segments_mut() {
                let version = agent.card.dialect.is_legacy.then_some("v1");
                path.pop_if_empty().extend(&agent.card.tenant).extend(version).extend(resource);
            }
            agent.link.request(method, url)
        };
        match self {
            Self::Send { request, task_id, streams, reserved } => {
                let to = at(Method::POST, &[if *streams { "message:stream" } else { "message:send" }]);
                with_json(to, &sending(agent, request, *task_id), reserved.take())
            }
            Self::Get { task, history_length } => {
                at(Method::GET, &["tasks", task.id]).query(&[("historyLength", history_length)])
            }
            Self::Subscribe(task) => at(Method::POST, &["tasks", &format!("{}:subscribe", task.id)]).json(&json!({})),
            Self::Cancel(task) => at(Method::POST, &["tasks", &format!("{}:cancel", task.id)]).json(&json!({})),
        }
    }

    pub fn allowance(&self) -> &Allowance {
        match self {
            Self::Send { request, .. } => &request.allowance,
            Self::Get { task, .. } | Self::Subscribe(task) | Self::Cancel(task) => task.allowance,
        }
    }

    fn asker(&self) -> &UserId {
        match self {
            Self::Send { request, .. } => &request.asker,
            Self::Get { task, .. } | Self::Subscribe(task) | Self::Cancel(task) => task.asker,
        }
    }
}

fn sending(agent: &A2a, request: &Request, task_id: Option<&str>) -> Value {
    let dialect = agent.card.dialect;
    let texts = request.texts.iter().map(|text| dialect.tagged("text", json!({ "text": text })));
    let files = request.files.iter().map(|file| dialect.tagged("file", dialect.file(file)));
    let mut asker = json!({ "matrix_sender": request.asker });
    if let Some(name) = &request.asker_name {
        asker["matrix_sender_name"] = json!(name);
    }
    let mut message = json!({
        "messageId": request.message_id.to_string(),
        "role": if dialect.tags_kinds() { "user" } else { "ROLE_USER" },
        "metadata": asker,
    });
    message[if dialect.is_legacy_rest() { "content" } else { "parts" }] = texts.chain(files).collect();
    for (key, id) in [("contextId", request.context_id.as_deref()), ("taskId", task_id)] {
        if let Some(id) = id {
            message[key] = id.into();
        }
    }
    if !agent.extensions.is_empty() {
        message["extensions"] = json!(agent.extensions);
    }
    let mut configuration = json!({ "acceptedOutputModes": OUTPUT_MODES });
    configuration[if dialect.is_legacy { "blocking" } else { "returnImmediately" }] = (!dialect.is_legacy).into();
    // Some frameworks read the message's metadata, and others only the request's.
    let mut params = json!({ "configuration": configuration, "metadata": asker });
    params["message"] = dialect.tagged("message", message);
    params
}

impl Dialect {
    pub fn is_legacy_rest(self) -> bool {
        self.is_legacy && self.is_rest
    }

    /// Only 0.3 over JSON-RPC is not the JSON form of Protocol Buffers.
    fn tags_kinds(self) -> bool {
        self.is_legacy && !self.is_rest
    }

    fn file(self, File { name, media_type, bytes }: &File) -> Value {
        let mut bytes = BASE64_STANDARD.encode(&bytes.0);
        if self.encodes_files_twice {
            bytes = BASE64_STANDARD.encode(bytes);
        }
        match (self.is_legacy, self.is_rest) {
            (false, _) => json!({ "raw": bytes, "filename": name, "mediaType": media_type }),
            (true, false) => json!({ "file": { "bytes": bytes, "name": name, "mimeType": media_type } }),
            (true, true) => json!({ "file": { "fileWithBytes": bytes, "name": name, "mimeType": media_type } }),
        }
    }

    fn tagged(self, kind: &str, mut object: Value) -> Value {
        if self.tags_kinds() {
            object["kind"] = kind.into();
        }
        object
    }
}
