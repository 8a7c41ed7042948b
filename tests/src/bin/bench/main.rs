//! Sotto's benchmark. `tests/bench` builds and runs it.
#![recursion_limit = "256"]

mod agent;
mod compare;
mod hot_path;
mod peers;
mod recap;
mod scale;
mod sender;
mod site;
mod stand_in;
mod usage;
mod wide;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(about = "Measures Sotto: beside its peers on Synapse, and alone on a fast stand-in for a homeserver")]
struct Options {
    /// What to measure [default: everything]
    parts: Vec<Part>,
    /// Where Sotto keeps its ledger and keys, on the stand-in
    #[arg(long, value_delimiter = ',', default_value = "sqlite,postgres")]
    database: Vec<Database>,
    /// Of `wide`, only the rows whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// Be one of the peers that `compare` starts
    #[arg(long, hide = true)]
    peer: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// A floor, a matrix-sdk bot and Sotto, each on its own Synapse
    Compare,
    /// An ordinary answer beside a recap of 50 and of 500, on Synapse
    Recap,
    /// Acknowledgements, beside a handler that commits one row
    Ack,
    /// Intake through derivation, beside a bare OlmMachine
    Intake,
    /// An answer's requests, a late key and a restart
    Latency,
    /// From 1 to 1,000 ghosts, and from 10 to 10,000 rooms
    Scale,
    /// Memory and the ledger's size under steady load, with retention running
    Soak,
    /// Each feature at two sizes
    Wide,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Database {
    Sqlite,
    Postgres,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Options { parts, database, only, peer } = Options::parse();
    if let Some(peer) = peer {
        return peers::serve(serde_json::from_str(&peer).unwrap()).await;
    }
    for part in if parts.is_empty() { Part::value_variants() } else { &parts } {
        if *part == Part::Compare {
            compare::run().await;
            continue;
        } else if *part == Part::Recap {
            recap::run().await;
            continue;
        }
        for &database in &database {
            println!("\n== {part:?} on {database:?}");
            match part {
                Part::Ack => hot_path::acknowledgement(database).await,
                Part::Intake => hot_path::intake(database).await,
                Part::Latency => hot_path::latency(database).await,
                Part::Scale => scale::ghosts_and_rooms(database).await,
                Part::Soak => scale::soak(database).await,
                Part::Wide | Part::Compare | Part::Recap => wide::run(database, &only).await,
            }
        }
    }
}
