//! The command line.

mod agent;
mod init;
mod up;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};
use sotto_common::{layout::Layout, settings::Setting};

use crate::{clock, config::Config, context::Context, service};

/// Lets people in encrypted Matrix rooms @mention A2A agents.
#[derive(Parser)]
#[command(name = "sotto", version)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make an installation: its settings, its ledger, and the registration for the homeserver
    Init(Box<init::Init>),
    /// Add, list or remove agents
    #[command(subcommand)]
    Agent(agent::Action),
    /// Run the appservice and the sidecar, and restart either if it dies
    Up(Dir),
    /// Run the appservice alone
    Serve {
        #[command(flatten)]
        dir: Dir,
        /// Also stop when standard input closes
        #[arg(long, hide = true)]
        supervised: bool,
    },
    /// Run this after restoring the ledger from a backup and before starting, so that nothing runs twice
    Restored(Dir),
}

#[derive(Args)]
struct Dir {
    /// The installation's folder
    #[arg(long)]
    dir: PathBuf,
}

impl Dir {
    fn layout(&self) -> Layout {
        Layout(self.dir.clone())
    }
}

impl Command {
    /// Runs the command to its end.
    pub async fn run(self) -> Result<()> {
        match self.action {
            Action::Init(init) => init.run().await,
            Action::Agent(action) => action.run().await,
            Action::Up(dir) => up::run(&dir.layout()).await,
            Action::Serve { dir, supervised } => service::serve(dir.layout(), supervised).await,
            Action::Restored(dir) => restored(&dir.layout()).await,
        }
    }
}

async fn restored(layout: &Layout) -> Result<()> {
    let ledger = Context::new(Config::load(layout)?).await?.ledger;
    anyhow::ensure!(ledger.is_alone(), "another sotto is using this ledger; stop every replica first");
    let uncertain = ledger.set_restore_floor(clock::now()).await?;
    ledger.close().await;
    println!("Nothing sent before now will start. Jobs that may have run since the backup: {uncertain}.");
    Ok(())
}

/// An argument is checked exactly as the setting that it becomes.
fn setting<T: Setting>(text: &str) -> Result<T, String> {
    T::parse(text)
}
