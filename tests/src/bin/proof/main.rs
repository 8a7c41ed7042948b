//! The two long proofs. `tests/storm` and `tests/two-homeservers` run them.
#![recursion_limit = "256"]

mod rollbacks;
mod stack;
mod storm;
mod two_homeservers;
mod weather;

use clap::Parser;

#[derive(Parser)]
enum Proof {
    /// Sends mentions while processes die and the network misbehaves, and then checks the promises
    Storm(storm::Options),
    /// Proves each claim about compose.yaml
    TwoHomeservers,
}

#[tokio::main]
async fn main() {
    match Proof::parse() {
        Proof::Storm(options) => storm::run(options).await,
        Proof::TwoHomeservers => two_homeservers::run().await,
    }
}
