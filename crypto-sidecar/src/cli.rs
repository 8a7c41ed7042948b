//! The command line.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ruma::UserId;
use sotto_common::{files, homeserver::Transport, layout::Layout, process};

use crate::{
    config::Config,
    ghost::{self, Surroundings},
    service,
    store::KeyStore,
};

/// Sotto's crypto sidecar: it owns the ghosts' devices and keys.
#[derive(Parser)]
#[command(name = "sotto-crypto", version)]
pub enum Command {
    /// Run the sidecar
    Serve {
        /// The folder that `sotto init` made
        #[arg(long)]
        dir: PathBuf,
        /// Also stop when standard input closes
        #[arg(long, hide = true)]
        supervised: bool,
    },
    /// Delete a ghost's keys and devices, so that it starts anew. The sidecar must be stopped
    Reset {
        /// The ghost's user ID, like @agent-helper:example.org
        ghost: String,
        /// The folder that `sotto init` made
        #[arg(long)]
        dir: PathBuf,
        /// Confirm that the ghost may lose the keys to everything said so far
        #[arg(long, required = true)]
        discard_keys: bool,
    },
}

impl Command {
    /// Runs the command to its end.
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Serve { dir, supervised } => serve(&Layout(dir), supervised).await,
            Self::Reset { ghost, dir, .. } => reset(&Layout(dir), &ghost).await,
        }
    }
}

async fn serve(layout: &Layout, supervised: bool) -> Result<()> {
    let stop = process::stop_requested(supervised)?;
    let config = Config::load(layout)?;
    process::start_logging(config.shared.log_level);
    let surroundings = Arc::new(surroundings(layout, &config).await?);
    let listener = files::listen(&config.socket)?;
    tracing::info!(socket = %config.socket.display(), "the sidecar is listening");
    service::serve(listener, surroundings, stop).await
}

async fn reset(layout: &Layout, ghost: &str) -> Result<()> {
    let config = Config::load(layout)?;
    let user = UserId::parse(ghost).context("name the ghost by its full user ID")?;
    ensure!(config.shared.namespace.contains(ghost), "{ghost} is not a ghost of this installation");
    ghost::reset(&surroundings(layout, &config).await?, &user).await?;
    println!("{ghost} has no device now. It gets a new one when the sidecar starts.");
    Ok(())
}

async fn surroundings(layout: &Layout, config: &Config) -> Result<Surroundings> {
    Ok(Surroundings::new(
        KeyStore::open(&layout.crypto()).await?,
        Transport::new(config.shared.homeserver.clone(), &config.shared.as_token)?,
        config.shared.namespace.clone(),
        config.idle_sync_interval,
    ))
}
