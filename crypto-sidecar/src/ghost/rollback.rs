//! Notices a key store that was put back to an earlier state, and gives the ghost a new device.
//!
//! Such a store has lost room keys that their senders will not send again, and Olm steps that must not be taken twice.
//! But every client shares its keys afresh with a new device, and the identity that signs it stays the same.

use std::sync::Arc;

use ruma::UserId;

use super::{
    Ghost, Surroundings,
    identity::{PUBLISHED, Published},
    provision::STOPPED,
};
use crate::{
    fault::Fault,
    findings::Finding,
    homeserver::{Homeserver, Witness},
    store::{GhostStore, Lineage},
};

pub const ROLLED_BACK: Fault = Fault::Outdated("its key store has been rolled back");

impl Ghost {
    /// Whether the store is older than the homeserver knows it to be, or has been declared restored.
    pub async fn is_rolled_back(&self, witness: &Witness) -> Result<bool, Fault> {
        let lineage = self.store.lineage().await?;
        let is_restored = lineage.restored_at != self.surroundings.store.restored_at && self.was_published().await?;
        Ok(witness.generation > lineage.generation || is_restored)
    }

    /// Tells the homeserver that the store has moved on. It looks first, or a rollback could catch up unnoticed.
    /// No Olm message may leave before this, or an unnoticed older store would use that message's key again.
    pub async fn advance_generation(&self) -> Result<(), Fault> {
        let witness = self.homeserver.witness().await?;
        if self.is_rolled_back(&witness).await? {
            return Err(ROLLED_BACK);
        }
        self.outdo(&witness).await
    }

    /// Makes this store the latest, whatever has been before.
    pub async fn outdo(&self, witness: &Witness) -> Result<(), Fault> {
        let lineage = self.store.lineage().await?;
        let generation = lineage.generation.max(witness.generation).saturating_add(1);
        // Stored first, so that a crash here is no rollback.
        self.store
            .set_lineage(Lineage { generation, restored_at: self.surroundings.store.restored_at, ..lineage })
            .await?;
        let device_id = Some(self.machine.device_id().to_owned());
        Ok(self.homeserver.set_witness(&Witness { generation, device_id, is_retired: false }).await?)
    }

    /// Takes in what still waits for this device, and marks it as done with. A ghost that is stopped stays so.
    pub async fn give_up_device(&mut self, published: Published, witness: &Witness) -> Result<(), Fault> {
        self.report(Finding::StoreRolledBack, self.machine.user_id(), self.machine.device_id().as_str());
        if witness.device_id.as_ref().is_some_and(|latest| latest != self.machine.device_id()) {
            // The store is from before its device was last replaced.
            self.check_identity(&published).await?;
        } else {
            self.reconcile(published).await?;
            match self.drain_inbox().await {
                Ok(()) | Err(Fault::Outdated(_) | Fault::Stopped(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        self.require_new_device().await
    }

    pub async fn require_new_device(&self) -> Result<(), Fault> {
        let given_up_device = Some(self.machine.device_id().to_owned());
        Ok(self.store.set_lineage(Lineage { given_up_device, ..self.store.lineage().await? }).await?)
    }

    /// If it is interrupted, it is run again, and goes on with the same new device.
    pub async fn with_new_device(
        surroundings: Arc<Surroundings>,
        user: &UserId,
        store: GhostStore,
    ) -> Result<Self, Fault> {
        let mut ghost = Self::load(surroundings.clone(), user, store, true).await?;
        if ghost.store.lineage().await?.given_up_device.as_deref() == Some(ghost.machine.device_id()) {
            ghost.store.hold_back().await;
            ghost.machine.store().set_value(PUBLISHED, &false).await?;
            ghost.store.forget_device().await?;
            ghost = Self::load(surroundings.clone(), user, surroundings.lease(user).await?, true).await?;
        }
        ghost.machine.store().set_value(STOPPED, &None::<&str>).await?;
        ghost.check_identity(&Published::query(&Homeserver::new(&surroundings.transport, user), user).await?).await?;
        ghost.publish().await?;
        ghost.delete_other_devices().await?;
        if surroundings.config.key_backup {
            ghost.restore_room_keys(&ghost.backup_key().await?, |_, _| {}).await?;
        }
        ghost.store.set_lineage(Lineage { given_up_device: None, ..ghost.store.lineage().await? }).await?;
        Ok(ghost)
    }
}
