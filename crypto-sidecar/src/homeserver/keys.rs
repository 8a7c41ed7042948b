//! The key endpoints, in the types that the Olm machine asks and answers in.

use std::collections::BTreeMap;

use http::Method;
use matrix_sdk_crypto::types::requests::{ToDeviceRequest, UploadSigningKeysRequest};
use ruma::{
    DeviceId, OneTimeKeyAlgorithm, UserId,
    api::{
        IncomingResponse,
        client::keys::{
            claim_keys::v3 as claim, get_keys::v3 as query, upload_keys::v3 as upload,
            upload_signatures::v3 as signatures,
        },
    },
    serde::Raw,
    to_device::DeviceIdOrAllDevices,
};
use serde_json::{Value, json};
use sotto_common::homeserver::{Error, bytes};

use super::{CLIENT, Homeserver};

/// How long the homeserver may wait for another one.
const FEDERATION_TIMEOUT_MS: u32 = 5_000;

impl Homeserver {
    pub async fn upload_keys(&self, keys: &upload::Request) -> Result<upload::Response, Error> {
        let mut body = json!({ "one_time_keys": keys.one_time_keys, "fallback_keys": keys.fallback_keys });
        if let Some(device_keys) = &keys.device_keys {
            body["device_keys"] = json!(device_keys);
        }
        self.post(&["keys", "upload"], &body).await
    }

    /// The appservice's token needs no interactive authentication for this, and replaces whatever is there.
    pub async fn upload_identity(&self, keys: &UploadSigningKeysRequest) -> Result<(), Error> {
        let named = [
            ("master_key", &keys.master_key),
            ("self_signing_key", &keys.self_signing_key),
            ("user_signing_key", &keys.user_signing_key),
        ];
        let body: BTreeMap<_, _> = named.into_iter().filter(|(_, key)| key.is_some()).collect();
        bytes(self.request(Method::POST, CLIENT, &["keys", "device_signing", "upload"]).json(&body)).await.map(drop)
    }

    pub async fn upload_signatures(&self, signed: &signatures::Request) -> Result<signatures::Response, Error> {
        self.post(&["keys", "signatures", "upload"], &json!(signed.signed_keys)).await
    }

    pub async fn claim_key(&self, user: &UserId, device: &DeviceId) -> Result<claim::Response, Error> {
        let wanted = [(device.to_owned(), OneTimeKeyAlgorithm::SignedCurve25519)];
        self.claim_keys(&claim::Request::new([(user.to_owned(), wanted.into())].into())).await
    }

    pub async fn query_keys(&self, users: &[&UserId]) -> Result<query::Response, Error> {
        let all_devices: BTreeMap<_, [(); 0]> = users.iter().map(|user| (user, [])).collect();
        self.post(&["keys", "query"], &json!({ "device_keys": all_devices, "timeout": FEDERATION_TIMEOUT_MS })).await
    }

    pub async fn claim_keys(&self, wanted: &claim::Request) -> Result<claim::Response, Error> {
        let body = json!({ "one_time_keys": wanted.one_time_keys, "timeout": FEDERATION_TIMEOUT_MS });
        self.post(&["keys", "claim"], &body).await
    }

    pub async fn send_to_device(&self, messages: &ToDeviceRequest) -> Result<(), Error> {
        let path = ["sendToDevice", &messages.event_type.to_string(), messages.txn_id.as_str()];
        bytes(self.request(Method::PUT, CLIENT, &path).json(&json!({ "messages": messages.messages }))).await.map(drop)
    }

    /// Sends one unencrypted to-device event.
    pub async fn send_plain(
        &self,
        user: &UserId,
        device: DeviceIdOrAllDevices,
        event_type: &str,
        content: &Value,
    ) -> Result<(), Error> {
        let content = Raw::new(content).map_err(|_| Error::Malformed)?.cast_unchecked();
        self.send_to_device(&ToDeviceRequest::new(user, device, event_type, content)).await
    }

    async fn post<R: IncomingResponse>(&self, path: &[&str], body: &Value) -> Result<R, Error> {
        let body = bytes(self.request(Method::POST, CLIENT, path).json(body)).await?;
        R::try_from_http_response(http::Response::new(body)).map_err(|_| Error::Malformed)
    }
}
