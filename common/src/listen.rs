//! Listening sockets, with errors that say which.

use std::{
    fs::{self, Permissions},
    io::ErrorKind,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use tokio::net::{TcpListener, UnixListener};

use crate::files::create_private_dir;

/// Listens at the address that `setting` gives.
pub async fn on_tcp(address: SocketAddr, setting: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (the setting `{setting}`)"))
}

/// Listens at `path`, for the owner and the group. The caller holds the lock that makes an old socket stale.
pub fn on_socket(path: &Path) -> Result<UnixListener> {
    let bind = || -> Result<UnixListener> {
        create_private_dir(path.parent().context("the path has no folder")?)?;
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}
