//! Sotto's crypto sidecar. It alone owns the ghosts' devices, their sync, decryption and outbound Megolm.
//!
//! A call enters at `service`, is queued to its ghost's one owner task in `ghost`, and reaches the
//! outside through `homeserver` and `store`.
#![recursion_limit = "256"]

#[macro_use(sql, values)]
extern crate sotto_common;

pub mod cli;
mod config;
mod fault;
mod findings;
mod ghost;
mod homeserver;
mod service;
mod store;
