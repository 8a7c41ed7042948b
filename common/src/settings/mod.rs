//! Reads a TOML settings file, with `SOTTO_<KEY>` overrides, and reports every mistake at once.

mod edit;
mod values;

use std::{cell::RefCell, fs, path::Path};

use anyhow::{Context, Result, anyhow, bail};
pub use edit::edit;
use secrecy::SecretString;
use toml_edit::{Document, Item, TableLike, Value};
use tracing::level_filters::LevelFilter;
use url::Url;
pub use values::{Name, ServerName, Setting};

use crate::{
    homeserver::Transport,
    namespace::{DEFAULT_GHOST_PREFIX, Namespace},
};

/// A settings file, and the mistakes found in it so far.
pub struct SettingsFile {
    name: String,
    document: Document<String>,
    mistakes: RefCell<Vec<String>>,
}

impl SettingsFile {
    /// Reads and parses the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let bytes = fs::read(path).with_context(|| format!("cannot read {name} (`sotto init` writes it)"))?;
        let text = String::from_utf8(bytes).map_err(|_| anyhow!("{name} is not UTF-8 text; save it as UTF-8"))?;
        Self::parse(name, text)
    }

    /// Parses `text`, calling it `name` in errors.
    pub fn parse(name: String, text: String) -> Result<Self> {
        // The parser's own rendering quotes the line, which may hold a token.
        let document = Document::parse(text.clone()).map_err(|error| {
            anyhow!("{name}:{}: {}", line_at(&text, error.span().map_or(0, |span| span.start)), error.message())
        })?;
        Ok(Self { name, document, mistakes: RefCell::default() })
    }

    /// Runs `read` over the top-level keys. It reads every key before it gives up on one, by returning `None`.
    pub fn read<T>(self, read: impl FnOnce(&mut Section) -> Option<T>) -> Result<T> {
        let table = self.document.as_table();
        let settings = Section { file: &self, table, path: String::new(), offset: 0, known: Vec::new() }.run(read);
        match (settings, self.mistakes.into_inner()) {
            (Some(settings), mistakes) if mistakes.is_empty() => Ok(settings),
            (_, mistakes) => bail!("the settings are not valid:\n  {}", mistakes.join("\n  ")),
        }
    }
}

/// One table of a settings file.
pub struct Section<'a> {
    file: &'a SettingsFile,
    table: &'a dyn TableLike,
    path: String,
    offset: usize,
    known: Vec<&'static str>,
}

