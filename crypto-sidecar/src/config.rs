//! `sotto-crypto.toml`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use sotto_common::{
    layout::{Layout, SIDECAR_SOCKET},
    settings::{Setting, SettingsFile, SharedSettings},
    sql::Location,
};

use crate::store;

/// Which of a person's devices may invoke an agent and read its answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceTrust {
    /// Cross-signed ones if the person has ever had an identity, and otherwise any.
    Auto,
    CrossSigned,
    Any,
}

impl Setting for DeviceTrust {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "cross-signed" => Ok(Self::CrossSigned),
            "any" => Ok(Self::Any),
            _ => Err("expected auto, cross-signed or any".into()),
        }
    }
}

pub struct Config {
    pub shared: SharedSettings,
    pub key_store: Location,
    pub socket: PathBuf,
    /// If set, it takes the place of the socket.
    pub grpc_listen: Option<SocketAddr>,
    pub idle_sync_interval: Duration,
    pub device_trust: DeviceTrust,
    pub key_backup: bool,
}

impl Config {
    pub fn load(layout: &Layout) -> anyhow::Result<Self> {
        anyhow::ensure!(
            layout.crypto_settings().exists(),
            "{} is missing. `sotto init` writes it. If the folder was lost, write it again with `homeserver`, `server_name`, \
             `ghost_prefix` and `as_token` as they are in sotto.toml, and run `sotto-crypto recover`",
            layout.crypto_settings().display()
        );
        SettingsFile::open(&layout.crypto_settings())?.read(|top| {
            let shared = SharedSettings::read(top);
            Some(Self {
                key_store: top.or("key_store_url", store::embedded(&layout.crypto())),
                socket: layout.crypto().join(top.or("socket", PathBuf::from(SIDECAR_SOCKET))),
                grpc_listen: top.optional("grpc_listen"),
                idle_sync_interval: top.or("idle_sync_interval", Duration::from_mins(10)),
                device_trust: top.or("device_trust", DeviceTrust::Auto),
                key_backup: top.or("key_backup", true),
                shared: shared?,
            })
        })
    }
}
