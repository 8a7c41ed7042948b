//! Brings a ghost up from its store. Keys are stored first, then published, and never silently replaced.

use std::sync::Arc;

use matrix_sdk_crypto::{OlmMachine, store::CryptoStore};
use ruma::{DeviceId, UserId};

use super::{Ghost, Surroundings, identity::Published};
use crate::{fault::Fault, homeserver::Homeserver, store::GhostStore};

/// In the store: why the ghost is stopped, where a look at the homeserver would not show it.
pub const STOPPED: &str = "sotto.stopped";

impl Surroundings {
    pub(super) async fn lease(&self, ghost: &UserId) -> Result<GhostStore, Fault> {
        self.store.lease(ghost).await?.ok_or(Fault::Elsewhere)
    }
}

impl Ghost {
    pub async fn provision(surroundings: Arc<Surroundings>, user: &UserId) -> Result<Self, Fault> {
        let store = surroundings.lease(user).await?;
        // An upload overwrites identity keys without a check, so look first.
        let published = Published::query(&Homeserver::new(&surroundings.transport, user), user).await?;
        let mut ghost = Self::load(surroundings, user, store, published.is_empty()).await?;
        if let Some(Some(how)) = ghost.machine.store().get_value::<Option<String>>(STOPPED).await? {
            return Err(stopped(user, &how));
        }
        ghost.reconcile(published).await?;
        ghost.chores.secure_soon();
        Ok(ghost)
    }

    /// Opens the ghost's machine. It makes a new device only if it `may_begin`.
    pub(super) async fn load(
        surroundings: Arc<Surroundings>,
        user: &UserId,
        store: GhostStore,
        may_begin: bool,
    ) -> Result<Self, Fault> {
        let device = match store.load_account().await? {
            Some(account) => account.device_id().to_owned(),
            None if may_begin => DeviceId::new(),
            None => return Err(stopped(user, "has keys on the homeserver but none in the store")),
        };
        let machine = OlmMachine::with_store(user, &device, store.clone(), None).await?;
        let homeserver = Homeserver::new(&surroundings.transport, user).on_device(&device);
        Ok(Self::new(surroundings, machine, store, homeserver))
    }
}

pub(super) fn stopped(user: &UserId, how: &str) -> Fault {
    Fault::Stopped(format!(
        "{user} {how}, so it is stopped. Stop the sidecar and run `sotto-crypto recover --dir DIR`; if that \
         cannot help, the last resort is `sotto-crypto reset {user} --discard-keys --dir DIR`"
    ))
}
