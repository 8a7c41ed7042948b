//! The commands that look after the ledger as a whole.

use std::path::Path;

use anyhow::{Result, ensure};
use sotto_common::{
    key_file::KeyFile,
    layout::Layout,
    process,
    sql::{Database, Location},
};

use crate::{
    clock,
    config::Config,
    ledger::{Ledger, SCHEMA},
    rollback,
};

pub async fn back_up(layout: &Layout, file: &Path) -> Result<()> {
    Database::inspect(&Config::load(layout)?.ledger, &SCHEMA).await?.back_up(file).await?;
    println!("Wrote {}. It holds the ledger alone, whose content only today's ledger.key opens.", file.display());
    Ok(())
}

/// `key` is that of the backup's time.
pub async fn restore(layout: &Layout, file: &Path, key: &KeyFile) -> Result<()> {
    let config = Config::load(layout)?;
    SCHEMA.restore(&config.ledger, file, async |copy| set_floor(&config, copy, key).await).await?;
    println!("The ledger is restored. The one that it replaced is beside it; delete that once all is well.");
    Ok(())
}

pub async fn restored(layout: &Layout) -> Result<()> {
    let config = Config::load(layout)?;
    set_floor(&config, &config.ledger, &config.ledger_key).await
}

pub async fn rotate_key(layout: &Layout) -> Result<()> {
    let config = Config::load(layout)?;
    Ledger::open(&config.ledger, &config.ledger_key).await?.rotate_key(&config.ledger_key).await?;
    println!("ledger.key is new, and the earlier key is gone. Give the new one to every other replica.");
    Ok(())
}

pub async fn move_to_postgres(layout: &Layout) -> Result<()> {
    let (config, url) = (Config::load(layout)?, process::read_secret("The URL of an empty database")?);
    println!("{}", SCHEMA.move_to_postgres(&config.ledger, &url, &layout.app_settings()).await?);
    Ok(())
}

async fn set_floor(config: &Config, location: &Location, key: &KeyFile) -> Result<()> {
    let ledger = Ledger::open(location, key).await?;
    ensure!(ledger.is_alone(), "another sotto is using this ledger; stop every replica first");
    let now = clock::now();
    let uncertain = rollback::set_floor(&ledger, &config.conduct, now, now).await?;
    ledger.close().await;
    println!("Nothing sent before now will start. Jobs that may have run since the backup: {uncertain}.");
    Ok(())
}
