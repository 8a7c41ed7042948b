//! A bare `OlmMachine` as a cross-signed user of the stand-in.

use std::{collections::BTreeMap, sync::Arc};

use axum::http::{Method, Response};
use matrix_sdk::ruma::{
    RoomId, TransactionId, UserId,
    api::{
        IncomingResponse,
        client::{keys, to_device::send_event_to_device},
    },
    serde::Raw,
};
use matrix_sdk_crypto::{DecryptionSettings, EncryptionSettings, EncryptionSyncChanges, OlmMachine, TrustRequirement};
use serde_json::{Value, json};

use crate::stand_in::StandIn;

const OPEN_ALL: DecryptionSettings =
    DecryptionSettings { sender_device_trust_requirement: TrustRequirement::Untrusted };

pub struct Sender {
    pub id: String,
    machine: OlmMachine,
    server: Arc<StandIn>,
}

impl Sender {
    pub async fn new(server: &Arc<StandIn>, name: &str) -> Self {
        let id = format!("@{name}:localhost");
        let sender = Self {
            machine: OlmMachine::new(id.as_str().try_into().unwrap(), "DEVICE".into()).await,
            id,
            server: server.clone(),
        };
        let (request, keys) = sender.machine.upload_device_keys().await.unwrap().unwrap();
        let uploaded: keys::upload_keys::v3::Response = sender
            .call(&["keys", "upload"], json!({ "device_keys": keys.device_keys, "one_time_keys": keys.one_time_keys }));
        sender.machine.mark_request_as_sent(&request, &uploaded).await.unwrap();
        let identity = sender.machine.bootstrap_cross_signing(false).await.unwrap();
        let keys = identity.upload_signing_keys_req;
        sender.post(&["keys", "device_signing", ""], json!({ "master_key": keys.master_key, "self_signing_key": keys.self_signing_key, "user_signing_key": keys.user_signing_key }));
        sender.post(&["keys", "signatures", ""], json!(identity.upload_signatures_req.signed_keys));
        sender.meet(&sender.id).await;
        sender
    }

    pub fn post(&self, path: &[&str], body: Value) -> Value {
        self.server.handle(&Method::POST, path, &self.id, &Default::default(), body).unwrap()
    }

    fn call<R: IncomingResponse>(&self, path: &[&str], body: Value) -> R {
        R::try_from_http_response(Response::new(self.post(path, body).to_string())).ok().unwrap()
    }

    /// Learns the user's devices.
    pub async fn meet(&self, user: &str) {
        let found: keys::get_keys::v3::Response = self.call(&["keys", "query"], json!({ "device_keys": { user: [] } }));
        self.machine.mark_request_as_sent(&TransactionId::new(), &found).await.unwrap();
    }

    /// Starts a session in the room, and returns the requests that would give its key to `readers`.
    pub async fn new_session(&self, room: &str, readers: &[&str]) -> Vec<Value> {
        for reader in readers {
            self.meet(reader).await;
        }
        let (room, readers) =
            (RoomId::parse(room).unwrap(), || readers.iter().map(|reader| <&UserId>::try_from(*reader).unwrap()));
        if let Some((request, wanted)) = self.machine.get_missing_sessions(readers()).await.unwrap() {
            let claimed: keys::claim_keys::v3::Response =
                self.call(&["keys", "claim"], json!({ "one_time_keys": wanted.one_time_keys }));
            self.machine.mark_request_as_sent(&request, &claimed).await.unwrap();
        }
        self.machine.discard_room_key(&room).await.unwrap();
        let (settings, mut requests) =
            (EncryptionSettings { rotation_period_msgs: 10_000, ..Default::default() }, Vec::new());
        for share in self.machine.share_room_key(&room, readers(), settings).await.unwrap() {
            self.machine.mark_request_as_sent(&share.txn_id, &send_event_to_device::v3::Response::new()).await.unwrap();
            requests.push(json!({ "messages": share.messages }));
        }
        requests
    }

    pub fn deliver(&self, keys: Vec<Value>) {
        keys.into_iter().for_each(|key| drop(self.post(&["sendToDevice", "m.room.encrypted", ""], key)));
    }

    /// The whole event.
    pub async fn seal(&self, room: &str, content: Value) -> Value {
        let content = Raw::new(&content).unwrap();
        let sealed = self
            .machine
            .encrypt_room_event_raw(room.try_into().unwrap(), "m.room.message", content.cast_ref_unchecked())
            .await
            .unwrap();
        renewed(&json!({ "type": "m.room.encrypted", "room_id": room, "sender": self.id, "content": sealed.content }))
    }

    pub async fn take_keys(&self) {
        let events = self.post(&["", "sync"], json!({}))["extensions"]["to_device"]["events"].take();
        let changes = EncryptionSyncChanges {
            to_device_events: serde_json::from_value(events).unwrap(),
            changed_devices: &Default::default(),
            one_time_keys_counts: &BTreeMap::new(),
            unused_fallback_keys: None,
            next_batch_token: None,
        };
        self.machine.receive_sync_changes(changes, &OPEN_ALL).await.unwrap();
    }

    pub async fn open(&self, room: &str, event: &Raw<Value>) {
        self.machine.decrypt_room_event(event.cast_ref_unchecked(), room.try_into().unwrap(), &OPEN_ALL).await.unwrap();
    }
}

/// The same ciphertext as a new event. For small talk, which is no replay, that costs Sotto the same.
pub fn renewed(event: &Value) -> Value {
    let mut event = event.clone();
    event["event_id"] = format!("${:032x}", rand::random::<u128>()).into();
    event["origin_server_ts"] = json!(matrix_sdk::ruma::MilliSecondsSinceUnixEpoch::now());
    event
}
