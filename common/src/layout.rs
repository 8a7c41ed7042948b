//! Where an installation keeps its files.

use std::path::PathBuf;

use crate::key_file::KeyFile;

/// The sidecar's socket, relative to either process's folder.
pub const SIDECAR_SOCKET: &str = "../run/crypto.sock";

/// The folder that `--dir` names.
#[derive(Clone, Debug)]
pub struct Layout(pub PathBuf);

impl Layout {
    /// The file that the homeserver is given.
    pub fn registration(&self) -> PathBuf {
        self.0.join("registration.yaml")
    }

    /// The appservice's folder.
    pub fn app(&self) -> PathBuf {
        self.0.join("app")
    }

    /// The appservice's settings.
    pub fn app_settings(&self) -> PathBuf {
        self.app().join("sotto.toml")
    }

    /// The key of the ledger's content.
    pub fn ledger_key(&self) -> KeyFile {
        KeyFile(self.app().join("ledger.key"))
    }

    /// Where commands reach the running appservice.
    pub fn admin_socket(&self) -> PathBuf {
        self.app().join("admin.sock")
    }

    /// The sidecar's folder.
    pub fn crypto(&self) -> PathBuf {
        self.0.join("crypto")
    }

    /// The sidecar's settings.
    pub fn crypto_settings(&self) -> PathBuf {
        self.crypto().join("sotto-crypto.toml")
    }
}
