//! What outlasts one device in a ghost's store, and what does not.

use matrix_sdk_crypto::{UserIdentityData, store::Result};
use ruma::{OwnedDeviceId, SecondsSinceUnixEpoch};
use serde::{Deserialize, Serialize};

use super::{
    GhostStore,
    crypto_store::ACCOUNT,
    records::{Kind, Name},
};

const LINEAGE: Name = Name(Kind::Own, "", "lineage");

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Grows with each change that must not be undone. The homeserver has a copy.
    pub generation: u64,
    /// The store's latest announced restore, as of when the device was made.
    pub restored_at: Option<SecondsSinceUnixEpoch>,
    /// Set until another has fully taken its place.
    pub given_up_device: Option<OwnedDeviceId>,
}

impl GhostStore {
    pub async fn lineage(&self) -> Result<Lineage> {
        Ok(self.get(LINEAGE).await?.unwrap_or_default())
    }

    pub async fn set_lineage(&self, lineage: Lineage) -> Result<()> {
        self.change(|records| records.put(LINEAGE, &lineage)).await
    }

    /// Keeps the identity, the room keys and what is known of people. It commits what is held back, and the
    /// store must be leased again afterwards.
    pub async fn forget_device(self) -> Result<()> {
        let records = &mut self.state().await.records;
        records.delete_kinds(&[Kind::OlmSession, Kind::OlmHash, Kind::OutboundSession, Kind::KeyRequest]).await?;
        records.delete(ACCOUNT);
        records.commit().await
    }

    /// Each with whether the ghost has verified it.
    pub async fn identities(&self) -> Result<Vec<UserIdentityData>> {
        self.list(Kind::Identity, "").await
    }
}
