//! Changes to the agents in `sotto.toml`.

use anyhow::{Context, Result};
use sotto_common::{layout::Layout, settings};
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::Config;

/// Applies `change` to the table of agents, and saves the file only if the result is valid.
pub fn agents(layout: &Layout, change: impl FnOnce(&mut dyn TableLike) -> Result<()>) -> Result<Config> {
    let change = |file: &mut DocumentMut| {
        let last_comments = file.trailing().as_str().unwrap_or_default().to_owned();
        let mut no_agents = Table::new();
        no_agents.set_implicit(true);
        let agents = file.entry("agents").or_insert(Item::Table(no_agents));
        change(agents.as_table_like_mut().context("`agents` in sotto.toml is not a table")?)?;
        // The comments that ended the file are about the table that did, not about a new one.
        let tables =
            agents.as_table_mut().into_iter().flat_map(Table::iter_mut).filter_map(|(_, agent)| agent.as_table_mut());
        if let Some(new) =
            tables.filter(|agent| agent.position().is_none() && !agent.is_implicit() && !agent.is_dotted()).last()
        {
            new.decor_mut().set_prefix(last_comments + "\n");
            file.set_trailing("");
        }
        Ok(())
    };
    settings::edit(&layout.app_settings(), change, |file| file.read(|top| Config::read(layout, top)))
}
