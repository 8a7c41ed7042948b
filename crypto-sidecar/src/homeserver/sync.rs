//! Simplified sliding sync, with no rooms and only the two extensions that carry keys.

use std::{collections::BTreeMap, time::Duration};

use http::Method;
use ruma::{OneTimeKeyAlgorithm, UInt, events::AnyToDeviceEvent, serde::Raw};
use serde::Deserialize;
use serde_json::json;
use sotto_common::homeserver::{Error, json};

use super::Homeserver;

const PAGE: usize = 100;

#[derive(Clone, Default)]
pub struct SyncCursor {
    /// Without it, the homeserver reports no device changes.
    pub pos: Option<String>,
    /// Presenting it deletes the to-device messages before it.
    pub acknowledge: Option<String>,
}

#[derive(Deserialize)]
pub struct Synced {
    pub pos: String,
    #[serde(default)]
    pub extensions: Extensions,
    /// Device changes before this response may have been missed.
    #[serde(skip)]
    pub started_over: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Extensions {
    pub to_device: ToDevice,
    pub e2ee: E2ee,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ToDevice {
    pub next_batch: String,
    pub events: Vec<Raw<AnyToDeviceEvent>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct E2ee {
    pub device_lists: DeviceLists,
    /// These two may be left out while they are unchanged.
    pub device_one_time_keys_count: BTreeMap<OneTimeKeyAlgorithm, UInt>,
    pub device_unused_fallback_key_types: Option<Vec<OneTimeKeyAlgorithm>>,
}

/// Plain strings, so that one odd user ID cannot fail every sync.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DeviceLists {
    pub changed: Vec<String>,
    pub left: Vec<String>,
}

impl Synced {
    pub fn drained_the_inbox(&self) -> bool {
        self.extensions.to_device.events.len() < PAGE
    }
}

impl Homeserver {
    /// Safe to drop halfway: the cursor only ever acknowledges what is already stored.
    pub async fn sync(&self, cursor: SyncCursor, wait: Duration) -> Result<Synced, Error> {
        match self.sync_from(&cursor, wait).await {
            // The homeserver has lost its place, so the to-device cursor may be from its future too.
            Err(error) if error.is("M_UNKNOWN_POS") => self.sync_from(&SyncCursor::default(), wait).await,
            other => other,
        }
    }

    async fn sync_from(&self, cursor: &SyncCursor, wait: Duration) -> Result<Synced, Error> {
        let to_device = json!({ "enabled": true, "limit": PAGE, "since": cursor.acknowledge });
        let request = self
            .request(Method::POST, "client/unstable/org.matrix.simplified_msc3575", &["sync"])
            .query(&[("pos", &cursor.pos)])
            .query(&[("timeout", wait.as_millis() as u64)])
            .query(&[("set_presence", "offline")])
            .json(&json!({ "extensions": { "to_device": to_device, "e2ee": { "enabled": true } } }));
        Ok(Synced { started_over: cursor.pos.is_none(), ..json(request).await? })
    }
}
