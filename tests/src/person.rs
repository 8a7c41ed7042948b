//! A person, on a `matrix-sdk` client.

use std::{sync::Arc, time::Duration};

use matrix_sdk::{
    Client, ClientBuilder, Room, SessionMeta, SessionTokens,
    authentication::matrix::MatrixSession,
    config::{StoreConfig, SyncSettings},
    deserialized_responses::{TimelineEvent, VerificationLevel, VerificationState},
    encryption::CrossSigningResetAuthType,
    media::{MediaFormat, MediaRequestParameters},
    ruma::{
        EventId, RoomId, TransactionId, UserId,
        api::client::uiaa::{AuthData, MatrixUserIdentifier, Password, UserIdentifier},
        events::room::member::MembershipState,
        serde::Raw,
    },
};
use matrix_sdk_common::cross_process_lock::CrossProcessLockConfig;
use matrix_sdk_crypto::{
    CollectStrategy, DecryptionSettings, OlmMachine, TrustRequirement,
    store::{CryptoStore, MemoryStore},
    types::events::forwarded_room_key::ForwardedRoomKeyContent,
};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    PATIENCE, eventually, http,
    proxy::{Fault, Proxy, Rule},
    until,
};

pub const PASSWORD: &str = "only-on-loopback";

/// A timeline event, decrypted if the client could.
#[derive(Clone, Debug)]
pub struct Heard {
    pub room: String,
    pub event: Value,
    pub was_encrypted: bool,
}

impl Heard {
    fn new(room: &str, event: &TimelineEvent) -> Self {
        let json: Value = serde_json::from_str(event.raw().json().get()).unwrap();
        let was_encrypted = event.encryption_info().is_some() || json["type"] == "m.room.encrypted";
        Self { room: room.into(), event: json, was_encrypted }
    }

    pub fn id(&self) -> &str {
        self.event["event_id"].as_str().unwrap()
    }

    pub fn content(&self) -> &Value {
        &self.event["content"]
    }

    /// What a client displays: an edit's new content, or else the event's own.
    pub fn shown(&self) -> &Value {
        self.content().get("m.new_content").unwrap_or(self.content())
    }

    pub fn text(&self) -> &str {
        self.shown()["body"].as_str().unwrap_or_default()
    }

    pub fn replies_to(&self) -> Option<&str> {
        self.content()["m.relates_to"]["m.in_reply_to"]["event_id"].as_str()
    }

    /// The event that this one edits, or itself.
    pub fn original_id(&self) -> &str {
        let relation = &self.content()["m.relates_to"];
        relation["event_id"].as_str().filter(|_| relation["rel_type"] == "m.replace").unwrap_or(self.id())
    }
}

pub struct Person {
    pub id: String,
    pub device: String,
    pub client: Client,
    /// Between this client and its homeserver.
    pub wire: Proxy,
    token: String,
    keys: Arc<MemoryStore>,
    timeline: watch::Sender<Vec<Heard>>,
    syncing: AbortOnDropHandle<()>,
}

impl Person {
    pub async fn register(homeserver: &str, name: &str) -> Self {
        Self::sign_in(homeserver, "register", registration(name), Client::builder()).await
    }

    /// With a client that shares keys with, and reads messages from, cross-signed devices only.
    pub async fn register_strict(homeserver: &str, name: &str) -> Self {
        let client = Client::builder()
            .with_room_key_recipient_strategy(CollectStrategy::IdentityBasedStrategy)
            .with_decryption_settings(DecryptionSettings {
                sender_device_trust_requirement: TrustRequirement::CrossSigned,
            });
        let person = Self::sign_in(homeserver, "register", registration(name), client).await;
        person.cross_sign().await;
        person
    }

    /// With a cross-signed client that hands an invitee the keys to the room's history.
    pub async fn register_sharing_history(homeserver: &str, name: &str) -> Self {
        let client = Client::builder().with_enable_share_history_on_invite(true);
        let person = Self::sign_in(homeserver, "register", registration(name), client).await;
        person.cross_sign().await;
        person
    }

