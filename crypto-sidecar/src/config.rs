//! `sotto-crypto.toml`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use sotto_common::{
    choice_setting,
    layout::{Layout, SIDECAR_SOCKET},
    settings::{Format, Section, SettingsFile, SharedSettings, Snapshot},
    sql::Location,
};
use strum::{EnumString, IntoStaticStr, VariantNames};

use crate::store;

/// Which of a person's devices may invoke an agent and read its answers.
#[derive(Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum DeviceTrust {
    /// Cross-signed ones if the person has ever had an identity, and otherwise any.
    Auto,
    CrossSigned,
    Any,
}

choice_setting!(DeviceTrust);

pub struct Config {
    pub shared: SharedSettings,
    pub key_store: Location,
    pub socket: PathBuf,
    pub grpc_listen: Option<SocketAddr>,
    pub metrics_listen: Option<SocketAddr>,
    pub idle_sync_interval: Duration,
    pub device_trust: DeviceTrust,
    pub key_backup: bool,
    layout: Layout,
    snapshot: Snapshot,
}

impl Config {
    pub fn load(layout: &Layout) -> Result<Self> {
        ensure!(
            !matches!(layout.crypto_settings().try_exists(), Ok(false)),
            "{} is missing. `sotto init` writes it. If the folder was lost, write it again with `homeserver`, `server_name`, \
            `ghost_prefix` and `as_token` as they are in sotto.toml, and run `sotto-crypto recover`",
            layout.crypto_settings().display()
        );
        SettingsFile::open(&layout.crypto_settings())?.read(|top| Self::read(layout, top))
    }

    /// The settings that have been changed since these were read.
    pub fn changed_keys(&self) -> Result<Vec<String>> {
        Ok(self.snapshot.differences(&Self::load(&self.layout)?.snapshot))
    }

    pub fn describe(format: Format) -> Result<String> {
        SettingsFile::describe("sotto-crypto.toml", format, |top| Self::read(&Layout(PathBuf::new()), top))
    }

    /// No key has the name of one that means something else to the appservice, since both may get the same variables.
    fn read(layout: &Layout, top: &mut Section) -> Option<Self> {
        let shared = SharedSettings::read(top);
        Some(Self {
            key_store: top.or(
                "key_store_url",
                store::embedded(&layout.crypto()),
                "A `postgres://` URL for the key store. Without it the keys are in SQLite.",
            ),
            socket: layout.crypto().join(top.or(
                "socket",
                PathBuf::from(SIDECAR_SOCKET),
                "Where the appservice reaches it.",
            )),
            grpc_listen: top.optional("grpc_listen", "Listen here with mutual TLS, instead of on `socket`."),
            metrics_listen: top
                .optional("crypto_metrics_listen", "Where the sidecar's own metrics are served. By default, nowhere."),
            idle_sync_interval: top.or(
                "idle_sync_interval",
                Duration::from_mins(10),
                "The mean pause between a ghost's background syncs, which refill its one-time keys and look for drift.",
            ),
            device_trust: top.or(
                "device_trust",
                DeviceTrust::Auto,
                "Which devices may invoke agents and read their answers.",
            ),
            key_backup: top.or(
                "key_backup",
                true,
                "Keep room keys in the homeserver's backup. Identities are kept there either way.",
            ),
            layout: layout.clone(),
            snapshot: top.snapshot(),
            shared: shared?,
        })
    }
}
