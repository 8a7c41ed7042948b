//! Listening sockets, and the HTTP server on them.

use std::{
    fs::{self, Permissions},
    io::ErrorKind,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::CancellationToken;

use crate::files::create_private_dir;

/// How long a connection may go without a complete request header.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves HTTP until `stop`, and then finishes the requests under way. Unlike `axum::serve`, it closes idle connections.
pub async fn serve(mut listener: impl Listener, router: Router, stop: CancellationToken) {
    let connections = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    while let Some((stream, _)) = stop.run_until_cancelled(listener.accept()).await {
        let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(connections.watch(connection));
    }
    drop(listener);
    connections.shutdown().await;
}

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
