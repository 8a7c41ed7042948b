//! A stock Synapse on loopback and SQLite. It talks to no other server, unless it is given one on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::{process::Process, python::Python};

pub const SERVER_NAME: &str = "localhost";

/// The TLS ports of a server and of the one peer that it may talk to.
#[derive(Clone, Copy)]
pub struct Federation {
    pub own_port: u16,
    pub peer_port: u16,
}

impl Federation {
    pub fn name(port: u16) -> String {
        format!("{SERVER_NAME}:{port}")
    }
}

pub struct Synapse {
    pub url: String,
    pub folder: PathBuf,
    pub process: Process,
}

impl Synapse {
    pub async fn start(python: &Python, parent: &Path, port: u16, registrations: &[PathBuf]) -> Self {
        Self::start_with(python, parent, port, registrations, None, Value::Null).await
    }

    pub async fn start_with(
        python: &Python,
        parent: &Path,
        port: u16,
        registrations: &[PathBuf],
        federation: Option<Federation>,
        more_settings: Value,
    ) -> Self {
        let folder = parent.join("synapse");
        fs::create_dir_all(&folder).unwrap();
        let unlimited = json!({ "per_second": 10_000, "burst_count": 10_000 });
        let mut settings = json!({
            "server_name": SERVER_NAME,
            "listeners": [{
                "type": "http", "port": port, "bind_addresses": ["127.0.0.1"], "resources": [{ "names": ["client", "media"] }],
            }],
            "database": { "name": "sqlite3", "args": { "database": "homeserver.db" } },
            "app_service_config_files": registrations,
            "signing_key": format!("ed25519 a_local {}", "B".repeat(43)),
            "macaroon_secret_key": format!("{:x}", rand::random::<u128>()),
            "media_store_path": "media",
            "log_config": "logging.json",
            "trusted_key_servers": [],
            "federation_domain_whitelist": [],
            "report_stats": false,
            "presence": { "enabled": false },
            "enable_registration": true,
            "enable_registration_without_verification": true,
            "bcrypt_rounds": 4,
            "max_event_delay_duration": "1h",
            "rc_joins": { "local": unlimited },
            "rc_login": { "address": unlimited, "account": unlimited },
            "rc_invites": { "per_room": unlimited, "per_user": unlimited, "per_issuer": unlimited },
        });
        for limit in ["rc_message", "rc_registration", "rc_room_creation", "rc_joins_per_room", "rc_key_requests"] {
            settings[limit] = unlimited.clone();
        }
        if let Some(Federation { own_port, peer_port }) = federation {
            python.run("certificate", &folder);
            let federating = json!({
                "server_name": Federation::name(own_port),
                "tls_certificate_path": "server.pem",
                "tls_private_key_path": "server.pem",
                "federation_verify_certificates": false,
                "federation_domain_whitelist": [Federation::name(own_port), Federation::name(peer_port)],
                "ip_range_whitelist": ["127.0.0.1"],
                "federation": { "destination_min_retry_interval": "1s", "destination_retry_multiplier": 1 },
            });
            settings.as_object_mut().unwrap().extend(federating.as_object().unwrap().clone());
            let resources = json!([{ "names": ["federation"] }]);
            let listener = json!({ "type": "http", "tls": true, "port": own_port, "bind_addresses": ["127.0.0.1"], "resources": resources });
            settings["listeners"].as_array_mut().unwrap().push(listener);
        }
        settings.as_object_mut().unwrap().extend(more_settings.as_object().cloned().unwrap_or_default());
        fs::write(folder.join("homeserver.yaml"), settings.to_string()).unwrap();
        let handlers = json!({ "console": { "class": "logging.StreamHandler" } });
        let logging = json!({ "version": 1, "handlers": handlers, "root": { "level": "WARNING", "handlers": ["console"] }, "disable_existing_loggers": false });
        fs::write(folder.join("logging.json"), logging.to_string()).unwrap();

        let mut command = python.module("synapse.app.homeserver");
        command.args(["--config-path", "homeserver.yaml"]).current_dir(&folder);
        let process = Process::new(command, &parent.join("synapse.log"));
        let mut synapse = Self { url: format!("http://127.0.0.1:{port}"), folder, process };
        synapse.restart().await;
        synapse
    }

    pub async fn restart(&mut self) {
        self.process.kill();
        self.process.start();
        self.process.serving(&format!("{}/_matrix/client/versions", self.url)).await;
    }
}
