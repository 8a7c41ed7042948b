//! The command line.

mod agent;
mod certificates;
mod init;
mod ledger;
mod up;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};
use sotto_common::{layout::Layout, settings::Setting};

use crate::service;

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
    /// Write a consistent copy of the SQLite ledger. The appservice may be running
    Backup {
        /// The new file
        file: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Put a backup in place of the SQLite ledger, so that nothing runs twice. The appservice must be stopped
    Restore {
        /// What `backup` wrote
        file: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Run this after restoring the ledger in any other way and before starting, so that nothing runs twice
    Restored(Dir),
    /// Make, or replace, the certificates for mutual TLS between appservices and sidecars
    Certificates(Dir),
    /// Move a stopped installation's ledger from SQLite to PostgreSQL. It reads the URL from standard input
    MoveToPostgres(Dir),
    /// Succeed if the appservice of this folder runs and can commit
    Health(Dir),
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
            Action::Backup { file, dir } => ledger::back_up(&dir.layout(), &file).await,
            Action::Restore { file, dir } => ledger::restore(&dir.layout(), &file).await,
            Action::Restored(dir) => ledger::restored(&dir.layout()).await,
            Action::Certificates(dir) => certificates::run(&dir.layout()),
            Action::MoveToPostgres(dir) => ledger::move_to_postgres(&dir.layout()).await,
            Action::Health(dir) => service::admin::health(&dir.layout()).await,
        }
    }
}

/// An argument is checked exactly as the setting that it becomes.
fn setting<T: Setting>(text: &str) -> Result<T, String> {
    T::parse(text)
}
