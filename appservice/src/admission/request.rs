//! A message whose sender is vouched for. Admission takes nothing else.

use crate::{
    model::{UserId, job::Arrival},
    policy::routing::Routed,
    sidecar::Authenticated,
};

pub struct Request {
    routed: Routed,
    /// The ghosts that have authenticated it, if it came encrypted.
    vouched_by: Vec<UserId>,
}

impl Request {
    /// The homeserver's word counts only for a message that came in the clear, and then only in a clear room.
    pub fn clear(routed: Routed) -> Self {
        Self { routed, vouched_by: Vec::new() }
    }

    /// `None` if no ghost has authenticated it.
    pub fn decrypted(routed: Routed, proofs: &[Authenticated]) -> Option<Self> {
        let vouched_by = Vec::from_iter(proofs.iter().map(|proof| proof.ghost().clone()));
        (!vouched_by.is_empty()).then_some(Self { routed, vouched_by })
    }

    pub fn routed(&self) -> &Routed {
        &self.routed
    }

    /// Whether the ghost may act on it.
    pub fn counts_for(&self, ghost: &UserId) -> bool {
        self.routed.origin.arrived_as == Arrival::Clear || self.vouched_by.contains(ghost)
    }
}
