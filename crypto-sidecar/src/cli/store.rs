//! The commands that look after the key store as a whole.

use std::path::Path;

use anyhow::Result;
use sotto_common::{
    files,
    layout::Layout,
    process,
    sql::{Database, Location},
};

use crate::{
    config::Config,
    store::{KeyStore, RecoveryKey, SCHEMA, create_store_key, rotate_store_key},
};

pub fn keygen(layout: &Layout) -> Result<()> {
    let folder = Config::load(layout).map(|_| layout.crypto())?;
    let _alone = files::lock(&folder.join("lock"), "sotto-crypto")?;
    create_store_key(&folder)?;
    RecoveryKey::load_or_create(&folder)?;
    println!("{} has store.key and recovery.key. Every sidecar needs the same two.", folder.display());
    Ok(())
}

pub async fn back_up(layout: &Layout, file: &Path) -> Result<()> {
    Database::inspect(&Config::load(layout)?.key_store, &SCHEMA).await?.back_up(file).await?;
    println!("Wrote {}. Only today's store.key opens it, so keep a copy of that elsewhere.", file.display());
    Ok(())
}

pub async fn restore(layout: &Layout, file: &Path) -> Result<()> {
    SCHEMA.restore(&Config::load(layout)?.key_store, file, async |copy| mark_restored(layout, copy).await).await?;
    println!("The key store is restored. The one that it replaced is beside it; delete that once all is well.");
    Ok(())
}

pub async fn restored(layout: &Layout) -> Result<()> {
    mark_restored(layout, &Config::load(layout)?.key_store).await?;
    println!("The ghosts will open new Olm sessions before they send.");
    Ok(())
}

async fn mark_restored(layout: &Layout, location: &Location) -> Result<()> {
    let store = KeyStore::open_alone(&layout.crypto(), location).await?;
    store.mark_restored().await?;
    store.close().await;
    Ok(())
}

pub async fn rotate_key(layout: &Layout) -> Result<()> {
    let store = KeyStore::open_alone(&layout.crypto(), &Config::load(layout)?.key_store).await?;
    rotate_store_key(&store, &layout.crypto()).await?;
    store.close().await;
    println!(
        "store.key is new. Give it to every other sidecar. Earlier backups need the earlier key, which is kept as store.key.old-*."
    );
    Ok(())
}

pub async fn move_to_postgres(layout: &Layout) -> Result<()> {
    let (config, url) = (Config::load(layout)?, process::read_secret("The URL of an empty database")?);
    println!("{}", SCHEMA.move_to_postgres(&config.key_store, &url, &layout.crypto_settings()).await?);
    Ok(())
}
