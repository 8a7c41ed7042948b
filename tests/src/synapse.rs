//! A stock Synapse on loopback and SQLite, which talks to no other server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;

use crate::{process::Process, python::Python};

pub const SERVER_NAME: &str = "localhost";

pub struct Synapse {
    pub url: String,
    pub folder: PathBuf,
    pub process: Process,
}

impl Synapse {
    pub async fn start(python: &Python, parent: &Path, port: u16, registrations: &[PathBuf]) -> Self {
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
        fs::write(folder.join("homeserver.yaml"), settings.to_string()).unwrap();
        fs::write(folder.join("logging.json"), json!({ "version": 1, "root": { "level": "WARNING" } }).to_string())
            .unwrap();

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
