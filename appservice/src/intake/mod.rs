//! The first stage: events reach the ledger, by the homeserver's push or by reading the room.

pub mod api;
pub mod catch_up;
pub mod memberships;
pub mod moderators;
