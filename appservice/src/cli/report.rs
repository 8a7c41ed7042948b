//! How the commands that look at an installation read it, and print what they find.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;
use sotto_common::{commands, sql::Database};

use super::Dir;
use crate::{clock, config::Config, ledger::SCHEMA, model::Timestamp};

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub dir: Dir,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Report {
    /// The settings, and the ledger for reading.
    pub async fn open(&self) -> Result<(Config, Database)> {
        let config = Config::load(&self.dir.layout())?;
        Database::inspect(&config.ledger, &SCHEMA).await.map(|database| (config, database))
    }

    pub fn print(&self, found: &impl Serialize, in_words: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(found)? } else { in_words() };
        commands::print((printable(&text) + "\n").as_bytes())
    }
}

/// Agents and other servers choose some of what is printed, and a terminal obeys control characters.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "?")
}

pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(head).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// How long ago, in its two largest units.
pub fn age(moment: Timestamp) -> String {
    let age = humantime::format_duration(Duration::from_secs(clock::now().since(moment).as_secs())).to_string();
    age.split(' ').take(2).collect()
}
