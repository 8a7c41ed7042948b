//! Whole-system tests: the real binaries, between a real Synapse and an agent on the official A2A SDK.
#![recursion_limit = "256"]

mod catch_up;
mod commands;
mod delegation;
mod derivation;
mod devices;
mod intake;
mod missing_keys;
mod replies;
mod rooms;
mod sealing;

const ENVELOPES: &str = "bridge_encrypted_intake";
const JOBS: &str = "bridge_delegations";
const KEYLESS: &str = "keyless_since IS NOT NULL";
