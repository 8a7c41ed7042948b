//! Just enough of a homeserver, in memory. It checks nothing, but the keys and the events in it are real.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Query, State},
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::{Map, Value, json};
use tokio::{sync::watch, time::timeout};

type Parameters = HashMap<String, String>;

#[derive(Default)]
pub struct StandIn {
    data: Mutex<Data>,
    /// How many events have been sent.
    pub sent: watch::Sender<usize>,
    to_device_arrived: watch::Sender<()>,
}

#[derive(Default)]
pub struct Data {
    /// Those made as a ghost.
    pub requests: usize,
    pub members: HashMap<String, Vec<String>>,
    pub rooms_of: HashMap<String, Vec<String>>,
    /// What catch-up will find, by room.
    pub timelines: HashMap<String, Vec<Value>>,
    pub media: Vec<Bytes>,
    pub backups: HashMap<String, (Value, Value)>,
    /// Every event that was pushed and may be fetched again.
    pub events: HashMap<String, Value>,
    users: HashMap<String, User>,
}

#[derive(Default)]
struct User {
    device_keys: Map<String, Value>,
    one_time_keys: Vec<(String, Value)>,
    identity: Map<String, Value>,
    account_data: Map<String, Value>,
    inbox: Vec<Value>,
}

pub fn router(server: Arc<StandIn>) -> Router {
    Router::new().fallback(respond).layer(DefaultBodyLimit::disable()).with_state(server)
}

async fn respond(
    State(server): State<Arc<StandIn>>,
    method: Method,
    uri: Uri,
    Query(query): Query<Parameters>,
    body: Bytes,
) -> Response {
    let path = uri.path().replace("%40", "@").replace("%3A", ":");
    let path: Vec<_> = path.split('/').skip(4).collect();
    let user = query.get("user_id").map_or("@_sotto:localhost", String::as_str);
    server.data().requests += usize::from(query.contains_key("user_id"));
    match path[..] {
        ["upload"] => {
            let media = &mut server.data().media;
            media.push(body);
            return Json(json!({ "content_uri": format!("mxc://localhost/{}", media.len() - 1) })).into_response();
        }
        ["media", "download", _, id] => {
            return server.data().media[id.parse::<usize>().unwrap()].clone().into_response();
        }
        [_, "sync"] if query["timeout"] != "0" => {
            let (mut arrivals, request) =
                (server.to_device_arrived.subscribe(), serde_json::from_slice::<Value>(&body).unwrap());
            let since = request["extensions"]["to_device"]["since"].as_str().map_or(0, |since| since.parse().unwrap());
            let has_news = |_: &()| server.data().user(user).inbox.iter().skip(since).any(Value::is_object);
            let _ = timeout(Duration::from_secs(30), arrivals.wait_for(has_news)).await;
        }
        _ => {}
    }
    match server.handle(&method, &path, user, &query, serde_json::from_slice(&body).unwrap_or_default()) {
        Some(response) => Json(response).into_response(),
        None => (StatusCode::NOT_FOUND, Json(json!({ "errcode": "M_NOT_FOUND" }))).into_response(),
    }
}

fn entries(object: Value) -> impl Iterator<Item = (String, Value)> {
    if let Value::Object(fields) = object { fields } else { Map::new() }.into_iter()
}

impl Data {
    pub fn forget_devices(&mut self, id: &str) {
        let user = self.user(id);
        (user.device_keys, user.one_time_keys, user.inbox) = Default::default();
    }

    fn user(&mut self, id: &str) -> &mut User {
        self.users.entry(id.into()).or_default()
    }

    fn handle_keys(&mut self, path: &[&str], user: &str, mut body: Value) -> Value {
        let mut response = json!({});
        match path {
            ["upload"] => {
                let own = self.user(user);
                if let Some(device) = body["device_keys"]["device_id"].as_str() {
                    own.device_keys.insert(device.into(), body["device_keys"].clone());
                }
                own.one_time_keys.extend(entries(body["one_time_keys"].take()));
                response["one_time_key_counts"]["signed_curve25519"] = own.one_time_keys.len().into();
            }
            ["device_signing", _] => self.user(user).identity.extend(entries(body)),
            ["signatures", _] => {
                for (device, mut signed) in entries(body[user].take()) {
                    if let Some(keys) = self.user(user).device_keys.get_mut(&device) {
                        entries(signed["signatures"][user].take())
                            .for_each(|(key, signature)| keys["signatures"][user][key] = signature);
                    }
                }
            }
            ["query"] => {
                for (id, _) in entries(body["device_keys"].take()) {
                    response["device_keys"][&id] = self.user(&id).device_keys.clone().into();
                    self.user(&id)
                        .identity
                        .iter()
                        .for_each(|(kind, key)| response[format!("{kind}s")][&id] = key.clone());
                }
            }
            _ => {
                response["one_time_keys"] = json!({});
                for (id, devices) in entries(body["one_time_keys"].take()) {
                    for ((device, _), (name, key)) in entries(devices).zip(self.user(&id).one_time_keys.pop()) {
                        response["one_time_keys"][&id][device][name] = key;
                    }
                }
            }
        }
        response
    }
}

