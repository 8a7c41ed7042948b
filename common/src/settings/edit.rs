//! Changes to a settings file that keep the rest of it as its operator wrote it.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use toml_edit::DocumentMut;

use super::SettingsFile;
use crate::files;

/// Applies `change`, and saves the file only if `read` accepts the result.
pub fn edit<T>(
    path: &Path,
    change: impl FnOnce(&mut DocumentMut) -> Result<()>,
    read: impl FnOnce(SettingsFile) -> Result<T>,
) -> Result<T> {
    // For its errors, which name a syntax error's line without quoting it.
    SettingsFile::open(path)?;
    let lock = files::touch_private(&path.with_extension("lock"))?;
    lock.lock()?;
    let mut document = fs::read_to_string(path)?.parse().ok().context("the settings changed; try again")?;
    change(&mut document)?;
    let text = document.to_string();
    let settings =
        read(SettingsFile::parse(path.display().to_string(), text.clone())?).context("nothing was changed")?;
    files::write_private(&fs::canonicalize(path)?, text.as_bytes()).map(|()| settings)
}
