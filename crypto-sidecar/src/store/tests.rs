//! matrix-sdk-crypto's conformance suite on both databases, and what Sotto adds to it.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex},
};

use matrix_sdk_crypto::store::CryptoStore;
use ruma::user_id;
use tempfile::TempDir;

use super::*;

async fn new_database() -> Location {
    Location::Postgres(sql::scratch_database().await.into())
}

/// Opens the store of that name as a new process would, after the death of the one before.
async fn reopen(name: &str, on_postgres: bool, clear: bool) -> GhostStore {
    type Opened = (TempDir, Location, std::sync::Weak<Vault>);
    static STORES: LazyLock<Mutex<HashMap<String, Opened>>> = LazyLock::new(Mutex::default);

    // Some of the suite's tests use the same name.
    let name = format!("{:?} {name}", std::thread::current().name());
    let earlier = STORES.lock().unwrap().remove(&name).filter(|_| !clear);
    let (folder, location) = match earlier {
        Some((folder, location, vault)) => {
            if let Some(vault) = vault.upgrade() {
                vault.database.close().await;
            }
            (folder, location)
        }
        None => {
            let folder = TempDir::new().unwrap();
            let location = if on_postgres { new_database().await } else { embedded(folder.path()) };
            (folder, location)
        }
    };
    let store = KeyStore::open(folder.path(), &location).await.unwrap();
    STORES.lock().unwrap().insert(name, (folder, location, Arc::downgrade(&store.vault)));
    store.write(sql!("UPDATE sotto_devices SET owner = NULL")).await.unwrap();
    store.lease(user_id!("@agent-a:x")).await.unwrap().unwrap()
}

macro_rules! conformance {
    ($database:ident, $on_postgres:literal) => {
        // The suite names features of its own crate.
        #[allow(unexpected_cfgs)]
        mod $database {
            async fn get_store(name: &str, _: Option<&str>, clear: bool) -> super::GhostStore {
                super::reopen(name, $on_postgres, clear).await
            }

            matrix_sdk_crypto::cryptostore_integration_tests!();
            matrix_sdk_crypto::cryptostore_integration_tests_time!();
        }
    };
}

conformance!(sqlite, false);
conformance!(postgres, true);

#[tokio::test]
async fn a_ghost_has_one_writer_and_one_that_was_replaced_can_write_nothing() {
    let (location, ghost) = (new_database().await, user_id!("@agent-a:x"));
    let folders = [TempDir::new().unwrap(), TempDir::new().unwrap()];
    let first = KeyStore::open(folders[0].path(), &location).await.unwrap();
    std::fs::copy(folders[0].path().join("store.key"), folders[1].path().join("store.key")).unwrap();
    let second = KeyStore::open(folders[1].path(), &location).await.unwrap();

    let stale = first.lease(ghost).await.unwrap().unwrap();
    stale.set_custom_value("k", b"first".into()).await.unwrap();
    assert!(second.lease(ghost).await.unwrap().is_none());
    assert!(second.view(ghost).await.unwrap().unwrap().set_custom_value("k", b"view".into()).await.is_err());

    first.vault.database.withdraw().await;
    let current = second.lease(ghost).await.unwrap().unwrap();
    assert!(stale.set_custom_value("k", b"stale".into()).await.is_err());
    assert!(stale.get_custom_value("k").await.is_err(), "after one failure, everything fails");
    assert_eq!(current.get_custom_value("k").await.unwrap().unwrap(), b"first");
}

#[tokio::test]
async fn writes_that_are_held_back_are_seen_at_once_and_stored_together() {
    let (folder, ghost) = (TempDir::new().unwrap(), user_id!("@agent-a:x"));
    let keys = KeyStore::open(folder.path(), &embedded(folder.path())).await.unwrap();
    let (store, view) = (keys.lease(ghost).await.unwrap().unwrap(), keys.view(ghost).await.unwrap().unwrap());
    let values =
        async |of: &GhostStore| [of.get_custom_value("old").await.unwrap(), of.get_custom_value("new").await.unwrap()];
    store.set_custom_value("old", vec![1]).await.unwrap();

    store.hold_back().await;
    store.remove_custom_value("old").await.unwrap();
    store.set_custom_value("new", vec![2]).await.unwrap();
    assert_eq!((values(&store).await, values(&view).await), ([None, Some(vec![2])], [Some(vec![1]), None]));
    store.commit().await.unwrap();
    assert_eq!(values(&view).await, [None, Some(vec![2])]);
}
