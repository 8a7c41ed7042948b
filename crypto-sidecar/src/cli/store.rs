//! The commands that look after the key store as a whole.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use sotto_common::{
    files,
    layout::Layout,
    process,
    sql::{Database, Location},
};

use crate::{
    config::Config,
    store::{Backup, KeyStore, RecoveryKey, SCHEMA, store_key},
};

const SETTINGS: &str = "sotto-crypto.toml";

pub fn keygen(layout: &Layout) -> Result<()> {
    let folder = Config::load(layout).map(|_| layout.crypto())?;
    let _alone = files::lock(&folder.join("lock"), "sotto-crypto")?;
    store_key(&folder).read_or_create()?;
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

/// The sidecar's part of `sotto backup`. It prints nothing unless something is amiss.
pub async fn back_up_into(layout: &Layout, folder: &Path) -> Result<()> {
    let (config, own) = (Config::load(layout)?, layout.crypto());
    let recovery_key = RecoveryKey::load(&own)?.context("there is no recovery key yet; start the sidecar once")?;
    Backup(folder).write(&config.key_store, &store_key(&own), &recovery_key).await?;
    files::write_private(&folder.join(SETTINGS), &fs::read(layout.crypto_settings())?)?;
    if !RecoveryKey::was_fetched(&recovery_key.name(), &own) {
        eprintln!("Only the recovery key opens this backup. Run `sotto-crypto recovery-key`, and keep it elsewhere.");
    }
    Ok(())
}

/// It asks for the recovery key only if the folder has none that opens the backup.
pub async fn restore_from(layout: &Layout, folder: &Path) -> Result<()> {
    let (backup, own) = (Backup(folder), layout.crypto());
    files::create_private_dir(&own)?;
    let stored_key = RecoveryKey::load(&own)?;
    let has_key = stored_key.is_some();
    let recovery_key = match stored_key.filter(|key| backup.opens_with(key)) {
        Some(key) => key,
        None => RecoveryKey::parse(&process::read_secret("Recovery key")?)?,
    };
    if !layout.crypto_settings().exists() {
        files::write_private(&layout.crypto_settings(), &fs::read(folder.join(SETTINGS))?)?;
    }
    let prepare = async |copy: &Location| {
        backup.unseal(copy, &store_key(&own), &recovery_key).await?;
        mark_restored(layout, copy).await
    };
    SCHEMA.restore(&Config::load(layout)?.key_store, &backup.database(), prepare).await?;
    if !has_key {
        recovery_key.save(&own)?;
        recovery_key.mark_fetched(&own)?;
    }
    Ok(())
}

pub async fn restored(layout: &Layout) -> Result<()> {
    mark_restored(layout, &Config::load(layout)?.key_store).await?;
    println!("Each ghost will get a new device at the next start, under the same identity.");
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
    store.rotate_key(&store_key(&layout.crypto())).await?;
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
