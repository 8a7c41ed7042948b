//! One device's sealed records. Every write is fenced by the epoch of its lease.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use matrix_sdk_crypto::{CryptoStoreError, store::Result};
use serde::{Serialize, de::DeserializeOwned};
use sotto_common::sql::{self, Durability, Locks, Sql};
use strum::IntoStaticStr;

use super::{Vault, cipher::Hash};

/// Part of the stored format: a name here never changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Own,
    Custom,
    OlmSession,
    OlmHash,
    RoomKey,
    OutboundSession,
    Device,
    Identity,
    TrackedUser,
    KeyRequest,
    Withheld,
    RoomSettings,
    Secret,
    KeyBundle,
    PendingKeyBundle,
    BackupDownloaded,
    Lock,
}

/// A record's kind, what it belongs to, and its name there.
#[derive(Clone, Copy)]
pub struct Name<'a>(pub Kind, pub &'a str, pub &'a str);

type Key = (Kind, Hash, Hash);

#[derive(Clone)]
struct Record {
    sealed: Bytes,
    origin: Option<Hash>,
    backed_up: Option<bool>,
}

/// Which room keys to read.
pub enum RoomKeys<'a> {
    All,
    OfRoom(&'a str),
    One { room: &'a str, session: &'a str },
    From { origin: &'a str, after: Option<&'a str>, most: usize },
    NotBackedUp { most: usize },
}

/// Writes wait here, where reads see them, until [`Self::commit`].
pub struct Records {
    vault: Arc<Vault>,
    pub(super) device: i64,
    epoch: i64,
    unsaved: BTreeMap<Key, Option<Record>>,
    /// The machine takes some store errors for a bad message and carries on. So after one, everything fails.
    has_failed: bool,
}

impl Records {
    pub(super) fn new(vault: Arc<Vault>, device: i64, epoch: i64) -> Self {
        Self { vault, device, epoch, unsaved: BTreeMap::new(), has_failed: false }
    }

    pub fn put(&mut self, name: Name, value: &impl Serialize) -> Result<()> {
        self.unsaved.insert(self.key(name), Some(Record { sealed: self.seal(value)?, origin: None, backed_up: None }));
        Ok(())
    }

    pub fn put_room_key(&mut self, name: Name, value: &impl Serialize, origin: &str, backed_up: bool) -> Result<()> {
        let (origin, backed_up) = (Some(self.hash(Kind::RoomKey, origin)), Some(backed_up));
        self.unsaved.insert(self.key(name), Some(Record { sealed: self.seal(value)?, origin, backed_up }));
        Ok(())
    }

    pub fn delete(&mut self, name: Name) {
        self.unsaved.insert(self.key(name), None);
    }

    pub async fn get<T: DeserializeOwned>(&mut self, name: Name<'_>) -> Result<Option<T>> {
        let key = self.key(name);
        Ok(self.between(key, key).await?.pop().map(|(value, _)| value))
    }

    /// All of a kind that belong to `parent`.
    pub async fn list<T: DeserializeOwned>(&mut self, kind: Kind, parent: &str) -> Result<Vec<T>> {
        Ok(self.under(kind, parent).await?.into_iter().map(|(value, _)| value).collect())
    }

    /// Each with whether it is backed up.
    pub async fn room_keys<T: DeserializeOwned>(&mut self, which: RoomKeys<'_>) -> Result<Vec<(T, bool)>> {
        let (kind, most) = (Kind::RoomKey, |most: usize| i64::try_from(most).unwrap_or(i64::MAX));
        let select = match which {
            RoomKeys::All => return self.between((kind, [0; 32], [0; 32]), (kind, [255; 32], [255; 32])).await,
            RoomKeys::OfRoom(room) => return self.under(kind, room).await,
            RoomKeys::One { room, session } => {
                let key = self.key(Name(kind, room, session));
                return self.between(key, key).await;
            }
            RoomKeys::From { origin, after, most: limit } => sql!(
                "SELECT sealed, backed_up FROM sotto_records WHERE device = $1 AND origin = $2 AND name > $3 ORDER BY name LIMIT $4",
                self.device,
                self.hash(kind, origin),
                after.map_or([0; 32], |session| self.hash(kind, session)),
                most(limit),
            ),
            RoomKeys::NotBackedUp { most: limit } => sql!(
                "SELECT sealed, backed_up FROM sotto_records WHERE device = $1 AND backed_up = 0 LIMIT $2",
                self.device,
                most(limit),
            ),
        };
        let stored: Vec<(Bytes, i64)> = self.read(select).await?;
        stored.iter().map(|(sealed, backed_up)| Ok((self.open(sealed)?, *backed_up == 1))).collect()
    }

    /// How many there are, and how many of them are backed up.
    pub async fn count_room_keys(&mut self) -> Result<(usize, usize)> {
        let count = "SELECT COUNT(*), COUNT(NULLIF(backed_up, 0)) FROM sotto_records WHERE device = $1 AND backed_up IS NOT NULL";
        Ok(self.read(sql!(count, self.device)).await?.pop().unwrap_or_default())
    }

