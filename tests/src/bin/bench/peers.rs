//! What Sotto is compared with, each as a process of its own.

use std::path::PathBuf;

use axum::{Json, Router};
use futures_util::future::join_all;
use matrix_sdk::{Client, config::SyncSettings};
use serde_json::{Value, json};
use sotto_tests::{http, person::PASSWORD};
use tokio::net::TcpListener;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Peer {
    pub homeserver: String,
    pub agent: String,
    pub ghosts: Vec<String>,
    pub folder: PathBuf,
    /// With a port it is the floor, and without one the bots.
    pub port: Option<u16>,
}

pub const FLOOR_TOKEN: &str = "floor";

pub async fn serve(peer: Peer) {
    std::thread::spawn(|| {
        std::process::exit(std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map_or(1, |_| 0))
    });
    match peer.port {
        Some(port) => floor(peer, port).await,
        None => drop(join_all(peer.ghosts.iter().map(|ghost| bot(&peer, ghost))).await),
    }
}

/// Asks the agent, and returns the content of the reply.
async fn reply(http: &reqwest::Client, agent: &str, event: &Value) -> Value {
    let message =
        json!({ "messageId": event["event_id"], "role": "ROLE_USER", "parts": [{ "text": event["content"]["body"] }] });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": { "message": message } });
    let response: Value =
        http.post(agent).header("A2A-Version", "1.0").json(&call).send().await.unwrap().json().await.unwrap();
    let relation = json!({ "m.in_reply_to": { "event_id": event["event_id"] } });
    json!({ "msgtype": "m.notice", "body": response["result"]["message"]["parts"][0]["text"], "m.relates_to": relation })
}

/// An appservice with no encryption and no storage.
async fn floor(peer: Peer, port: u16) {
    let http = http();
    let handle = async move |event: Value| {
        let call = |method, path: String, ghost: &Value, body: Value| {
            let request = http.request(method, format!("{}/_matrix/client/v3/{path}", peer.homeserver));
            request.bearer_auth(FLOOR_TOKEN).query(&[("user_id", ghost.as_str())]).json(&body).send()
        };
        let (room, mentioned) = (event["room_id"].as_str().unwrap(), &event["content"]["m.mentions"]["user_ids"][0]);
        if event["content"]["membership"] == "invite" {
            let name = event["state_key"].as_str().unwrap()[1..].split(':').next();
            let register = json!({ "type": "m.login.application_service", "username": name, "inhibit_login": true });
            call(reqwest::Method::POST, "register".into(), &Value::Null, register).await.unwrap();
            call(reqwest::Method::POST, format!("join/{room}"), &event["state_key"], json!({})).await.unwrap();
        } else if mentioned.is_string() {
            let path = format!("rooms/{room}/send/m.room.message/{}", rand::random::<u64>());
            call(reqwest::Method::PUT, path, mentioned, reply(&http, &peer.agent, &event).await).await.unwrap();
        }
    };
    let push = async move |body: bytes::Bytes| {
        for event in
            serde_json::from_slice::<Value>(&body).unwrap_or_default()["events"].as_array().into_iter().flatten()
        {
            let (handle, event) = (handle.clone(), event.clone());
            tokio::spawn(async move { handle(event).await });
        }
        Json(json!({}))
    };
    axum::serve(TcpListener::bind(("127.0.0.1", port)).await.unwrap(), Router::new().fallback(push)).await.unwrap();
}

/// An ordinary encrypted client with a store on disk, without the SDK's pause between syncs.
async fn bot(peer: &Peer, id: &str) {
    let (http, name) = (http(), id[1..].split(':').next().unwrap());
    let register =
        json!({ "username": name, "password": PASSWORD, "inhibit_login": true, "auth": { "type": "m.login.dummy" } });
    http.post(format!("{}/_matrix/client/v3/register", peer.homeserver)).json(&register).send().await.unwrap();
    let client = Client::builder()
        .homeserver_url(&peer.homeserver)
        .http_client(http.clone())
        .sqlite_store(peer.folder.join(name), None);
    let client = client.build().await.unwrap();
    client.matrix_auth().login_username(name, PASSWORD).await.unwrap();
    eprintln!("{id} is ready");
    loop {
        let synced = client.sync_once(SyncSettings::new()).await.unwrap();
        for room in synced.rooms.invited.keys() {
            client.join_room_by_id(room).await.unwrap();
        }
        for (room, event) in synced
            .rooms
            .joined
            .iter()
            .flat_map(|(room, news)| news.timeline.events.iter().map(move |event| (room, event)))
        {
            let event: Value = serde_json::from_str(event.raw().json().get()).unwrap();
            if event["content"]["m.mentions"]["user_ids"][0] == id {
                let (room, http, agent) = (client.get_room(room).unwrap(), http.clone(), peer.agent.clone());
                tokio::spawn(async move {
                    room.send_raw("m.room.message", reply(&http, &agent, &event).await).await.unwrap()
                });
            }
        }
    }
}
