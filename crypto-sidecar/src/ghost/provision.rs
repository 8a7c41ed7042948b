//! Brings a ghost up from its store. Keys are stored first, then published, and never silently replaced.

use std::sync::Arc;

use matrix_sdk_crypto::{OlmMachine, store::CryptoStore};
use ruma::{DeviceId, UserId};

use super::{Ghost, Surroundings, identity::Published};
use crate::{fault::Fault, homeserver::Homeserver};

/// In the store: why the ghost is stopped, where a look at the homeserver would not show it.
pub const STOPPED: &str = "sotto.stopped";

impl Ghost {
    pub async fn provision(surroundings: Arc<Surroundings>, user: &UserId) -> Result<Self, Fault> {
        // An upload overwrites identity keys without a check, so look first.
        let published = Published::query(&Homeserver::new(&surroundings.transport, user), user).await?;
        let mut ghost = Self::load(surroundings, user, published.is_empty()).await?;
        if let Some(Some(how)) = ghost.machine.store().get_value::<Option<String>>(STOPPED).await? {
            return Err(stopped(user, &how));
        }
        ghost.reconcile(published).await?;
        ghost.chores.secure_soon();
        Ok(ghost)
    }

    /// Opens the ghost's machine. It makes a new device only if it `may_begin`.
    pub(super) async fn load(surroundings: Arc<Surroundings>, user: &UserId, may_begin: bool) -> Result<Self, Fault> {
        let lost = || stopped(user, "has keys on the homeserver but none in the store");
        if !may_begin && !surroundings.store.has(user) {
            return Err(lost());
        }
        let store = surroundings.store.of(user).await?;
        let device = match store.load_account().await.map_err(|error| Fault::Store(error.to_string()))? {
            Some(account) => account.device_id().to_owned(),
            None if may_begin => DeviceId::new(),
            None => return Err(lost()),
        };
        let machine = OlmMachine::with_store(user, &device, store, None).await?;
        let homeserver = Homeserver::new(&surroundings.transport, user).on_device(&device);
        Ok(Self::new(surroundings, machine, homeserver))
    }
}

pub(super) fn stopped(user: &UserId, how: &str) -> Fault {
    Fault::Stopped(format!(
        "{user} {how}, so it is stopped. Stop the sidecar and run `sotto-crypto recover --dir DIR`; if that \
         cannot help, the last resort is `sotto-crypto reset {user} --discard-keys --dir DIR`"
    ))
}