    pub async fn mark_backed_up(&mut self, names: &[Name<'_>]) -> Result<()> {
        let mark =
            "UPDATE sotto_records SET backed_up = 1 WHERE device = $1 AND kind = $2 AND parent = $3 AND name = $4";
        let keys = names.iter().map(|name| self.key(*name));
        self.write(
            keys.map(|(kind, parent, name)| sql!(mark, self.device, <&str>::from(kind), parent, name)).collect(),
            true,
        )
        .await
    }

    pub async fn mark_none_backed_up(&mut self) -> Result<()> {
        self.write(
            vec![sql!("UPDATE sotto_records SET backed_up = 0 WHERE device = $1 AND backed_up = 1", self.device)],
            true,
        )
        .await
    }

    pub async fn delete_kinds(&mut self, kinds: &[Kind]) -> Result<()> {
        self.unsaved.retain(|(kind, ..), _| !kinds.contains(kind));
        let delete = |kind: &Kind| {
            sql!("DELETE FROM sotto_records WHERE device = $1 AND kind = $2", self.device, <&str>::from(kind))
        };
        self.write(kinds.iter().map(delete).collect(), true).await
    }

    /// Whether another sidecar could have taken the ghost over.
    pub fn is_shared(&self) -> bool {
        self.vault.database.is_shared()
    }

    /// Stores every waiting write, or none.
    pub async fn commit(&mut self) -> Result<()> {
        // A stored outbound session is never resumed, so a seal need not wait for the disk.
        let is_needed = self.unsaved.keys().any(|(kind, ..)| *kind != Kind::OutboundSession);
        let (mut statements, mut rows) = (Vec::new(), Vec::new());
        for ((kind, parent, name), record) in std::mem::take(&mut self.unsaved) {
            let kind: &str = kind.into();
            match record {
                Some(Record { sealed, origin, backed_up }) => {
                    rows.push(values![self.device, kind, parent, name, origin, backed_up, Vec::from(sealed)]);
                }
                None => {
                    let delete =
                        "DELETE FROM sotto_records WHERE device = $1 AND kind = $2 AND parent = $3 AND name = $4";
                    statements.push(sql!(delete, self.device, kind, parent, name));
                }
            }
        }
        let save = "INSERT INTO sotto_records VALUES {rows} ON CONFLICT (device, kind, parent, name)
            DO UPDATE SET origin = excluded.origin, backed_up = excluded.backed_up, sealed = excluded.sealed";
        statements.extend(Sql::batches(save, rows));
        self.write(statements, is_needed).await
    }

    async fn under<T: DeserializeOwned>(&mut self, kind: Kind, parent: &str) -> Result<Vec<(T, bool)>> {
        let parent = self.hash(kind, parent);
        self.between((kind, parent, [0; 32]), (kind, parent, [255; 32])).await
    }

    async fn between<T: DeserializeOwned>(&mut self, first: Key, last: Key) -> Result<Vec<(T, bool)>> {
        let select = "SELECT parent, name, sealed, backed_up FROM sotto_records
            WHERE device = $1 AND kind = $2 AND (parent, name) >= ($3, $4) AND (parent, name) <= ($5, $6)";
        let select = sql!(select, self.device, <&str>::from(first.0), first.1, first.2, last.1, last.2);
        let mut stored: Vec<(Bytes, Bytes, Bytes, Option<i64>)> = self.read(select).await?;
        let hash = |bytes: &Bytes| Hash::try_from(&bytes[..]).unwrap_or_default();
        stored.retain(|(parent, name, ..)| !self.unsaved.contains_key(&(first.0, hash(parent), hash(name))));
        let stored = stored.iter().map(|(_, _, sealed, backed_up)| (sealed, *backed_up == Some(1)));
        let unsaved = self.unsaved.range(first..=last).filter_map(|(_, record)| record.as_ref());
        let records = stored.chain(unsaved.map(|record| (&record.sealed, record.backed_up == Some(true))));
        records.map(|(sealed, backed_up)| Ok((self.open(sealed)?, backed_up))).collect()
    }

    async fn read<T: sql::Row + 'static>(&mut self, select: Sql) -> Result<Vec<T>> {
        self.check()?;
        let rows = self.vault.database.read(select).await;
        self.has_failed = rows.is_err();
        Ok(rows.map_err(io::Error::other)?)
    }

    async fn write(&mut self, statements: Vec<Sql>, is_needed: bool) -> Result<()> {
        self.check()?;
        if statements.is_empty() {
            return Ok(());
        }
        self.has_failed = true;
        let (database, failed) = (&self.vault.database, io::Error::other::<sql::Error>);
        // The row's lock makes a takeover wait for this commit, or this see the takeover.
        let fence =
            sql!("SELECT 1 FROM sotto_devices WHERE device = $1 AND epoch = $2 FOR SHARE", self.device, self.epoch);
        let durability = if is_needed { Durability::Durable } else { Durability::Lazy };
        let mut transaction = database.begin(Locks::None, durability).await.map_err(failed)?;
        if transaction.all::<(i64,)>(fence).await.map_err(failed)?.is_empty() {
            return Err(io::Error::other("another sidecar has taken the ghost over").into());
        }
        statements.into_iter().for_each(|statement| transaction.defer(statement));
        transaction.commit().await.map_err(failed)?;
        self.has_failed = false;
        Ok(())
    }

    fn check(&self) -> Result<()> {
        if self.has_failed { Err(io::Error::other("an earlier read or write failed").into()) } else { Ok(()) }
    }

    fn key(&self, Name(kind, parent, name): Name) -> Key {
        (kind, self.hash(kind, parent), self.hash(kind, name))
    }

    fn hash(&self, kind: Kind, text: &str) -> Hash {
        self.vault.cipher.hash(kind.into(), text)
    }

    fn seal(&self, value: &impl Serialize) -> Result<Bytes> {
        Ok(self.vault.cipher.seal(serde_json::to_vec(value)?).map_err(CryptoStoreError::backend)?.into())
    }

    fn open<T: DeserializeOwned>(&self, sealed: &[u8]) -> Result<T> {
        Ok(serde_json::from_slice(&self.vault.cipher.open(sealed).map_err(CryptoStoreError::backend)?)?)
    }
}
