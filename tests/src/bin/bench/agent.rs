//! An A2A agent that costs next to nothing. A prompt is a verb and a number.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

#[derive(Default)]
pub struct Agent {
    /// When it was last sent a prompt.
    pub called_at: watch::Sender<Option<Instant>>,
    tasks_end_at: Mutex<HashMap<String, Instant>>,
}

/// It streams under `/stream`.
pub fn router(agent: Arc<Agent>) -> Router {
    let card = async |uri: Uri| {
        let interface = json!({ "url": "/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0" });
        Json(
            json!({ "name": "Bench", "capabilities": { "streaming": uri.path().starts_with("/stream") }, "supportedInterfaces": [interface] }),
        )
    };
    Router::new().fallback(get(card).post(call)).layer(DefaultBodyLimit::disable()).with_state(agent)
}

async fn call(State(agent): State<Arc<Agent>>, Json(mut request): Json<Value>) -> Response {
    let task = |id: &str, is_done| {
        let state = if is_done { "TASK_STATE_COMPLETED" } else { "TASK_STATE_WORKING" };
        json!({ "id": id, "status": { "state": state }, "artifacts": Vec::from_iter(is_done.then(|| json!({ "parts": [{ "text": "Done." }] }))) })
    };
    if let Some(id) = request["params"]["id"].as_str() {
        return Json(json!({ "result": task(id, agent.tasks_end_at.lock().unwrap()[id] < Instant::now()) }))
            .into_response();
    }
    agent.called_at.send_replace(Some(Instant::now()));
    let message = &mut request["params"]["message"];
    let (prompt, id) =
        (message["parts"][0]["text"].as_str().unwrap().to_owned(), message["messageId"].as_str().unwrap().to_owned());
    let (verb, number) = prompt.split_once(' ').map(|(verb, number)| (verb, number.parse::<usize>().unwrap())).unwrap();
    let parts = match verb {
        "bytes" => json!([{ "text": "A line of **prose**, with `code`.\n".repeat(number / 34) }]),
        "mirror" => json!([message["parts"][1].take()]),
        "seconds" => {
            agent.tasks_end_at.lock().unwrap().insert(id.clone(), Instant::now() + Duration::from_secs(number as u64));
            return Json(json!({ "result": { "task": task(&id, false) } })).into_response();
        }
        "chunks" => {
            let chunk = json!({ "artifactUpdate": { "taskId": id, "append": true, "artifact": { "artifactId": "a", "parts": [{ "text": "word " }] } } });
            let end = json!({ "statusUpdate": { "taskId": id, "status": { "state": "TASK_STATE_COMPLETED" } } });
            let events = [json!({ "task": task(&id, false) })].into_iter().chain(vec![chunk; number]).chain([end]);
            let stream = String::from_iter(events.map(|event| format!("data: {}\n\n", json!({ "result": event }))));
            return ([(CONTENT_TYPE, "text/event-stream")], stream).into_response();
        }
        _ => json!([{ "text": format!("said {number}.") }]),
    };
    Json(json!({ "result": { "message": { "messageId": "m", "role": "ROLE_AGENT", "parts": parts } } })).into_response()
}