    /// Makes a new identity, which signs this device only.
    pub async fn cross_sign(&self) {
        let mut password =
            Password::new(UserIdentifier::Matrix(MatrixUserIdentifier::new(self.id.clone())), PASSWORD.into());
        let encryption = self.client.encryption();
        if let Some(reset) = encryption.reset_cross_signing().await.unwrap() {
            if let CrossSigningResetAuthType::Uiaa(challenge) = reset.auth_type() {
                password.session.clone_from(&challenge.session);
            }
            reset.auth(Some(AuthData::Password(password))).await.unwrap();
        }
        encryption.request_user_identity(self.client.user_id().unwrap()).await.unwrap();
    }

    /// Signs in again, with new keys, on a new device or under the ID of an earlier one.
    pub async fn log_in(homeserver: &str, user: &str, device: Option<&str>) -> Self {
        let identifier = json!({ "type": "m.id.user", "user": user });
        Self::sign_in(
            homeserver,
            "login",
            json!({ "type": "m.login.password", "identifier": identifier, "device_id": device }),
            Client::builder(),
        )
        .await
    }

    async fn sign_in(homeserver: &str, endpoint: &str, mut body: Value, client: ClientBuilder) -> Self {
        body["password"] = PASSWORD.into();
        let response =
            http().post(format!("{homeserver}/_matrix/client/v3/{endpoint}")).json(&body).send().await.unwrap();
        let login: Value = response.error_for_status().unwrap().json().await.unwrap();
        let session = ["user_id", "device_id", "access_token"].map(|key| login[key].as_str().unwrap().to_owned());
        Self::resume(homeserver, session, client).await
    }

    /// `session` is a user ID, a device ID and a token.
    pub async fn with_token(homeserver: &str, session: [String; 3]) -> Self {
        Self::resume(homeserver, session, Client::builder()).await
    }

