//! The top-level settings as a process has read them, to tell which a restart would change.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

/// Hashes only, since some of the values are secrets.
#[derive(Clone, Default)]
pub struct Snapshot(BTreeMap<&'static str, [u8; 32]>);

impl Snapshot {
    pub(super) fn record(&mut self, key: &'static str, text: &str) {
        self.0.insert(key, Sha256::digest(text).into());
    }

    /// The keys that are set differently in `other`.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let keys = BTreeSet::from_iter(self.0.keys().chain(other.0.keys()));
        keys.into_iter().filter(|key| self.0.get(*key) != other.0.get(*key)).map(|key| (*key).into()).collect()
    }
}
