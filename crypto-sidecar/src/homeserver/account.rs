//! What the homeserver keeps for a recovery: account data, and the backup of room keys.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use matrix_sdk_crypto::types::{RoomKeyBackupInfo, requests::KeysBackupRequest};
use ruma::{
    OwnedDeviceId, OwnedRoomId, OwnedUserId, UInt, UserId,
    api::client::backup::{RoomKeyBackup, add_backup_keys::v3 as add},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sotto_common::{
    body::read_capped,
    homeserver::{Error, Transport, bytes, found, json, send},
};
use tokio::sync::Mutex;

use super::{CLIENT, Homeserver};

/// About a million room keys.
const MAX_BACKUP_BYTES: usize = 1 << 30;
const ROSTER: &str = "sotto.ghosts";
const WITNESS: &str = "sotto.store";
/// A ghost makes a new one only when the homeserver has lost or replaced its own.
const MAX_BACKUP_VERSIONS: usize = 100;

/// What the homeserver has last been told of a ghost's key store.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Witness {
    pub generation: u64,
    pub device_id: Option<OwnedDeviceId>,
    pub is_retired: bool,
}

#[derive(Deserialize)]
pub struct Backup {
    pub version: String,
    #[serde(default)]
    pub count: usize,
    #[serde(default)]
    auth_data: Value,
}

impl Backup {
    pub fn has_key(&self, public_key: &str) -> bool {
        self.auth_data["public_key"] == public_key
    }
}

impl Homeserver {
    /// Null if there is none.
    pub async fn account_data(&self, name: &str) -> Result<Value, Error> {
        let request = self.user_request(Method::GET, CLIENT, &["user", self.user.as_str(), "account_data", name]);
        Ok(found(json(request).await)?.unwrap_or_default())
    }

    pub async fn set_account_data(&self, name: &str, content: &Value) -> Result<(), Error> {
        bytes(self.user_request(Method::PUT, CLIENT, &["user", self.user.as_str(), "account_data", name]).json(content))
            .await
            .map(drop)
    }

    pub async fn witness(&self) -> Result<Witness, Error> {
        Ok(Witness::deserialize(self.account_data(WITNESS).await?).unwrap_or_default())
    }

    pub async fn set_witness(&self, witness: &Witness) -> Result<(), Error> {
        self.set_account_data(WITNESS, &json!(witness)).await
    }

    pub async fn delete_backups(&self) -> Result<(), Error> {
        for _ in 0..MAX_BACKUP_VERSIONS {
            let Some(Backup { version, .. }) = self.latest_backup().await? else { break };
            bytes(self.user_request(Method::DELETE, CLIENT, &["room_keys", "version", &version])).await?;
        }
        Ok(())
    }

    pub async fn latest_backup(&self) -> Result<Option<Backup>, Error> {
        found(json(self.user_request(Method::GET, CLIENT, &["room_keys", "version"])).await)
    }

    pub async fn create_backup(&self, info: &RoomKeyBackupInfo) -> Result<Backup, Error> {
        json(self.user_request(Method::POST, CLIENT, &["room_keys", "version"]).json(info)).await
    }

    pub async fn back_up(&self, keys: &KeysBackupRequest) -> Result<add::Response, Error> {
        let request =
            self.user_request(Method::PUT, CLIENT, &["room_keys", "keys"]).query(&[("version", &keys.version)]);
        bytes(request.json(&json!({ "rooms": keys.rooms }))).await.map(|_| add::Response::new(String::new(), UInt::MIN))
    }

    pub async fn backed_up_keys(&self, backup: &Backup) -> Result<BTreeMap<OwnedRoomId, RoomKeyBackup>, Error> {
        #[derive(Deserialize)]
        struct Keys {
            rooms: BTreeMap<OwnedRoomId, RoomKeyBackup>,
        }
        let request =
            self.user_request(Method::GET, CLIENT, &["room_keys", "keys"]).query(&[("version", &backup.version)]);
        let body =
            read_capped(send(request.timeout(std::time::Duration::from_mins(10))).await?, MAX_BACKUP_BYTES).await?;
        serde_json::from_slice(&body).map(|keys: Keys| keys.rooms).map_err(|_| Error::Malformed)
    }
}

/// The list of ghosts, kept in the account data of the appservice's own user so that it outlives the key store.
pub struct Roster {
    transport: Transport,
    writing: Mutex<()>,
}

impl Roster {
    pub fn new(transport: &Transport) -> Self {
        Self { transport: transport.clone(), writing: Mutex::default() }
    }

    pub async fn ghosts(&self) -> Result<BTreeSet<OwnedUserId>, Error> {
        Ok(self.read().await?.1)
    }

    pub async fn add(&self, ghost: &UserId) -> Result<(), Error> {
        self.change(|ghosts| ghosts.insert(ghost.to_owned())).await
    }

    pub async fn remove(&self, ghost: &UserId) -> Result<(), Error> {
        self.change(|ghosts| ghosts.remove(ghost)).await
    }

    /// `change` returns whether it has changed anything.
    async fn change(&self, change: impl FnOnce(&mut BTreeSet<OwnedUserId>) -> bool) -> Result<(), Error> {
        let _alone = self.writing.lock().await;
        let (keeper, mut ghosts) = self.read().await?;
        if change(&mut ghosts) { keeper.set_account_data(ROSTER, &json!({ "ghosts": ghosts })).await } else { Ok(()) }
    }

    async fn read(&self) -> Result<(Homeserver, BTreeSet<OwnedUserId>), Error> {
        #[derive(Deserialize)]
        struct Who {
            user_id: OwnedUserId,
        }
        let Who { user_id } = json(self.transport.request(Method::GET, CLIENT, &["account", "whoami"])).await?;
        let keeper = Homeserver::new(&self.transport, &user_id);
        let ghosts = BTreeSet::deserialize(&keeper.account_data(ROSTER).await?["ghosts"]).unwrap_or_default();
        Ok((keeper, ghosts))
    }
}
