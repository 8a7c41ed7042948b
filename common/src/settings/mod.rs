//! Reads a TOML settings file, with `SOTTO_<KEY>` overrides, and reports every mistake at once.
//!
//! A setting is declared by the call that reads it, so the reference and the schema come from those calls too.

mod edit;
mod reference;
mod section;
mod shared;
mod snapshot;
mod values;

use std::{
    cell::RefCell,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
pub use edit::{edit, ensure_not_overridden, replace_secret};
pub use reference::Format;
pub use section::Section;
pub use shared::SharedSettings;
pub use snapshot::Snapshot;
use toml_edit::Document;
pub use values::{Form, Name, ServerName, Setting};

/// A settings file, and the mistakes found in it so far.
pub struct SettingsFile {
    path: PathBuf,
    document: Document<String>,
    mistakes: RefCell<Vec<String>>,
    /// The unknown keys of tables, each with the place of its mistake.
    strays: RefCell<Vec<(String, usize)>>,
    snapshot: RefCell<Snapshot>,
    /// Filled, instead of reading anything, when the settings are to be described.
    reference: Option<RefCell<Vec<reference::Entry>>>,
}

impl SettingsFile {
    /// Reads and parses the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).with_context(|| format!("cannot read {name} (`sotto init` writes it)"))?;
        let text = String::from_utf8(bytes).map_err(|_| anyhow!("{name} is not UTF-8 text; save it as UTF-8"))?;
        Self::parse(path, text)
    }

    /// Parses `text`, as if it were the file at `path`.
    pub fn parse(path: &Path, text: String) -> Result<Self> {
        // The parser's own rendering quotes the line, which may hold a token.
        let document = Document::parse(text.clone()).map_err(|error| {
            anyhow!(
                "{}:{}: {}",
                path.display(),
                line_at(&text, error.span().map_or(0, |span| span.start)),
                error.message()
            )
        })?;
        let (mistakes, strays, snapshot) = Default::default();
        Ok(Self { path: path.into(), document, mistakes, strays, snapshot, reference: None })
    }

    /// Runs `read` over the top-level keys. It reads every key before it gives up on one, by returning `None`.
    pub fn read<T>(self, read: impl FnOnce(&mut Section) -> Option<T>) -> Result<T> {
        let settings = Section::top(&self).run(read);
        match (settings, self.mistakes.into_inner()) {
            (Some(settings), mistakes) if mistakes.is_empty() => Ok(settings),
            (_, mistakes) => bail!("the settings are not valid:\n  {}", mistakes.join("\n  ")),
        }
    }

    /// Describes every setting that `read` reads from the file called `name`.
    pub fn describe<T>(name: &str, format: Format, read: impl FnOnce(&mut Section) -> Option<T>) -> Result<String> {
        let file = Self { reference: Some(RefCell::default()), ..Self::parse(name.as_ref(), String::new())? };
        Section::top(&file).run(read);
        Ok(format.render(name, &file.reference.unwrap_or_default().into_inner()))
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use secrecy::{ExposeSecret, SecretString};
    use url::Url;

    use super::*;

    fn read(text: &str) -> Result<(Duration, Vec<Url>), String> {
        let read = |top: &mut Section| {
            let wait = top.or("key_wait", Duration::from_secs(1), "");
            Some((wait, top.tables("agents", |_: Name, agent| agent.required("url", ""))))
        };
        SettingsFile::parse("x.toml".as_ref(), text.into()).and_then(|file| file.read(read)).map_err(|e| e.to_string())
    }

    #[test]
    fn a_secret_comes_from_its_key_or_from_a_file_however_that_was_saved() {
        let folder = tempfile::tempdir().unwrap();
        let read = |text: &str| {
            let file = SettingsFile::parse(&folder.path().join("x.toml"), text.into()).unwrap();
            let secret = file.read(|top| top.required::<SecretString>("token", ""));
            secret.map_or_else(|error| error.to_string(), |secret| secret.expose_secret().into())
        };
        fs::write(folder.path().join("token"), "\u{feff}hunter2\r\n").unwrap();
        assert_eq!([read("token = 'hunter2'"), read("token_file = 'token'")], ["hunter2"; 2]);
        assert!(read("token = 'a'\ntoken_file = 'token'").contains(":2: `token_file`: set this or `token`, not both"));
        assert!(read("token_file = 'missing'").contains(":1: `token_file`: cannot read"));
    }

    #[test]
    fn every_mistake_is_reported_with_its_line_and_the_nearest_key() {
        let report = read("key_wiat = '3s'\nkey_wait = 3\n[agents.a]\nulr = 'http://a'\n").unwrap_err();
        for expected in [
            "x.toml:1: `key_wiat`: no such setting; the nearest is `key_wait`",
            "x.toml:2: `key_wait`: expected a duration",
            "x.toml:3: `agents.a.url`: this setting is required",
            "x.toml:4: `agents.a.ulr`: no such setting; the nearest is `url`",
        ] {
            assert!(report.contains(expected), "{expected} is not in {report}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let clean = "key_wait = \"3s\"\n[agents.a]\nurl = \"http://a\"\n";
        assert_eq!(read(clean).unwrap().0, Duration::from_secs(3));
        assert_eq!(read(&format!("\u{feff}{}", clean.replace('\n', "\r\n").replace('"', "'"))), read(clean));
    }

    #[test]
    fn a_syntax_error_names_its_line_without_quoting_it() {
        let report = read("\nas_token = \"hunter2\n").unwrap_err();
        assert!(report.starts_with("x.toml:2: ") && !report.contains("hunter2"), "{report}");
    }
}
