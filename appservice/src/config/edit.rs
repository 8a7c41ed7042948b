//! Changes to the agents in `sotto.toml`.

use anyhow::{Context, Result};
use sotto_common::{layout::Layout, settings};
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::Config;

/// Applies `change` to the table of agents, and saves the file only if the result is valid.
pub fn agents(layout: &Layout, change: impl FnOnce(&mut dyn TableLike) -> Result<()>) -> Result<Config> {
    let change = |file: &mut DocumentMut| {
        let mut no_agents = Table::new();
        no_agents.set_implicit(true);
        let agents = file.entry("agents").or_insert(Item::Table(no_agents));
        change(agents.as_table_like_mut().context("`agents` in sotto.toml is not a table")?)
    };
    settings::edit(&layout.app_settings(), change, |file| file.read(|top| Config::read(layout, top)))
}
