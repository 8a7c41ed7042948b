//! The commands that both programs have, and that need no installation.

use std::io::stdout;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use crate::settings::Format;

/// Each prints to standard output.
#[derive(Subcommand)]
pub enum About {
    /// Describe every setting
    Settings {
        /// In which form
        #[arg(long, value_enum, default_value_t = Format::Markdown)]
        format: Format,
    },
    /// Print completions for a shell
    #[command(after_help = "Example:\n  sotto completions bash > ~/.local/share/bash-completion/completions/sotto")]
    Completions {
        /// The shell
        shell: Shell,
    },
}

impl About {
    /// `C` is the program's command line.
    pub fn run<C: CommandFactory>(self, describe: fn(Format) -> Result<String>) -> Result<()> {
        let text = match self {
            Self::Settings { format } => describe(format)?.into_bytes(),
            Self::Completions { shell } => {
                let (mut command, mut text) = (C::command(), Vec::new());
                let name = command.get_name().to_owned();
                clap_complete::generate(shell, &mut command, name, &mut text);
                text
            }
        };
        print(&text)
    }
}

/// Writes to standard output. A reader that has had enough, as `head` has, is no failure.
pub fn print(text: &[u8]) -> Result<()> {
    match std::io::Write::write_all(&mut stdout(), text) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
