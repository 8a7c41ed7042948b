//! The key store: every ghost's records in one encrypted database, and the leases that give each one writer.

mod backup;
mod cipher;
mod crypto_store;
mod history_offers;
mod lineage;
mod records;
mod recovery_key;
mod store_key;
#[cfg(test)]
mod tests;

use std::{fs::File, path::Path, sync::Arc};

use anyhow::{Result, ensure};
pub use backup::Backup;
use cipher::Cipher;
pub use crypto_store::GhostStore;
pub use lineage::Lineage;
use records::Records;
pub use recovery_key::RecoveryKey;
use ruma::{SecondsSinceUnixEpoch, UserId};
use sotto_common::{
    files,
    sql::{self, ALIVE, Database, Durability, Liveness, Location, Locks, Schema},
};
pub use store_key::store_key;

pub static SCHEMA: Schema = Schema {
    name: "key store",
    program: "sotto-crypto",
    setting: "key_store_url",
    tables: &["sotto_key_store", "sotto_devices", "sotto_records"],
    migrations: |_| sqlx::migrate!("./migrations").iter().cloned().collect(),
};

pub fn embedded(folder: &Path) -> Location {
    Location::Sqlite(folder.join("store/keys.sqlite"))
}

pub struct KeyStore {
    vault: Arc<Vault>,
    pub restored_at: Option<SecondsSinceUnixEpoch>,
    /// Sidecars may share a database, but not a folder, whose socket is one process's.
    _lock: File,
}

struct Vault {
    database: Database,
    cipher: Cipher,
}

impl KeyStore {
    /// Locks `folder` and proves its key, making one only if nothing is stored yet.
    pub async fn open(folder: &Path, location: &Location) -> Result<Self> {
        let lock = files::lock(&folder.join("lock"), "sotto-crypto")?;
        if let Location::Sqlite(_) = location {
            files::create_private_dir(&folder.join("store"))?;
        }
        let database = Database::open(location, &SCHEMA).await?;
        let cipher = store_key::unlock(&database, &store_key(folder)).await?;
        let restored_at =
            database.read(sql!("SELECT restored_at FROM sotto_key_store")).await?.pop().and_then(|(at,)| at);
        Ok(Self { vault: Arc::new(Vault { database, cipher }), restored_at, _lock: lock })
    }

    /// For the commands that change keys behind a sidecar's back.
    pub async fn open_alone(folder: &Path, location: &Location) -> Result<Self> {
        let store = Self::open(folder, location).await?;
        ensure!(
            store.vault.database.is_alone(),
            "another sotto-crypto is using this key store; stop every sidecar first"
        );
        Ok(store)
    }

    pub fn liveness(&self) -> Option<&Liveness> {
        self.vault.database.liveness()
    }

    /// Whether no ghost has keys.
    pub async fn is_empty(&self) -> sql::Result<bool> {
        Ok(self.vault.database.read::<(i64,)>(sql!("SELECT device FROM sotto_records LIMIT 1")).await?.is_empty())
    }

    /// Sidecars with different recovery keys would keep replacing each other's secret storage.
    pub async fn agree_on(&self, key: &RecoveryKey) -> Result<()> {
        let agree = "UPDATE sotto_key_store SET recovery_key_name = $1
            WHERE $2 = 1 OR COALESCE(recovery_key_name, $1) = $1";
        let agreed = self.write(sql!(agree, key.name(), self.vault.database.is_alone())).await? == 1;
        ensure!(agreed, "the running sidecars have another recovery key; copy recovery.key from one of them");
        Ok(())
    }

    /// Has every ghost replace its device, whether or not the homeserver can tell that the store is old.
    pub async fn mark_restored(&self) -> sql::Result<()> {
        self.write(sql!("UPDATE sotto_key_store SET restored_at = $1", i64::from(SecondsSinceUnixEpoch::now().get())))
            .await
            .map(drop)
    }

    /// Makes this process the ghost's one writer, unless a live sidecar is. Whoever was can write no more.
    pub async fn lease(&self, ghost: &UserId) -> sql::Result<Option<GhostStore>> {
        let database = &self.vault.database;
        let alive = if database.is_shared() { ALIVE } else { "SELECT 0" };
        let take = format!(
            "INSERT INTO sotto_devices VALUES ($1, $2, 0, $3, 1) ON CONFLICT (ghost_mxid, set_aside)
            DO UPDATE SET owner = $3, epoch = sotto_devices.epoch + 1
            WHERE COALESCE(sotto_devices.owner, $3) = $3 OR sotto_devices.owner NOT IN ({alive}) RETURNING device, epoch"
        );
        let mut transaction = database.begin(Locks::None, Durability::Lazy).await?;
        let taken =
            transaction.all(sql!(take, rand::random_range(1..i64::MAX), ghost.as_str(), database.process)).await?.pop();
        transaction.commit().await?;
        Ok(taken.map(|(device, epoch)| GhostStore::new(Records::new(self.vault.clone(), device, epoch))))
    }

    /// Lets any sidecar have the ghost.
    pub async fn release(&self, ghost: &UserId) -> sql::Result<()> {
        let release = "UPDATE sotto_devices SET owner = NULL WHERE ghost_mxid = $1 AND owner = $2";
        if self.liveness().is_some() {
            self.write(sql!(release, ghost.as_str(), self.vault.database.process)).await?;
        }
        Ok(())
    }

    /// The ghost's store, whoever owns it. It cannot be written.
    pub async fn view(&self, ghost: &UserId) -> sql::Result<Option<GhostStore>> {
        Ok(self
            .views(sql!("SELECT device FROM sotto_devices WHERE ghost_mxid = $1 AND set_aside = 0", ghost.as_str()))
            .await?
            .pop())
    }

    /// Takes the ghost's store out of use, and returns every one of its stores that has been.
    pub async fn set_aside(&self, ghost: &UserId) -> sql::Result<Vec<GhostStore>> {
        let retire = "UPDATE sotto_devices SET set_aside = device, epoch = epoch + 1 WHERE ghost_mxid = $1";
        self.write(sql!(retire, ghost.as_str())).await?;
        self.views(sql!("SELECT device FROM sotto_devices WHERE ghost_mxid = $1", ghost.as_str())).await
    }

    /// With every store of the ghost that has been set aside.
    pub async fn delete(&self, ghost: &UserId) -> sql::Result<()> {
        self.erase(sql!("DELETE FROM sotto_devices WHERE ghost_mxid = $1", ghost.as_str())).await
    }

    pub async fn delete_set_aside(&self, store: GhostStore) -> sql::Result<()> {
        let device = store.state().await.records.device;
        self.erase(sql!("DELETE FROM sotto_devices WHERE device = $1 AND set_aside <> 0", device)).await
    }

    pub async fn close(&self) {
        self.vault.database.close().await;
    }

    async fn views(&self, devices: sql::Sql) -> sql::Result<Vec<GhostStore>> {
        let view = |(device,)| GhostStore::new(Records::new(self.vault.clone(), device, 0));
        Ok(self.vault.database.read(devices).await?.into_iter().map(view).collect())
    }

    async fn erase(&self, delete: sql::Sql) -> sql::Result<()> {
        self.write(delete).await?;
        self.vault.database.scrub().await.map(drop)
    }

    async fn write(&self, sql: sql::Sql) -> sql::Result<u64> {
        let mut transaction = self.vault.database.begin(Locks::None, Durability::Durable).await?;
        let changed = transaction.run(sql).await?;
        transaction.commit().await?;
        Ok(changed)
    }
}
