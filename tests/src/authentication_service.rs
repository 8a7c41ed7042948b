//! Stands in for the Matrix Authentication Service, so that Synapse runs in that mode and people can still sign in.

use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{http, person::Person, synapse::SERVER_NAME};

const SECRET: &str = "only-on-loopback";
const DEVICE: &str = "CLIENT";

/// It takes any token for the user of that name.
pub struct AuthenticationService {
    url: String,
    _server: AbortOnDropHandle<()>,
}

impl AuthenticationService {
    pub async fn start() -> Self {
        let introspect = async |form: String| {
            let name = form.split('&').find_map(|field| field.strip_prefix("token=")).unwrap();
            Json(json!({ "active": true, "scope": "urn:matrix:client:api:*", "username": name, "device_id": DEVICE }))
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let router = Router::new().route("/oauth2/introspect", post(introspect));
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, _server: AbortOnDropHandle::new(server) }
    }

    pub fn synapse_settings(&self) -> Value {
        json!({
            "matrix_authentication_service": { "enabled": true, "endpoint": self.url, "secret": SECRET },
            "enable_registration": false, "password_config": { "enabled": false },
        })
    }

    pub async fn person(&self, homeserver: &str, name: &str) -> Person {
        for endpoint in ["provision_user", "upsert_device", "allow_cross_signing_reset"] {
            let request = http().post(format!("{homeserver}/_synapse/mas/{endpoint}")).bearer_auth(SECRET);
            let response = request.json(&json!({ "localpart": name, "device_id": DEVICE })).send().await;
            response.unwrap().error_for_status().unwrap();
        }
        Person::with_token(homeserver, [format!("@{name}:{SERVER_NAME}"), DEVICE.into(), name.into()]).await
    }
}
