//! `sotto up`: runs the two processes, and restarts one that dies.
//!
//! Each child stops when its standard input closes, so none outlives this process, however it ends.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail};
use sotto_common::{backoff::Backoff, layout::Layout, process};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::config::Config;

/// A child that ran for this long was healthy, and its backoff starts again.
const STEADY_AFTER: Duration = Duration::from_secs(10);

pub async fn run(layout: &Layout) -> Result<()> {
    let stop = process::stop_requested(false)?;
    let config = Config::load(layout)?;
    process::start_logging(config.shared.log_level);
    let sotto = std::env::current_exe()?;
    let (stop_appservice, stop_sidecar) = (CancellationToken::new(), CancellationToken::new());

    // The sidecar stops last, because the appservice needs it to drain.
    let appservice = async {
        let _then = stop_sidecar.drop_guard_ref();
        supervise(&sotto, layout, &stop_appservice).await
    };
    let sidecar = async {
        if config.sidecars.is_empty() {
            return Ok(());
        }
        let _then = stop_appservice.drop_guard_ref();
        supervise(&sotto.with_file_name("sotto-crypto"), layout, &stop_sidecar).await
    };
    let signals = async {
        stop_appservice.run_until_cancelled(stop).await;
        stop_appservice.cancel();
    };
    let signals = stop_sidecar.run_until_cancelled(signals);
    let (appservice, sidecar, _) = tokio::join!(appservice, sidecar, signals);
    sidecar.and(appservice)
}

async fn supervise(program: &Path, layout: &Layout, stop: &CancellationToken) -> Result<()> {
    let (name, mut restarts) = (program.display(), 0);
    for life in 0u64.. {
        let mut command = Command::new(program);
        // In its own process group, so that Ctrl-C reaches it only through this process, in order.
        command.args(["serve", "--supervised", "--dir"]).arg(&layout.0).stdin(Stdio::piped()).process_group(0);
        let mut child =
            command.spawn().with_context(|| format!("cannot start {name}; install both programs in one folder"))?;
        let (tether, started) = (child.stdin.take(), Instant::now());
        let Some(status) = stop.run_until_cancelled(child.wait()).await.transpose()? else {
            drop(tether);
            child.wait().await?;
            break;
        };
        if started.elapsed() > STEADY_AFTER {
            restarts = 0;
        } else if life == 0 && status.code().is_some_and(|code| code != 0) {
            bail!("{name} could not start; its message is above");
        }
        tracing::warn!("{name} ended ({status}); restarting it");
        if stop.run_until_cancelled(sleep(Backoff::RECONNECT.delay(restarts))).await.is_none() {
            break;
        }
        restarts += 1;
    }
    Ok(())
}
