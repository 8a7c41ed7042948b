//! Changes to `sotto.toml` that keep the rest of the file as its operator wrote it.

use std::fs;

use anyhow::{Context, Result};
use sotto_common::{files, layout::Layout, settings::SettingsFile};
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::Config;

/// Applies `change` to the table of agents, and saves the file only if the result is valid.
pub fn agents(layout: &Layout, change: impl FnOnce(&mut dyn TableLike) -> Result<()>) -> Result<Config> {
    let path = layout.app_settings();
    // For its errors, which name a syntax error's line without quoting it.
    SettingsFile::open(&path)?;
    let lock = files::touch_private(&path.with_extension("lock"))?;
    lock.lock()?;

    let mut document: DocumentMut =
        fs::read_to_string(&path)?.parse().ok().context("the settings changed; try again")?;
    let mut no_agents = Table::new();
    no_agents.set_implicit(true);
    let agents = document.entry("agents").or_insert(Item::Table(no_agents));
    change(agents.as_table_like_mut().with_context(|| format!("`agents` in {} is not a table", path.display()))?)?;

    let text = document.to_string();
    let config = Config::read(layout, SettingsFile::parse(path.display().to_string(), text.clone())?);
    let config = config.context("nothing was changed")?;
    files::write_private(&fs::canonicalize(path)?, text.as_bytes())?;
    Ok(config)
}
