//! Brings a ghost up from its store. Keys are stored first, then published, and never silently replaced.

use std::sync::Arc;

use matrix_sdk_crypto::{OlmMachine, store::CryptoStore};
use ruma::{DeviceId, UserId};

use super::{Ghost, Surroundings, identity::Published, recovery::revive};
use crate::{
    fault::Fault,
    homeserver::{Homeserver, Witness},
    store::GhostStore,
};

/// In the store: why the ghost is stopped, where a look at the homeserver would not show it.
pub const STOPPED: &str = "sotto.stopped";

impl Surroundings {
    pub(super) async fn lease(&self, ghost: &UserId) -> Result<GhostStore, Fault> {
        self.store.lease(ghost).await?.ok_or(Fault::Elsewhere)
    }
}

impl Ghost {
    /// A retired ghost comes back only if it `may_revive`.
    pub async fn provision(surroundings: Arc<Surroundings>, user: &UserId, may_revive: bool) -> Result<Self, Fault> {
        let store = surroundings.lease(user).await?;
        let as_user = Homeserver::new(&surroundings.transport, user);
        // An upload overwrites identity keys without a check, so look first.
        let (published, witness) =
            tokio::try_join!(Published::query(&as_user, user), async { Ok(as_user.witness().await?) })?;
        let mut ghost = match (witness.is_retired, store.lineage().await?.given_up_device.is_some()) {
            (true, _) if may_revive => revive(&surroundings, user).await?,
            (true, _) => return Err(Fault::Retired),
            (false, true) => Self::with_new_device(surroundings, user, store).await?,
            (false, false) => Self::resume(surroundings, user, store, published, &witness).await?,
        };
        ghost.chores.secure_soon();
        Ok(ghost)
    }

    async fn resume(
        surroundings: Arc<Surroundings>,
        user: &UserId,
        store: GhostStore,
        published: Published,
        witness: &Witness,
    ) -> Result<Self, Fault> {
        let mut ghost = Self::load(surroundings, user, store, published.is_empty()).await?;
        if let Some(Some(how)) = ghost.machine.store().get_value::<Option<String>>(STOPPED).await? {
            return Err(stopped(user, &how));
        }
        if ghost.is_rolled_back(witness).await? {
            ghost.give_up_device(published, witness).await?;
            return Self::with_new_device(ghost.surroundings, user, ghost.store).await;
        }
        ghost.reconcile(published).await?;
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
