//! Key requests that the homeserver passes on to other homeservers.
//!
//! One of those may hang, so they are made outside the ghost's owner task. A call that needs one stops and says so,
//! and is run again once the response has been taken in.

use std::collections::HashSet;

use ruma::{OwnedDeviceId, OwnedTransactionId, OwnedUserId, UserId, api::client::keys::claim_keys::v3 as claim};
use tokio::time::Instant;

use super::{Ghost, devices::Queried};
use crate::{fault::Fault, homeserver::Homeserver};

/// Why a call did not get to its end.
pub enum Halt {
    Fault(Fault),
    Needs(Fetch),
}

impl<E: Into<Fault>> From<E> for Halt {
    fn from(fault: E) -> Self {
        Self::Fault(fault.into())
    }
}

pub enum Fetch {
    Devices(Vec<OwnedUserId>),
    OneTimeKeys(OwnedTransactionId, claim::Request),
}

pub enum Fetched {
    Devices(Vec<Queried>),
    OneTimeKeys(OwnedTransactionId, claim::Response),
}

/// What one call has fetched so far, so that it does not ask twice.
#[derive(Default)]
pub struct Asked {
    /// When its first read of the room began. What it has fetched is no newer than that.
    pub began_at: Option<Instant>,
    pub answered: HashSet<OwnedUserId>,
    unreachable: HashSet<OwnedUserId>,
    claimed: HashSet<(OwnedUserId, OwnedDeviceId)>,
}

impl Fetch {
    pub async fn run(self, homeserver: &Homeserver) -> Result<Fetched, Fault> {
        Ok(match self {
            Self::Devices(users) => Fetched::Devices(Queried::of(homeserver, &users).await?),
            Self::OneTimeKeys(id, wanted) => Fetched::OneTimeKeys(id, homeserver.claim_keys(&wanted).await?),
        })
    }
}

impl Ghost {
    pub async fn take_in_fetched(&mut self, fetched: Fetched, asked: &mut Asked) -> Result<(), Fault> {
        match fetched {
            Fetched::OneTimeKeys(id, claimed) => self.machine.mark_request_as_sent(&id, &claimed).await?,
            Fetched::Devices(responses) => {
                for queried in responses {
                    asked.unreachable.extend(queried.unreachable().cloned());
                    asked.answered.extend(self.take_in_devices(queried).await?);
                }
            }
        }
        Ok(())
    }

    /// Makes sure that the devices of `users` are current, unless their homeserver does not answer.
    pub async fn need_devices(&mut self, users: &[&UserId], asked: &Asked) -> Result<(), Halt> {
        let (local, mut remote) = self.by_server(users);
        self.refresh_devices(&local).await?;
        remote.retain(|user| !asked.unreachable.contains(*user) && !self.devices.is_current(user));
        if remote.is_empty() {
            Ok(())
        } else {
            Err(Halt::Needs(Fetch::Devices(remote.into_iter().map(Into::into).collect())))
        }
    }

    /// Starts an Olm session with each of their devices that has none, and a key left.
    pub async fn need_sessions(&mut self, users: &[&UserId], asked: &mut Asked) -> Result<(), Halt> {
        let (local, remote) = self.by_server(users);
        if let Some((id, wanted)) = self.machine.get_missing_sessions(local.into_iter()).await? {
            let claimed = self.homeserver.claim_keys(&wanted).await?;
            self.machine.mark_request_as_sent(&id, &claimed).await?;
        }
        let Some((id, wanted)) = self.machine.get_missing_sessions(remote.into_iter()).await? else { return Ok(()) };
        let claimed_before = asked.claimed.len();
        for (user, devices) in &wanted.one_time_keys {
            asked.claimed.extend(devices.keys().map(|device| (user.clone(), device.clone())));
        }
        if asked.claimed.len() == claimed_before { Ok(()) } else { Err(Halt::Needs(Fetch::OneTimeKeys(id, wanted))) }
    }

    /// The users of the ghost's own homeserver, and the others.
    fn by_server<'a>(&self, users: &[&'a UserId]) -> (Vec<&'a UserId>, Vec<&'a UserId>) {
        users.iter().partition(|user| user.server_name() == self.machine.user_id().server_name())
    }
}
