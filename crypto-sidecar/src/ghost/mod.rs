//! One ghost: its Olm machine, and what is known about the people it talks to.

mod awaited;
mod backup;
mod chores;
mod devices;
mod identity;
mod inbox;
mod key_requests;
mod open;
mod owner;
mod provision;
mod recovery;
mod remote;
mod repair;
mod rollback;
mod seal;
mod shared_history;
mod to_device;
mod verification;
mod verification_room;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

pub use identity::identity;
use lru::LruCache;
use matrix_sdk_crypto::OlmMachine;
pub use open::{OpenOptions, Opening};
pub use owner::{Condition, Handle};
pub use recovery::{Recovered, recover, reset, retire};
use ruma::OwnedRoomId;
pub use seal::{Audience, SealEvent};
pub use shared_history::Invite;
use sotto_common::homeserver::Transport;
use sotto_proto::KeyLanded;
use tokio::{sync::broadcast, time::Instant};

use crate::{
    config::Config,
    findings::Findings,
    homeserver::{Homeserver, Roster},
    store::{GhostStore, KeyStore, RecoveryKey},
};

/// How old a read of members or devices may be when it is relied on.
pub const FRESHNESS: Duration = Duration::from_secs(5);

/// Forgetting a room costs one new Megolm session.
const MAX_ROOMS: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();
/// A watcher that falls further behind is cut off, and then retries everything.
const MAX_UNANNOUNCED_KEYS: usize = 1_024;

/// What all ghosts share.
pub struct Surroundings {
    pub store: KeyStore,
    recovery_key: RecoveryKey,
    transport: Transport,
    pub roster: Roster,
    pub config: Config,
    pub findings: Findings,
    /// `None` says that a ghost has forgotten which keys it awaits.
    pub landed: broadcast::Sender<Option<KeyLanded>>,
}

impl Surroundings {
    pub fn new(config: Config, store: KeyStore, recovery_key: RecoveryKey, transport: Transport) -> Self {
        let (roster, landed) = (Roster::new(&transport), broadcast::Sender::new(MAX_UNANNOUNCED_KEYS));
        Self { store, recovery_key, transport, roster, config, findings: Findings::default(), landed }
    }
}

/// Only the ghost's owner task touches this, and it never drops one of these futures halfway:
/// a machine that is interrupted can lose a room key.
struct Ghost {
    surroundings: Arc<Surroundings>,
    machine: OlmMachine,
    store: GhostStore,
    homeserver: Homeserver,
    inbox: inbox::Inbox,
    awaited: awaited::Awaited,
    devices: devices::DeviceLists,
    rooms: LruCache<OwnedRoomId, seal::Room>,
    reconciled_at: Instant,
    chores: chores::Chores,
    repairs: repair::Repairs,
    verification: Option<verification::Flow>,
}

impl Ghost {
    fn new(surroundings: Arc<Surroundings>, machine: OlmMachine, store: GhostStore, homeserver: Homeserver) -> Self {
        Self {
            surroundings,
            machine,
            store,
            homeserver,
            inbox: Default::default(),
            awaited: Default::default(),
            devices: devices::DeviceLists::new(),
            rooms: LruCache::sparse(MAX_ROOMS),
            reconciled_at: Instant::now(),
            chores: Default::default(),
            repairs: Default::default(),
            verification: None,
        }
    }
}

/// The moment `age` ago, or now if the clock does not reach back so far: later is always the safe side.
pub fn ago(age: Duration) -> Instant {
    let now = Instant::now();
    now.checked_sub(age).unwrap_or(now)
}
