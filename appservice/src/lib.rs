//! Sotto's appservice. It holds no keys.
//!
//! A mention passes through four stages, which meet only in the `ledger`:
//! `intake` records it, `derive` opens it, `delegate` asks the agent, and `reply` posts the answer.
//! The first two share `admission`, which turns a message into jobs.
//!
//! A stage reads its facts, has `policy` decide, and writes the effects. `model` has the types.
//! `homeserver`, `sidecar` and `backend` are the doors to the outside.
#![recursion_limit = "256"]

#[macro_use(sql, values)]
extern crate sotto_common;

mod admission;
mod backend;
pub mod cli;
mod clock;
mod config;
mod delegate;
mod derive;
mod dispatch;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod homeserver;
mod intake;
mod ledger;
mod memory;
mod model;
mod operator;
mod policy;
mod readiness;
mod reply;
mod retry;
mod rollback;
mod service;
mod sidecar;
mod telemetry;
#[cfg(test)]
mod tests;
