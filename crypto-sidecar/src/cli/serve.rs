//! `sotto-crypto serve`.

use std::{env, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};

use sotto_common::{files, layout::Layout, link, listen, process, sandbox::Sandbox, trace};
use tokio::time::{sleep, timeout};

use crate::{
    config::Config,
    ghost::Surroundings,
    homeserver::Roster,
    service::{self, Listener, admin::Door},
    store::{KeyStore, RecoveryKey},
};

/// For name lookups, certificates and the libraries behind them.
const SYSTEM_FOLDERS: [&str; 8] =
    ["/etc", "/usr", "/lib", "/lib64", "/nix/store", "/run/systemd/resolve", "/run/NetworkManager", "/dev/urandom"];
/// Either process may start before the homeserver. A ghost then finds a lost store out for itself.
const ROSTER_TIMEOUT: Duration = Duration::from_secs(2);
const REMIND_EVERY: Duration = Duration::from_hours(1);

pub async fn run(layout: &Layout, supervised: bool) -> Result<()> {
    let (config, folder) = (Config::load(layout)?, layout.crypto());
    process::start_logging(config.shared.log_level);

    let tls = config.grpc_listen.map(|address| link::server(&folder).map(|tls| (address, tls))).transpose()?;
    let sockets = if tls.is_some() { &folder } else { config.socket.parent().context("`socket` names no file")? };
    files::create_private_dir(sockets)?;
    let certificates = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let readable: Vec<_> = SYSTEM_FOLDERS.into_iter().map(PathBuf::from).chain(certificates).collect();
    Sandbox { readable: &readable, hidden: &layout.0, writable: &[&folder, sockets] }.enter();

    let stop = process::stop_requested(supervised)?;
    let _traces = trace::start("sotto-crypto", config.shared.otlp_endpoint.as_ref())?;
    let (store, transport) = (KeyStore::open(&folder, &config.key_store).await?, config.shared.transport()?);
    if store.is_empty().await?
        && let Ok(Ok(ghosts)) = timeout(ROSTER_TIMEOUT, Roster::new(&transport).ghosts()).await
    {
        ensure!(
            ghosts.is_empty(),
            "the key store is gone or empty, and the homeserver knows {} of its ghosts. Put it back, or run `sotto-crypto recover` \
             with the recovery key. With neither, the last resort is `sotto-crypto reset` for each ghost",
            ghosts.len(),
        );
    }
    let recovery_key = RecoveryKey::load_or_create(&folder)?;
    store.agree_on(&recovery_key).await?;
    tokio::spawn(remind_to_fetch(recovery_key.name(), folder.clone()));
    let admin = Door::open(&folder)?;
    let listener = match tls {
        Some((address, tls)) => Listener::Tls(listen::on_tcp(address, "grpc_listen").await?, Box::new(tls)),
        None => Listener::Socket(listen::on_socket(&config.socket)?),
    };
    let metrics = match config.metrics_listen {
        Some(address) => Some(listen::on_tcp(address, "crypto_metrics_listen").await?),
        None => None,
    };
    tracing::info!("the sidecar is listening");
    service::serve(listener, admin, metrics, Arc::new(Surroundings::new(config, store, recovery_key, transport)), stop)
        .await
}

async fn remind_to_fetch(key_name: String, folder: PathBuf) {
    while !RecoveryKey::was_fetched(&key_name, &folder) {
        tracing::warn!(
            "the recovery key has not been fetched; run `sotto-crypto recovery-key` and keep it away from this machine"
        );
        sleep(REMIND_EVERY).await;
    }
}
