//! Each ghost's device and profile.

use sotto_common::sql::Durability;

use super::{Ledger, Query, Result};
use crate::model::UserId;

pub async fn save_device(ledger: &Ledger, ghost: &UserId, device: Option<&str>) -> Result<()> {
    let save = "INSERT INTO bridge_ghosts (ghost_mxid, device_id) VALUES ($1, $2)
        ON CONFLICT (ghost_mxid) DO UPDATE SET device_id = $2";
    ledger.write(sql!(save, ghost, device), Durability::Durable).await?;
    Ok(())
}

/// A hash of the name and the avatar that were last set.
pub fn profile(ghost: &UserId) -> Query<Option<String>> {
    Query::optional(sql!("SELECT profile FROM bridge_ghosts WHERE ghost_mxid = $1", ghost))
        .map(|row| row.and_then(|(profile,)| profile))
}

pub async fn save_profile(ledger: &Ledger, ghost: &UserId, profile: &str) -> Result<()> {
    let save = sql!("UPDATE bridge_ghosts SET profile = $2 WHERE ghost_mxid = $1", ghost, profile);
    ledger.write(save, Durability::Lazy).await?;
    Ok(())
}
