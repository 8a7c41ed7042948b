//! `registration.yaml`, which the homeserver reads. Sotto reads it only to check it and to change its tokens.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Registration {
    pub id: String,
    pub as_token: String,
    pub hs_token: String,
    #[serde(skip)]
    pub text: String,
}

impl Registration {
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {name} as UTF-8 text"))?;
        // The parser's own message quotes the line, which may hold a token.
        let parsed: Self = serde_saphyr::from_str(&text).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            anyhow!("{name}:{line}: expected YAML with `id`, `as_token` and `hs_token`")
        })?;
        Ok(Self { text, ..parsed })
    }
}
