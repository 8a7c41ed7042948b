//! The `sotto` command.

use clap::Parser;

fn main() -> std::process::ExitCode {
    sotto_common::process::run(sotto::cli::Command::parse().run())
}
