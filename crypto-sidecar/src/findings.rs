//! Audit records of what is wrong with a device or an identity. They hold public keys at most.

use std::{
    collections::HashMap,
    io::{Write, stdout},
    num::NonZeroUsize,
    sync::{Mutex, PoisonError},
};

use lru::LruCache;
use ruma::UserId;
use serde_json::json;

/// A forgotten finding is only reported again.
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();

#[derive(Clone, Copy)]
pub enum Finding {
    ForeignDevice,
    GhostIdentityReplaced,
    GhostDeviceReplaced,
    GhostDeviceDeleted,
    HomeserverRolledBack,
    StoreRolledBack,
    OlmSessionWedged,
    UserIdentityChanged,
}

impl Finding {
    fn name(self) -> &'static str {
        match self {
            Self::ForeignDevice => "foreign_device",
            Self::GhostIdentityReplaced => "ghost_identity_replaced",
            Self::GhostDeviceReplaced => "ghost_device_replaced",
            Self::GhostDeviceDeleted => "ghost_device_deleted",
            Self::HomeserverRolledBack => "homeserver_rolled_back",
            Self::StoreRolledBack => "store_rolled_back",
            Self::OlmSessionWedged => "olm_session_wedged",
            Self::UserIdentityChanged => "user_identity_changed",
        }
    }
}

pub struct Findings {
    reported: Mutex<LruCache<String, ()>>,
    counts: Mutex<HashMap<String, u64>>,
}

impl Default for Findings {
    fn default() -> Self {
        Self { reported: Mutex::new(LruCache::sparse(MAX_REMEMBERED)), counts: Mutex::default() }
    }
}

impl Findings {
    /// `subject` is a device ID or a public key of `user`. A finding that lasts is reported once.
    pub fn report(&self, finding: Finding, ghost: &UserId, user: &UserId, subject: &str) {
        let finding = finding.name();
        let record = json!({
            "audit_schema": "fgentic.identity.v1", "finding": finding, "ghost_mxid": ghost, "user_mxid": user, "subject": subject,
        });
        if self.reported.lock().unwrap_or_else(PoisonError::into_inner).put(record.to_string(), ()).is_some() {
            return;
        }
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner).entry(finding.into()).or_default() += 1;
        tracing::warn!(%ghost, %user, ?subject, "{finding}");
        // In one write, because under `sotto up` the appservice writes to the same stream.
        if let Err(error) = stdout().write_all(format!("{record}\n").as_bytes()) {
            tracing::error!("an audit record was not written: {error}");
        }
    }

    pub fn counts(&self) -> HashMap<String, u64> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
