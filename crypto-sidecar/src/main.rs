//! The `sotto-crypto` command.

use clap::Parser;

fn main() -> std::process::ExitCode {
    sotto_common::process::run(sotto_crypto::cli::Command::parse().run())
}
