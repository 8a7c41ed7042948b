//! The requests that Sotto makes of an agent.

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Card;
use crate::model::{Private, UserId};

pub struct Ask<'a> {
    pub message_id: Uuid,
    pub context_id: Option<&'a str>,
    pub sender: &'a UserId,
    pub text: &'a Private<String>,
}

pub enum Call<'a> {
    Send(&'a Ask<'a>),
    Get(&'a str),
}

impl Call<'_> {
    pub fn request(&self, http: &Client, card: &Card) -> RequestBuilder {
        let (method, mut params) = match self {
            Self::Send(ask) => {
                let configuration = json!({ "returnImmediately": true, "historyLength": 0 });
                ("SendMessage", json!({ "message": message(ask), "configuration": configuration }))
            }
            Self::Get(task) => ("GetTask", json!({ "id": task, "historyLength": 0 })),
        };
        if let Some(tenant) = &card.tenant {
            params["tenant"] = json!(tenant);
        }
        let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        http.post(card.endpoint.clone()).header("A2A-Version", "1.0").json(&call)
    }
}

fn message(ask: &Ask) -> Value {
    let mut message = json!({
        "messageId": ask.message_id.to_string(),
        "role": "ROLE_USER",
        "parts": [{ "text": ask.text }],
        "metadata": { "matrix_sender": ask.sender },
    });
    if let Some(context) = ask.context_id {
        message["contextId"] = context.into();
    }
    message
}
