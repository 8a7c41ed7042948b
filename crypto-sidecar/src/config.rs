//! `sotto-crypto.toml`.

use std::{path::PathBuf, time::Duration};

use sotto_common::{
    layout::{Layout, SIDECAR_SOCKET},
    settings::{SettingsFile, SharedSettings},
};

pub struct Config {
    pub shared: SharedSettings,
    pub socket: PathBuf,
    pub idle_sync_interval: Duration,
}

impl Config {
    pub fn load(layout: &Layout) -> anyhow::Result<Self> {
        SettingsFile::open(&layout.crypto_settings())?.read(|top| {
            let shared = SharedSettings::read(top);
            let socket = layout.crypto().join(top.or("socket", PathBuf::from(SIDECAR_SOCKET)));
            let idle_sync_interval = top.or("idle_sync_interval", Duration::from_secs(600));
            Some(Self { shared: shared?, socket, idle_sync_interval })
        })
    }
}