impl Section<'_> {
    /// The value of `key`, if it is set and valid. An empty value counts as not set.
    pub fn optional<T: Setting>(&mut self, key: &'static str) -> Option<T> {
        self.known.push(key);
        let text = self.text(key)?;
        T::parse(&text).map_err(|problem| self.reject(key, &problem)).ok()
    }

    /// The value of `key`, or `default`.
    pub fn or<T: Setting>(&mut self, key: &'static str, default: T) -> T {
        self.optional(key).unwrap_or(default)
    }

    /// The value of `key`, whose absence is a mistake.
    pub fn required<T: Setting>(&mut self, key: &'static str) -> Option<T> {
        let mistakes = self.file.mistakes.borrow().len();
        let value = self.optional(key);
        if value.is_none() && self.file.mistakes.borrow().len() == mistakes {
            self.reject(key, "this setting is required");
        }
        value
    }

    /// The values at `key`, if it is set: an array, or one string with commas between them.
    pub fn list<T: Setting>(&mut self, key: &'static str) -> Option<Vec<T>> {
        self.known.push(key);
        let values = match self.table.get(key).and_then(Item::as_array).filter(|_| self.variable(key).is_none()) {
            Some(array) => {
                let not_text = || r#"expected a list of strings, like ["a", "b"]"#;
                array.iter().map(|item| T::parse(item.as_str().ok_or_else(not_text)?)).collect()
            }
            None => self.text(key)?.split(',').map(|text| T::parse(text.trim())).collect::<Result<_, _>>(),
        };
        values.map_err(|problem| self.reject(key, &problem)).ok()
    }

    /// Runs `read` over each table `[key.NAME]`.
    pub fn tables<N: Setting, T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(N, &mut Section) -> Option<T>,
    ) -> Vec<T> {
        self.known.push(key);
        let Some(item) = self.table.get(key) else { return Vec::new() };
        let Some(table) = item.as_table_like() else {
            self.reject(key, &format!("expected tables, like [{key}.NAME]"));
            return Vec::new();
        };
        let parent = self.child(key, table);
        let read_one = |(name, item): (&str, &Item)| {
            let table = item.as_table_like().ok_or_else(|| format!("expected a table, like [{key}.{name}]"));
            let named = table.and_then(|table| Ok((N::parse(name)?, table)));
            let (valid_name, table) = named.map_err(|problem| parent.reject(name, &problem)).ok()?;
            parent.child(name, table).run(|section| read(valid_name, section))
        };
        table.iter().filter_map(read_one).collect()
    }

    /// Records a mistake in `key`, at the place that set it.
    pub fn reject(&self, key: &str, problem: &str) {
        let mistake = match self.variable(key) {
            Some((variable, _)) => format!("{variable}: {problem}"),
            None => {
                let line = line_at(self.file.document.raw(), self.offset_of(key));
                format!("{}:{line}: `{}{key}`: {problem}", self.file.name, self.path)
            }
        };
        self.file.mistakes.borrow_mut().push(mistake);
    }

    fn run<T>(mut self, read: impl FnOnce(&mut Section) -> Option<T>) -> Option<T> {
        let value = read(&mut self);
        for (key, _) in self.table.iter().filter(|(key, _)| !self.known.contains(key)) {
            let nearest = self.known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, key));
            self.reject(key, &format!("no such setting; the nearest is `{}`", nearest.unwrap_or(&"")));
        }
        value
    }

    fn child<'a>(&'a self, key: &str, table: &'a dyn TableLike) -> Section<'a> {
        let path = format!("{}{key}.", self.path);
        Section { file: self.file, table, path, offset: self.offset_of(key), known: Vec::new() }
    }

    fn offset_of(&self, key: &str) -> usize {
        self.table.key(key).and_then(|key| key.span()).map_or(self.offset, |span| span.start)
    }

    fn variable(&self, key: &str) -> Option<(String, String)> {
        let name = self.path.is_empty().then(|| format!("SOTTO_{}", key.to_uppercase()))?;
        let value = std::env::var(&name).ok().filter(|_| self.known.contains(&key))?;
        Some((name, value))
    }

    fn text(&self, key: &str) -> Option<String> {
        let text = match self.variable(key) {
            Some((_, value)) => value,
            None => match self.table.get(key)?.as_value() {
                Some(Value::String(text)) => text.value().clone(),
                Some(Value::Integer(number)) => number.value().to_string(),
                Some(Value::Boolean(flag)) => flag.value().to_string(),
                _ => {
                    self.reject(key, "expected a string, a whole number, or true or false");
                    return None;
                }
            },
        };
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// The settings that both processes have, each in its own file.
#[derive(Clone, Debug)]
pub struct SharedSettings {
    /// The homeserver's client API.
    pub homeserver: Url,
    /// Which users are ghosts.
    pub namespace: Namespace,
    /// The token that Sotto shows to the homeserver.
    pub as_token: SecretString,
    /// The most verbose level that is logged.
    pub log_level: LevelFilter,
}

impl SharedSettings {
    /// The way to the homeserver that these settings describe.
    pub fn transport(&self) -> Result<Transport> {
        Transport::new(self.homeserver.clone(), &self.as_token)
    }

    /// Reads them from the top of a file.
    pub fn read(section: &mut Section) -> Option<Self> {
        let homeserver = section.required("homeserver");
        let server = section.required::<ServerName>("server_name");
        let prefix = section.or("ghost_prefix", Name(DEFAULT_GHOST_PREFIX.into()));
        let as_token = section.required("as_token");
        let log_level = section.or("log_level", LevelFilter::INFO);
        let namespace = Namespace { prefix: prefix.0, server: server?.0 };
        Some(Self { homeserver: homeserver?, namespace, as_token: as_token?, log_level })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn read(text: &str) -> Result<(Duration, Vec<Url>), String> {
        let read = |top: &mut Section| {
            let wait = top.or("key_wait", Duration::from_secs(1));
            Some((wait, top.tables("agents", |_: Name, agent| agent.required("url"))))
        };
        SettingsFile::parse("x.toml".into(), text.into()).and_then(|file| file.read(read)).map_err(|e| e.to_string())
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
