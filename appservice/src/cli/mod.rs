//! The command line.

mod agent;
mod backup;
mod certificates;
mod doctor;
mod explain;
mod init;
mod jobs;
mod ledger;
mod listing;
mod report;
mod rooms;
mod status;
mod tokens;
mod trial;
mod up;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Parser};
pub(crate) use explain::event_in;
use report::Report;
use sotto_common::{commands::About, layout::Layout, settings::Setting};

use crate::{
    config::Config,
    model::EventId,
    service::{self, admin::Running},
};

const EXAMPLES: &str = "Examples:
  sotto init --dir sotto --homeserver http://localhost:8008 --server-name example.org
  sotto agent add helper http://localhost:9999 --dir sotto
  sotto up --dir sotto
  sotto doctor --dir sotto

Exit codes: 1 for a failure, 2 for a wrong command line, 3 for an event or a job that is not known.";

/// Lets people in encrypted Matrix rooms @mention A2A agents.
#[derive(Parser)]
#[command(name = "sotto", version, after_help = EXAMPLES)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make an installation: its settings, its ledger, and the registration for the homeserver
    #[command(
        after_help = "Example:\n  sotto init --dir sotto --homeserver http://localhost:8008 --server-name example.org"
    )]
    Init(Box<init::Init>),
    /// Add, list, try or remove agents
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
    /// Check everything that an answer depends on, and give each failure its remedy
    #[command(after_help = "Example:\n  sotto doctor --dir sotto")]
    Doctor(Report),
    /// Show the ghosts, the waiting work and the rooms in which messages went unread
    #[command(after_help = "Example:\n  sotto status --dir sotto --json")]
    Status(Report),
    /// Tell what became of a message, and why
    #[command(
        after_help = "Examples:\n  sotto explain '$abc123' --dir sotto\n  sotto explain 'https://matrix.to/#/!room/$abc123' --dir sotto"
    )]
    Explain {
        /// Its event ID, or a link to it
        #[arg(value_parser = event_in)]
        event: EventId,
        #[command(flatten)]
        report: Report,
    },
    /// List jobs, the ambiguous and the dead first, or cancel or dismiss one
    #[command(after_help = "Examples:\n  sotto jobs --dir sotto --state dead\n  sotto jobs cancel 42 --dir sotto")]
    Jobs(jobs::Jobs),
    /// List the rooms that ghosts are in, or leave one
    #[command(after_help = "Examples:\n  sotto rooms --dir sotto\n  sotto rooms leave '!abc:example.org' --dir sotto")]
    Rooms(rooms::Rooms),
    /// Have the running appservice read its agents and their policy now, and say if they are not valid
    Reload(Dir),
    /// Back up an installation on SQLite, while it runs or not
    #[command(after_help = "Example:\n  sotto backup /var/backups/sotto/ --dir sotto")]
    Backup {
        /// A folder, which gets a new dated backup of everything; or a new file, for the ledger alone
        path: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Put a backup in place, so that nothing runs twice. Sotto must be stopped
    Restore {
        /// What `backup` wrote
        path: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Say that the ledger was restored in another way, without waiting for Sotto to notice
    Restored(Dir),
    /// Replace both tokens, in the settings and in the registration
    RotateTokens(Dir),
    /// Replace the key of the ledger's content. Every appservice must be stopped
    RotateLedgerKey(Dir),
    /// Make, or replace, the certificates for mutual TLS between appservices and sidecars
    Certificates(Dir),
    /// Move a stopped installation's ledger from SQLite to PostgreSQL. It reads the URL from standard input
    #[command(after_help = "Example:\n  sotto move-to-postgres --dir sotto < ledger-url.txt")]
    MoveToPostgres(Dir),
    /// Succeed if the appservice of this folder runs and can commit
    Health(Dir),
    #[command(flatten)]
    About(About),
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
        const NOT_RUNNING: &str = "no appservice is running in that folder";
        match self.action {
            Action::Init(init) => init.run().await,
            Action::Agent(action) => action.run().await,
            Action::Up(dir) => up::run(&dir.layout()).await,
            Action::Serve { dir, supervised } => service::serve(dir.layout(), supervised).await,
            Action::Doctor(report) => doctor::run(report).await,
            Action::Status(report) => status::run(report).await,
            Action::Explain { event, report } => explain::run(event, report).await,
            Action::Jobs(jobs) => jobs.run().await,
            Action::Rooms(rooms) => rooms.run().await,
            Action::Reload(dir) => {
                let keys = Running(&dir.layout()).reload().await?.context(NOT_RUNNING)?;
                agent::warn_of_doubts(&Config::load(&dir.layout())?);
                keys.iter().for_each(|key| println!("The change of `{key}` needs a restart."));
                Ok(())
            }
            Action::Backup { path, dir } if backup::is_folder(&path) => backup::write(&dir.layout(), &path).await,
            Action::Backup { path, dir } => ledger::back_up(&dir.layout(), &path).await,
            Action::Restore { path, dir } if backup::is_folder(&path) => backup::restore(&dir.layout(), &path).await,
            Action::Restore { path, dir } => ledger::restore(&dir.layout(), &path, &dir.layout().ledger_key()).await,
            Action::Restored(dir) => ledger::restored(&dir.layout()).await,
            Action::RotateTokens(dir) => tokens::rotate(&dir.layout()),
            Action::RotateLedgerKey(dir) => ledger::rotate_key(&dir.layout()).await,
            Action::Certificates(dir) => certificates::run(&dir.layout()),
            Action::MoveToPostgres(dir) => ledger::move_to_postgres(&dir.layout()).await,
            Action::Health(dir) => Running(&dir.layout()).check("healthz").await?.context(NOT_RUNNING),
            Action::About(about) => about.run::<Self>(Config::describe),
        }
    }
}

/// An argument is checked exactly as the setting that it becomes.
fn setting<T: Setting>(text: &str) -> Result<T, String> {
    T::parse(text)
}
