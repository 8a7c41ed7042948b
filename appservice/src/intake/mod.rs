//! The first stage: events reach the ledger, by the homeserver's push or by reading the room.

pub mod api;
pub mod catch_up;
mod ciphertexts;
pub mod history_requests;
pub mod memberships;
pub mod moderators;
mod record;
pub mod rooms;

pub use ciphertexts::Ciphertexts;
pub use record::{Page, Push, Recorder};
