//! Sotto's appservice. It holds no keys.
//!
//! A mention passes through four stages, which meet only in the `ledger`:
//! `intake` records it, `derive` opens it, `delegate` asks the agent, and `reply` posts the answer.
//! `homeserver`, `sidecar` and `backend` are the doors to the outside. `model` has the types and `policy` the decisions.
#![recursion_limit = "256"]

#[macro_use(sql, values)]
extern crate sotto_common;

mod backend;
pub mod cli;
mod clock;
mod config;
mod context;
mod delegate;
mod derive;
mod dispatch;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod homeserver;
mod intake;
mod ledger;
mod model;
mod policy;
mod reply;
mod service;
mod sidecar;
mod telemetry;
