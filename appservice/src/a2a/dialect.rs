//! The requests that Sotto makes of an agent, in A2A 1.0 or 0.3, over JSON-RPC or HTTP+JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{Method, RequestBuilder, header::ACCEPT};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Card;
use crate::model::{Private, UserId, file::File};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// Version 0.3.
    pub is_legacy: bool,
    pub is_rest: bool,
}

pub struct Ask<'a> {
    pub message_id: Uuid,
    pub context_id: Option<&'a str>,
    /// Set when this answers a task's question.
    pub task_id: Option<&'a str>,
    pub sender: &'a UserId,
    pub texts: Vec<Private<String>>,
    pub files: Vec<File>,
}

pub enum Call<'a> {
    Send(&'a Ask<'a>),
    Stream(&'a Ask<'a>),
    Get(&'a str),
    Subscribe(&'a str),
    Cancel(&'a str),
}

impl Call<'_> {
    pub fn task(&self) -> Option<&str> {
        match self {
            Self::Send(_) | Self::Stream(_) => None,
            Self::Get(task) | Self::Subscribe(task) | Self::Cancel(task) => Some(task),
        }
    }

    pub fn request(&self, card: &Card) -> RequestBuilder {
        let dialect @ Dialect { is_legacy, is_rest } = card.dialect;
        let (method, legacy_method, rest_verb, mut params) = match self {
            Self::Send(ask) => ("SendMessage", "message/send", ":send", dialect.sending(ask)),
            Self::Stream(ask) => ("SendStreamingMessage", "message/stream", ":stream", dialect.sending(ask)),
            Self::Get(task) => ("GetTask", "tasks/get", "", json!({ "id": task, "historyLength": 0 })),
            Self::Subscribe(task) => ("SubscribeToTask", "tasks/resubscribe", ":subscribe", json!({ "id": task })),
            Self::Cancel(task) => ("CancelTask", "tasks/cancel", ":cancel", json!({ "id": task })),
        };
        let mut url = card.endpoint.clone();
        let request = if is_rest {
            if let Ok(mut path) = url.path_segments_mut() {
                path.pop_if_empty().extend(&card.tenant).extend(is_legacy.then_some("v1"));
                path.extend(self.task().map(|_| "tasks"))
                    .push(&format!("{}{rest_verb}", self.task().unwrap_or("message")));
            }
            match self {
                Self::Get(_) => card.link.request(Method::GET, url).query(&[("historyLength", 0)]),
                Self::Subscribe(_) | Self::Cancel(_) => card.link.request(Method::POST, url).json(&json!({})),
                Self::Send(_) | Self::Stream(_) => card.link.request(Method::POST, url).json(&params),
            }
        } else {
            if let Some(tenant) = &card.tenant {
                params["tenant"] = json!(tenant);
            }
            let method = if is_legacy { legacy_method } else { method };
            card.link
                .request(Method::POST, url)
                .json(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
        };
        let accept =
            if matches!(self, Self::Stream(_) | Self::Subscribe(_)) { "text/event-stream" } else { "application/json" };
        request.header("A2A-Version", if is_legacy { "0.3" } else { "1.0" }).header(ACCEPT, accept)
    }
}

impl Dialect {
    /// Only 0.3 over JSON-RPC is not the JSON form of Protocol Buffers.
    fn tags_kinds(self) -> bool {
        self.is_legacy && !self.is_rest
    }

    fn sending(self, ask: &Ask) -> Value {
        let texts = ask.texts.iter().map(|text| self.tagged("text", json!({ "text": text })));
        let parts: Vec<_> = texts.chain(ask.files.iter().map(|file| self.tagged("file", self.file(file)))).collect();
        let mut message = json!({
            "messageId": ask.message_id.to_string(),
            "role": if self.tags_kinds() { "user" } else { "ROLE_USER" },
            "metadata": { "matrix_sender": ask.sender },
        });
        message[if self.is_legacy && self.is_rest { "content" } else { "parts" }] = parts.into();
        for (key, id) in [("contextId", ask.context_id), ("taskId", ask.task_id)] {
            if let Some(id) = id {
                message[key] = id.into();
            }
        }
        let mut configuration = json!({ "historyLength": 0 });
        configuration[if self.is_legacy { "blocking" } else { "returnImmediately" }] = (!self.is_legacy).into();
        json!({ "message": self.tagged("message", message), "configuration": configuration })
    }

    fn file(self, File { name, media_type, bytes }: &File) -> Value {
        let bytes = BASE64_STANDARD.encode(&bytes.0);
        match (self.is_legacy, self.is_rest) {
            (false, _) => json!({ "raw": bytes, "filename": name, "mediaType": media_type }),
            (true, false) => json!({ "file": { "bytes": bytes, "name": name, "mimeType": media_type } }),
            // The official SDK takes this field's bytes to be base64 themselves.
            (true, true) => {
                json!({ "file": { "fileWithBytes": BASE64_STANDARD.encode(bytes), "name": name, "mimeType": media_type } })
            }
        }
    }

    fn tagged(self, kind: &str, mut object: Value) -> Value {
        if self.tags_kinds() {
            object["kind"] = kind.into();
        }
        object
    }
}
