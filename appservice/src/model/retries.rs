//! Failed attempts in a row, counted by cause, so that one outage cannot use up the patience meant for another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Ledger,
    /// The homeserver is away or busy.
    Homeserver,
    /// The homeserver is there, and answered this request with an error.
    Refusal,
    Sidecar,
    /// Something else has to happen first.
    Waiting,
    Connect,
    /// The agent is away or busy while its task runs.
    AgentOutage,
    /// The agent answered a poll with an error.
    Poll,
    Download,
    Upload,
    /// A fault in Sotto.
    Bug,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Retries(BTreeMap<Cause, u32>);

impl Retries {
    pub fn count(&self, cause: Cause) -> u32 {
        self.0.get(&cause).copied().unwrap_or_default()
    }

    pub fn total(&self) -> u32 {
        self.0.values().copied().fold(0, u32::saturating_add)
    }

    pub fn with_one_more(&self, cause: Cause) -> Self {
        let mut counts = self.0.clone();
        counts.insert(cause, self.count(cause).saturating_add(1));
        Self(counts)
    }
}
