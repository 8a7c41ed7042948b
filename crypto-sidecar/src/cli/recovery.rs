//! `sotto-crypto recovery-key`, `recover` and `reset`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use sotto_common::{layout::Layout, process};

use super::ghost_id;
use crate::{
    config::Config,
    ghost::{self, Recovered, Surroundings},
    store::{KeyStore, RecoveryKey},
};

pub fn print_key(layout: &Layout) -> Result<()> {
    let key = RecoveryKey::load(&layout.crypto())?
        .context("there is no recovery key yet; the sidecar makes it when it first starts")?;
    println!("{}", *key.reveal());
    key.mark_fetched(&layout.crypto())
}

pub async fn recover(layout: &Layout, names: &[String]) -> Result<()> {
    let (config, folder) = (Config::load(layout)?, layout.crypto());
    let (store, transport) = (KeyStore::open_alone(&folder, &config.key_store).await?, config.shared.transport()?);
    let text = process::read_secret("Recovery key")?;
    let surroundings = Arc::new(Surroundings::new(config, store, RecoveryKey::parse(&text)?, transport));
    let mut ghosts = names.iter().map(|name| ghost_id(&surroundings.config, name)).collect::<Result<Vec<_>>>()?;
    if ghosts.is_empty() {
        ghosts.extend(surroundings.roster.ghosts().await?);
        ghosts.retain(|ghost| surroundings.config.shared.namespace.contains(ghost.as_str()));
    }
    ensure!(!ghosts.is_empty(), "the homeserver lists no ghosts; name them after `recover`");

    let mut failures = 0;
    for ghost in &ghosts {
        let progress = |done, all| eprintln!("{ghost}: {done} of {all} room keys");
        match ghost::recover(&surroundings, ghost, progress).await {
            Ok(Recovered::NotNeeded) => println!("{ghost} needs no recovery."),
            Ok(Recovered::WithRoomKeys(keys)) => {
                println!("{ghost} has its identity back, on a new device, with {keys} room keys.")
            }
            Err(error) => {
                eprintln!("{ghost} was not recovered: {error:#}");
                failures += 1;
                continue;
            }
        }
        // Only now is the key known to be right. A later one that the operator also holds stays in use.
        if RecoveryKey::load(&folder)
            .ok()
            .flatten()
            .is_none_or(|stored| !RecoveryKey::was_fetched(&stored.name(), &folder))
        {
            let key = RecoveryKey::parse(&text)?;
            key.save(&folder)?;
            key.mark_fetched(&folder)?;
        }
    }
    ensure!(failures == 0, "{failures} of {} ghosts were not recovered", ghosts.len());
    Ok(())
}

pub async fn reset(layout: &Layout, name: &str) -> Result<()> {
    let (config, folder) = (Config::load(layout)?, layout.crypto());
    let ghost = ghost_id(&config, name)?;
    let (store, transport) = (KeyStore::open_alone(&folder, &config.key_store).await?, config.shared.transport()?);
    ghost::reset(&Arc::new(Surroundings::new(config, store, RecoveryKey::load_or_create(&folder)?, transport)), &ghost)
        .await?;
    println!("{ghost} has a new identity and a new device. People's clients will tell them that it has changed.");
    Ok(())
}