impl StandIn {
    pub fn data(&self) -> MutexGuard<'_, Data> {
        self.data.lock().unwrap()
    }

    /// `path` is what follows the API's version.
    pub fn handle(
        &self,
        method: &Method,
        path: &[&str],
        user: &str,
        query: &Parameters,
        mut body: Value,
    ) -> Option<Value> {
        let (mut data, is_read) = (self.data(), method == Method::GET);
        Some(match *path {
            ["keys", ..] => data.handle_keys(&path[1..], user, body),
            ["account", "whoami"] => json!({ "user_id": user, "device_id": query.get("device_id") }),
            ["devices"] => json!({ "devices": [] }),
            ["user", _, "account_data", name] if is_read => data.user(user).account_data.get(name)?.clone(),
            ["user", _, "account_data", name] => {
                json!({ "old": data.user(user).account_data.insert(name.into(), body).is_some() })
            }
            ["room_keys", "version"] if is_read => {
                json!({ "version": "1", "count": u32::MAX, "auth_data": data.backups.get(user)?.0 })
            }
            ["room_keys", "version"] => {
                json!({ "version": "1", "old": data.backups.insert(user.into(), (body["auth_data"].take(), json!({}))).is_some() })
            }
            ["room_keys", "keys"] if is_read => json!({ "rooms": data.backups.get(user)?.1 }),
            ["room_keys", "keys"] => {
                json!({ "old": std::mem::replace(&mut data.backups.get_mut(user)?.1, body["rooms"].take()).is_object() })
            }
            ["sendToDevice", kind, _] => {
                for (to, devices) in entries(body["messages"].take()) {
                    data.user(&to).inbox.extend(
                        entries(devices)
                            .map(|(_, content)| json!({ "type": kind, "sender": user, "content": content })),
                    );
                }
                drop(data);
                self.to_device_arrived.send_replace(());
                json!({})
            }
            [_, "sync"] => {
                let (own, since) = (
                    data.user(user),
                    body["extensions"]["to_device"]["since"].as_str().map_or(0, |since| since.parse().unwrap()),
                );
                own.inbox[..since].fill(Value::Null);
                let page: Vec<_> =
                    own.inbox.iter().enumerate().skip(since).filter(|(_, event)| event.is_object()).take(100).collect();
                let next_batch = page.last().map_or(since, |(place, _)| place + 1).to_string();
                let e2ee = json!({ "device_one_time_keys_count": { "signed_curve25519": own.one_time_keys.len() }, "device_unused_fallback_key_types": ["signed_curve25519"] });
                json!({ "pos": "1", "extensions": { "e2ee": e2ee, "to_device": { "next_batch": next_batch, "events": Vec::from_iter(page.iter().map(|(_, event)| event)) } } })
            }
            ["joined_rooms"] => json!({ "joined_rooms": data.rooms_of.get(user).cloned().unwrap_or_default() }),
            ["rooms", room, "members"] => {
                let member = |id| json!({ "event_id": "$join", "state_key": id, "content": { "membership": "join" } });
                json!({ "chunk": Vec::from_iter(data.members.get(room)?.iter().map(member)) })
            }
            ["rooms", _, "state", "m.room.encryption", _] => json!({ "algorithm": "m.megolm.v1.aes-sha2" }),
            ["rooms", _, "state", ..] => return None,
            ["rooms", _, "event", id] => data.events.get(id)?.clone(),
            ["rooms", room, "messages"] => {
                let from = query.get("from").map_or(0, |from| from.parse().unwrap());
                let page: Vec<_> = data.timelines.get(room).into_iter().flatten().skip(from).take(100).collect();
                json!({ "start": from.to_string(), "end": (!page.is_empty()).then(|| (from + page.len()).to_string()), "chunk": page })
            }
            ["rooms", _, "send", _, transaction] => {
                self.sent.send_modify(|sent| *sent += 1);
                json!({ "event_id": format!("${transaction}") })
            }
            _ => json!({}),
        })
    }
}
