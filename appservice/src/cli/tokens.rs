//! `sotto rotate-tokens`.

use std::fs;

use anyhow::{Result, ensure};
use sotto_common::{
    files,
    layout::Layout,
    settings::{SettingsFile, ensure_not_overridden, replace_secret},
};

use crate::config::{Config, registration::Registration};

pub fn new_token() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

/// If it is interrupted, running it again makes all the files agree.
pub fn rotate(layout: &Layout) -> Result<()> {
    let (config, old) = (Config::load(layout)?, Registration::load(&layout.registration())?);
    let is_plain = |token: &String| old.text.matches(token).count() == 1;
    ensure!(
        [&old.as_token, &old.hs_token].into_iter().all(is_plain),
        "each token must stand once in registration.yaml, as it is"
    );
    let has_sidecar = !config.sidecars.is_empty();
    if has_sidecar {
        SettingsFile::open(&layout.crypto_settings())?;
    }
    ["as_token", "hs_token"].into_iter().try_for_each(ensure_not_overridden)?;
    let (as_token, hs_token) = (new_token(), new_token());
    replace_secret(&layout.app_settings(), "as_token", &as_token)?;
    replace_secret(&layout.app_settings(), "hs_token", &hs_token)?;
    if has_sidecar {
        replace_secret(&layout.crypto_settings(), "as_token", &as_token)?;
    }
    let registration = old.text.replace(&old.as_token, &as_token).replace(&old.hs_token, &hs_token);
    files::write_private(&fs::canonicalize(layout.registration())?, registration.as_bytes())?;
    println!(
        "Both tokens are new. Give Synapse the new registration.yaml and any replica the new settings, and then \
        restart Synapse and Sotto. Work waits while they disagree."
    );
    Ok(())
}
