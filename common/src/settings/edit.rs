//! Changes to a settings file that keep the rest of it as its operator wrote it.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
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
    let settings = read(SettingsFile::parse(path, text.clone())?).context("nothing was changed")?;
    files::write_private(&fs::canonicalize(path)?, text.as_bytes()).map(|()| settings)
}

/// Fails if the environment would override a new value for the secret `key`.
pub fn ensure_not_overridden(key: &str) -> Result<()> {
    for variable in ["", "_FILE"].map(|suffix| format!("SOTTO_{}{suffix}", key.to_uppercase())) {
        ensure!(
            std::env::var_os(&variable).is_none_or(|value| value.is_empty()),
            "{variable} is set, and would override a new `{key}`; nothing was changed"
        );
    }
    Ok(())
}

/// Puts a new value where the secret `key` is kept: in the settings, or in the file that they name.
pub fn replace_secret(path: &Path, key: &str, secret: &str) -> Result<()> {
    let replace = |settings: &mut DocumentMut| {
        if let Some(file) = settings.get(&format!("{key}_file")).and_then(|file| file.as_str()) {
            return files::write_private(&fs::canonicalize(path.with_file_name("").join(file))?, secret.as_bytes());
        }
        let old = settings.get_mut(key).and_then(|old| old.as_value_mut());
        let old = old.with_context(|| format!("`{key}` is not set in {}", path.display()))?;
        let comments = old.decor().clone();
        *old = secret.into();
        *old.decor_mut() = comments;
        Ok(())
    };
    edit(path, replace, |_| Ok(()))
}