    async fn resume(homeserver: &str, [id, device, token]: [String; 3], client: ClientBuilder) -> Self {
        let wire = Proxy::to(homeserver).await;
        let keys = Arc::new(MemoryStore::new());
        let stores = StoreConfig::new(CrossProcessLockConfig::SingleProcess).crypto_store(keys.clone());
        let client = client.store_config(stores).homeserver_url(&wire.url).http_client(http()).build().await.unwrap();
        let meta = SessionMeta { user_id: UserId::parse(&id).unwrap(), device_id: device.as_str().into() };
        let tokens = SessionTokens { access_token: token.clone(), refresh_token: None };
        client.restore_session(MatrixSession { meta, tokens }).await.unwrap();
        // The first sync publishes the device's keys.
        client.sync_once(SyncSettings::new().timeout(Duration::ZERO)).await.unwrap();
        let timeline = watch::Sender::default();
        let syncing = AbortOnDropHandle::new(tokio::spawn(sync(client.clone(), timeline.clone())));
        Self { id, device, client, wire, token, keys, timeline, syncing }
    }

    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let request =
            http().request(method, format!("{}/_matrix/client/v3/{path}", self.wire.url)).bearer_auth(&self.token);
        let response = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        let (status, body) = (response.status(), response.json().await.unwrap());
        assert!(status.is_success(), "{path}: {status} {body}");
        body
    }

    /// Makes a public room from `settings`, and does not wait for those whom it invites.
    pub async fn create_room(&self, mut settings: Value) -> String {
        settings["preset"] = "public_chat".into();
        let room = self.call(Method::POST, "createRoom", settings).await["room_id"].as_str().unwrap().to_owned();
        self.sees_member(&room, &self.id, MembershipState::Join).await;
        room
    }

    /// Makes a room, and waits until `ghosts` have joined it.
    pub async fn room_with(&self, ghosts: &[String], encrypted: bool) -> String {
        let state = Vec::from_iter(encrypted.then(|| json!({ "type": "m.room.encryption", "content": megolm() })));
        let room = self.create_room(json!({ "initial_state": state, "invite": ghosts })).await;
        for ghost in ghosts {
            self.sees_member(&room, ghost, MembershipState::Join).await;
        }
        room
    }

    pub async fn invite(&self, room: &str, user: &str) {
        self.call(Method::POST, &format!("rooms/{room}/invite"), json!({ "user_id": user })).await;
    }

    pub async fn join(&self, room: &str) {
        self.call(Method::POST, &format!("join/{room}"), json!({})).await;
        self.sees_member(room, &self.id, MembershipState::Join).await;
    }

    pub async fn leave(&self, room: &str) {
        self.call(Method::POST, &format!("rooms/{room}/leave"), json!({})).await;
    }

    pub async fn log_out(&self) {
        self.syncing.abort();
        self.call(Method::POST, "logout", json!({})).await;
    }

    pub async fn set_state(&self, room: &str, event_type: &str, content: Value) {
        self.call(Method::PUT, &format!("rooms/{room}/state/{event_type}/"), content).await;
    }

    pub async fn redact(&self, room: &str, event: &str) {
        self.call(Method::PUT, &format!("rooms/{room}/redact/{event}/{}", rand::random::<u64>()), json!({})).await;
    }

    pub async fn sees_member(&self, room: &str, user: &str, state: MembershipState) {
        let (room_id, user_id) = (RoomId::parse(room).unwrap(), UserId::parse(user).unwrap());
        eventually(&format!("{user} to be {state} in {room}"), async || {
            let Some(room) = self.client.get_room(&room_id) else { return false };
            room.get_member_no_sync(&user_id).await.unwrap().is_some_and(|member| *member.membership() == state)
        })
        .await;
    }

    pub async fn say(&self, room: &str, text: &str) -> String {
        self.post(room, json!({ "msgtype": "m.text", "body": text })).await
    }

    pub async fn mention(&self, room: &str, ghost: &str, text: &str) -> String {
        self.post(room, mention(ghost, text)).await
    }

    /// Sends a message as a client does: encrypted if the room is.
    pub async fn post(&self, room: &str, content: Value) -> String {
        // As a client does through an outage, under one transaction ID.
        let (room, transaction) = (self.room(room), TransactionId::new());
        let send =
            async || room.send_raw("m.room.message", content.clone()).with_transaction_id(&transaction).await.ok();
        until("the message to be sent", send).await.response.event_id.into()
    }

    /// Sends an event encrypted, even of a type that the client would send in the clear.
    pub async fn send_encrypted(&self, room: &str, event_type: &str, content: Value) -> String {
        let session = self.keys.get_outbound_group_session(&RoomId::parse(room).unwrap()).await.unwrap().unwrap();
        let sealed = session.encrypt(event_type, &Raw::new(&content).unwrap().cast_unchecked()).await;
        self.send_as_is(room, "m.room.encrypted", json!(sealed.content)).await
    }

    /// Sends an event exactly as given.
    pub async fn send_as_is(&self, room: &str, event_type: &str, content: Value) -> String {
        let path = format!("rooms/{room}/send/{event_type}/{}", rand::random::<u64>());
        self.call(Method::PUT, &path, content).await["event_id"].as_str().unwrap().into()
    }

    /// The encrypted form of `content`, which is not sent.
    pub async fn seal(&self, room: &str, content: Value) -> Value {
        let unsent = self.wire.inject("/send/m.room.encrypted", Fault::swallow());
        self.post(room, content).await;
        unsent.caught().await[0].json()
    }

    /// Starts a new session whose key is kept back. `wire.deliver` can send it later.
    pub async fn withhold_keys(&self, room: &str) -> Rule {
        self.room(room).discard_room_key().await.unwrap();
        self.wire.inject("/sendToDevice/m.room.encrypted", Fault::swallow())
    }

    /// Answers a key request as a client that re-shares does, with the key that this one holds, whoever made it.
    pub async fn forward_key(&self, request: &Value, to: &str) {
        let [room, session] = ["room_id", "session_id"].map(|key| request["body"][key].as_str().unwrap());
        let key = self.keys.get_inbound_group_session(room.try_into().unwrap(), session).await.unwrap().unwrap();
        let content = ForwardedRoomKeyContent::try_from(key.export().await).unwrap();
        let (user, device) = (self.client.user_id().unwrap(), self.client.device_id().unwrap());
        let machine = OlmMachine::with_store(user, device, self.keys.clone(), None).await.unwrap();
        let asking = request["requesting_device_id"].as_str().unwrap();
        let target = machine.get_device(to.try_into().unwrap(), asking.into(), None).await.unwrap().unwrap();
        let sealed =
            target.encrypt_event_raw("m.forwarded_room_key", &json!(content), CollectStrategy::AllDevices).await;
        let path = format!("sendToDevice/m.room.encrypted/{}", rand::random::<u64>());
        self.call(Method::PUT, &path, json!({ "messages": { to: { asking: sealed.unwrap() } } })).await;
    }

    /// The event as the homeserver has it.
    pub async fn stored(&self, room: &str, event: &str) -> Value {
        self.call(Method::GET, &format!("rooms/{room}/event/{event}"), Value::Null).await
    }

    /// The event as this client can read it now.
    pub async fn read(&self, room: &str, event: &str) -> Heard {
        Heard::new(room, &self.room(room).event(&EventId::parse(event).unwrap(), None).await.unwrap())
    }

    /// Every message of the room, oldest first: as the homeserver has it, and as this client can read it now.
    pub async fn history(&self, room: &str) -> Vec<(Value, Heard)> {
        let (mut history, mut from) = (Vec::new(), String::new());
        loop {
            let page =
                self.call(Method::GET, &format!("rooms/{room}/messages?dir=f&limit=500{from}"), Value::Null).await;
            for stored in page["chunk"].as_array().unwrap().iter().filter(|event| event.get("state_key").is_none()) {
                let raw = Raw::new(stored).unwrap();
                let read = match self.room(room).decrypt_event(raw.cast_ref_unchecked(), None).await {
                    Ok(read) if stored["type"] == "m.room.encrypted" => read,
                    _ => TimelineEvent::from_plaintext(raw.cast_unchecked()),
                };
                history.push((stored.clone(), Heard::new(room, &read)));
            }
            match page["end"].as_str() {
                Some(end) => from = format!("&from={end}"),
                None => return history,
            }
        }
    }

    /// Whether the client would show the event with no warning: cross-signed, if not yet verified by emoji.
    pub async fn trusts(&self, heard: &Heard) -> bool {
        let event = self.room(&heard.room).event(&EventId::parse(heard.id()).unwrap(), None).await.unwrap();
        event.encryption_info().unwrap().verification_state
            == VerificationState::Unverified(VerificationLevel::UnverifiedIdentity)
    }

    /// Has the client look at the user's devices as they are now.
    pub async fn looks_up(&self, user: &str) {
        self.client.encryption().request_user_identity(&UserId::parse(user).unwrap()).await.unwrap();
    }

    pub async fn devices_of(&self, user: &str) -> Value {
        self.keys_of(user).await["device_keys"][user].take()
    }

    pub async fn master_key_of(&self, user: &str) -> String {
        let keys = self.keys_of(user).await;
        keys["master_keys"][user]["keys"].as_object().unwrap().values().next().unwrap().as_str().unwrap().into()
    }

    async fn keys_of(&self, user: &str) -> Value {
        self.call(Method::POST, "keys/query", json!({ "device_keys": { user: [] } })).await
    }

    pub fn timeline(&self) -> Vec<Heard> {
        self.timeline.borrow().clone()
    }

    /// Waits until this client has all that the homeserver has of the room now.
    pub async fn catches_up(&self, room: &str) {
        let page = self.call(Method::GET, &format!("rooms/{room}/messages?dir=b&limit=1"), Value::Null).await;
        let has_latest = async || self.timeline.borrow().iter().any(|heard| page["chunk"][0]["event_id"] == heard.id());
        eventually("the client to catch up", has_latest).await;
    }

    /// The messages of `sender` so far.
    pub fn heard(&self, room: &str, sender: &str) -> Vec<Heard> {
        let is_message = |heard: &Heard| heard.was_encrypted || heard.event["type"] == "m.room.message";
        self.timeline()
            .into_iter()
            .filter(|heard| heard.room == room && heard.event["sender"] == sender && is_message(heard))
            .collect()
    }

    pub fn times_heard(&self, room: &str, sender: &str, text: &str) -> usize {
        self.heard(room, sender).iter().filter(|heard| heard.text().contains(text)).count()
    }

    pub async fn hears(&self, room: &str, sender: &str, text: &str) -> Heard {
        let find = async || self.heard(room, sender).into_iter().find(|heard| heard.text().contains(text));
        until(&format!("{sender} to say {text:?}"), find).await
    }

    /// Returns the moment that anyone has said something that starts so.
    pub async fn hears_at_once(&self, text: &str) {
        let (mut timeline, is_said) = (self.timeline.subscribe(), |timeline: &Vec<Heard>| {
            timeline.iter().rev().any(|heard| heard.text().starts_with(text))
        });
        timeout(PATIENCE, timeline.wait_for(is_said)).await.unwrap().unwrap();
    }

    pub async fn hears_reply(&self, room: &str, sender: &str, event: &str) -> Heard {
        let find = async || self.heard(room, sender).into_iter().find(|heard| heard.replies_to() == Some(event));
        until(&format!("{sender} to reply to {event}"), find).await
    }

    /// The bytes of the message's file.
    pub async fn download(&self, message: &Heard) -> Vec<u8> {
        let source = serde_json::from_value(message.content().clone()).unwrap();
        let request = MediaRequestParameters { source, format: MediaFormat::File };
        self.client.media().get_media_content(&request, false).await.unwrap()
    }

    pub fn room(&self, room: &str) -> Room {
        self.client.get_room(&RoomId::parse(room).unwrap()).unwrap()
    }
}

