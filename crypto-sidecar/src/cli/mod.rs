//! The command line.

mod recovery;
mod running;
mod serve;
mod store;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Parser};
use ruma::{OwnedUserId, UserId};

use sotto_common::{commands::About, layout::Layout};

use crate::config::Config;

const EXAMPLES: &str = "Examples:
  sotto-crypto recovery-key --dir sotto
  sotto-crypto backup keys.backup --dir sotto
  sotto-crypto recover --dir sotto < recovery-key.txt";

/// Sotto's crypto sidecar: it owns the ghosts' devices and keys.
#[derive(Parser)]
#[command(name = "sotto-crypto", version, after_help = EXAMPLES)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run the sidecar
    Serve {
        #[command(flatten)]
        dir: Dir,
        /// Also stop when standard input closes
        #[arg(long, hide = true)]
        supervised: bool,
    },
    /// Print each ghost's fingerprints
    Identities {
        #[command(flatten)]
        dir: Dir,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Compare emoji with a person's client, so that each side marks the other as verified
    Verify {
        /// The ghost's user ID, or its agent's name
        ghost: String,
        /// The person's user ID
        user: String,
        #[command(flatten)]
        dir: Dir,
    },
    /// Print the recovery key. Keep it away from this machine
    RecoveryKey(Dir),
    /// Bring stopped ghosts back under the same identities. It reads the recovery key from standard input,
    /// and the sidecar must be stopped
    Recover {
        /// Only these, each by its user ID or its agent's name [default: all]
        ghosts: Vec<String>,
        #[command(flatten)]
        dir: Dir,
    },
    /// The last resort: give a ghost a new identity, which people's clients will warn of. The sidecar must be stopped
    Reset {
        /// The ghost's user ID, or its agent's name
        ghost: String,
        #[command(flatten)]
        dir: Dir,
        /// Confirm that the ghost may lose the keys to everything said so far
        #[arg(long, required = true)]
        discard_keys: bool,
    },
    /// Make the store key and the recovery key ahead of the first start, to share them between sidecars
    Keygen(Dir),
    /// Write a consistent copy of the SQLite key store. The sidecar may be running
    Backup {
        /// The new file; or an empty folder, for a backup that the recovery key opens
        file: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Put a backup in place of the SQLite key store. The sidecar must be stopped
    Restore {
        /// What `backup` wrote
        file: PathBuf,
        #[command(flatten)]
        dir: Dir,
    },
    /// Say that the key store was restored in another way, without waiting for the sidecar to notice
    Restored(Dir),
    /// Replace the store key, and seal every record anew. Every sidecar must be stopped
    RotateStoreKey(Dir),
    /// Move a stopped sidecar's keys from SQLite to PostgreSQL. It reads the URL from standard input
    MoveToPostgres(Dir),
    /// Succeed if the sidecar of this folder runs and reaches its key store
    Health(Dir),
    #[command(flatten)]
    About(About),
}

#[derive(Args)]
struct Dir {
    /// The folder that `sotto init` made
    #[arg(long)]
    dir: PathBuf,
}

impl Command {
    /// Runs the command to its end.
    pub async fn run(self) -> Result<()> {
        let layout = |dir: Dir| Layout(dir.dir);
        match self.action {
            Action::Serve { dir, supervised } => serve::run(&layout(dir), supervised).await,
            Action::Identities { dir, json } => running::print_identities(&layout(dir), json).await,
            Action::Verify { ghost, user, dir } => running::verify(&layout(dir), &ghost, user).await,
            Action::RecoveryKey(dir) => recovery::print_key(&layout(dir)),
            Action::Recover { ghosts, dir } => recovery::recover(&layout(dir), &ghosts).await,
            Action::Reset { ghost, dir, .. } => recovery::reset(&layout(dir), &ghost).await,
            Action::Keygen(dir) => store::keygen(&layout(dir)),
            Action::Backup { file, dir } if file.is_dir() => store::back_up_into(&layout(dir), &file).await,
            Action::Backup { file, dir } => store::back_up(&layout(dir), &file).await,
            Action::Restore { file, dir } if file.is_dir() => store::restore_from(&layout(dir), &file).await,
            Action::Restore { file, dir } => store::restore(&layout(dir), &file).await,
            Action::Restored(dir) => store::restored(&layout(dir)).await,
            Action::RotateStoreKey(dir) => store::rotate_key(&layout(dir)).await,
            Action::MoveToPostgres(dir) => store::move_to_postgres(&layout(dir)).await,
            Action::About(about) => about.run::<Self>(Config::describe),
            Action::Health(dir) => running::health(&layout(dir)).await,
        }
    }
}

fn ghost_id(config: &Config, name: &str) -> Result<OwnedUserId> {
    let namespace = &config.shared.namespace;
    match UserId::parse(if name.starts_with('@') { name.into() } else { namespace.ghost(name) }) {
        Ok(ghost) if namespace.contains(ghost.as_str()) => Ok(ghost),
        _ => bail!("{name} is not a ghost of this installation"),
    }
}