fn registration(name: &str) -> Value {
    json!({ "username": name, "auth": { "type": "m.login.dummy" } })
}

pub fn megolm() -> Value {
    json!({ "algorithm": "m.megolm.v1.aes-sha2" })
}

pub fn mention(ghost: &str, text: &str) -> Value {
    json!({ "msgtype": "m.text", "body": text, "m.mentions": { "user_ids": [ghost] } })
}

/// `content`, in the thread of `root`.
pub fn in_thread(root: &str, mut content: Value) -> Value {
    content["m.relates_to"] = json!({ "rel_type": "m.thread", "event_id": root, "is_falling_back": true, "m.in_reply_to": { "event_id": root } });
    content
}

pub fn replying(event: &str, mut content: Value) -> Value {
    content["m.relates_to"] = json!({ "m.in_reply_to": { "event_id": event } });
    content
}

/// An edit that gives `original` the content `new`.
pub fn edit(original: &str, new: Value) -> Value {
    json!({
        "msgtype": "m.text", "body": "* edited", "m.new_content": new,
        "m.relates_to": { "rel_type": "m.replace", "event_id": original },
    })
}

async fn sync(client: Client, timeline: watch::Sender<Vec<Heard>>) {
    let filter = serde_json::from_value(json!({ "room": { "timeline": { "limit": 200 } } })).unwrap();
    let settings = SyncSettings::new()
        .filter(matrix_sdk::ruma::api::client::sync::sync_events::v3::Filter::FilterDefinition(filter));
    loop {
        let Ok(synced) = client.sync_once(settings.clone()).await else {
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        for (room, news) in synced.rooms.joined {
            timeline.send_modify(|timeline| {
                timeline.extend(news.timeline.events.iter().map(|event| Heard::new(room.as_str(), event)))
            });
        }
    }
}
