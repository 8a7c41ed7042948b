//! One table of a settings file. Each way to read a key also takes the sentence that documents it.

use std::path::PathBuf;

use toml_edit::{Item, TableLike, Value};

use super::{Form, Setting, SettingsFile, Snapshot, line_at, reference::Entry};
use crate::files;

const UNKNOWN: &str = "no such setting";

/// One table of a settings file.
pub struct Section<'a> {
    file: &'a SettingsFile,
    table: &'a dyn TableLike,
    path: String,
    offset: usize,
    known: Vec<String>,
}

impl<'f> Section<'f> {
    pub(super) fn top(file: &'f SettingsFile) -> Self {
        Self { file, table: file.document.as_table(), path: String::new(), offset: 0, known: Vec::new() }
    }

    /// The value of `key`, if it is set and valid.
    pub fn optional<T: Setting>(&mut self, key: &'static str, meaning: &'static str) -> Option<T> {
        self.scalar(Entry::of::<T>(key, meaning))
    }

    /// The value of `key`, or `default`.
    pub fn or<T: Setting>(&mut self, key: &'static str, default: T, meaning: &'static str) -> T {
        self.scalar(Entry { default: default.shown(), ..Entry::of::<T>(key, meaning) }).unwrap_or(default)
    }

    /// The value of `key`, whose absence is a mistake.
    pub fn required<T: Setting>(&mut self, key: &'static str, meaning: &'static str) -> Option<T> {
        let mistakes = self.file.mistakes.borrow().len();
        let value = self.scalar(Entry { is_required: true, ..Entry::of::<T>(key, meaning) });
        if value.is_none() && self.file.mistakes.borrow().len() == mistakes {
            self.reject(key, "this setting is required");
        }
        value
    }

    /// The path at `key`, which starts at the folder of the settings file.
    pub fn path(&mut self, key: &'static str, meaning: &'static str) -> Option<PathBuf> {
        self.optional::<PathBuf>(key, meaning).map(|path| self.file.path.with_file_name("").join(path))
    }

    /// The values at `key`, if it is set: an array, or one string with commas between them.
    pub fn list<T: Setting>(&mut self, key: &'static str, meaning: &'static str) -> Option<Vec<T>> {
        self.values(Entry::of::<T>(key, meaning))
    }

    /// The same, or `default`.
    pub fn list_or<T: Setting>(&mut self, key: &'static str, default: &[&str], meaning: &'static str) -> Vec<T> {
        let values = self.values(Entry { default: Some(default.into()), ..Entry::of::<T>(key, meaning) });
        values.unwrap_or_else(|| default.iter().flat_map(|text| T::parse(text)).collect())
    }

    /// Runs `read` over each table `[key.NAME]`.
    pub fn tables<N: Setting, T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(N, &mut Section) -> Option<T>,
    ) -> Vec<T> {
        self.known.push(key.into());
        if self.file.reference.is_some() {
            let any = N::parse(N::EXAMPLE).ok();
            any.and_then(|name| self.child(&format!("{key}.*"), self.table).run(|section| read(name, section)));
        }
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

    /// The top-level settings that have been read so far.
    pub fn snapshot(&self) -> Snapshot {
        self.file.snapshot.borrow().clone()
    }

    /// Records a mistake in `key`, at the place that set it.
    pub fn reject(&self, key: &str, problem: &str) {
        let mistake = match self.variable(key) {
            Some((variable, _)) => format!("{variable}: {problem}"),
            None => {
                let line = line_at(self.file.document.raw(), self.offset_of(key));
                format!("{}:{line}: `{}{key}`: {problem}", self.file.path.display(), self.path)
            }
        };
        self.file.mistakes.borrow_mut().push(mistake);
    }

    pub(super) fn run<T>(mut self, read: impl FnOnce(&mut Section) -> Option<T>) -> Option<T> {
        let value = read(&mut self);
        for (key, _) in self.table.iter().filter(|(key, _)| !self.knows(key)) {
            let nearest = self.known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, key));
            self.file.strays.borrow_mut().push((key.into(), self.file.mistakes.borrow().len()));
            self.reject(key, &format!("{UNKNOWN}; the nearest is `{}`", nearest.map_or("", String::as_str)));
        }
        if self.path.is_empty() {
            self.name_misplaced_keys();
        }
        value
    }

    /// A line that is added at the end of the file lands in its last table.
    fn name_misplaced_keys(&self) {
        let mut mistakes = self.file.mistakes.borrow_mut();
        for (_, place) in self.file.strays.borrow().iter().filter(|(key, _)| self.knows(key)) {
            let mistake = &mut mistakes[*place];
            mistake.truncate(mistake.rfind(UNKNOWN).unwrap_or_default());
            mistake.push_str("this is a top-level setting; move it above the first [table]");
        }
    }

    fn knows(&self, key: &str) -> bool {
        self.known.iter().any(|known| known == key)
    }

    fn record(&self, key: &'static str, text: &str) {
        if self.path.is_empty() {
            self.file.snapshot.borrow_mut().record(key, text);
        }
    }

    fn declare(&mut self, entry: Entry) -> &'static str {
        let key = entry.key;
        self.known.push(key.into());
        if let Some(reference) = &self.file.reference {
            reference.borrow_mut().push(Entry { table: self.path.clone(), ..entry });
        }
        key
    }

    fn scalar<T: Setting>(&mut self, entry: Entry) -> Option<T> {
        let key = self.declare(entry);
        let text = if T::FORM == Form::Secret { self.secret(key) } else { self.text(key) }?;
        self.record(key, &text);
        T::parse(&text).map_err(|problem| self.reject(key, &problem)).ok()
    }

    /// From `key`, or from the file that `key_file` names. A variable for either overrides both in the file.
    fn secret(&mut self, key: &str) -> Option<String> {
        let file_key = format!("{key}_file");
        self.known.push(file_key.clone());
        let [is_overridden, file_is_overridden] = [key, &file_key].map(|key| self.variable(key).is_some());
        match (self.text(key), self.text(&file_key)) {
            (Some(_), Some(_)) if is_overridden == file_is_overridden => {
                self.reject(&file_key, &format!("set this or `{key}`, not both"));
                None
            }
            (text, Some(path)) if text.is_none() || file_is_overridden => {
                let secret = files::read_secret(&self.file.path.with_file_name("").join(path));
                secret.map_err(|error| self.reject(&file_key, &format!("{error:#}"))).ok()
            }
            (text, _) => text,
        }
    }

    fn values<T: Setting>(&mut self, entry: Entry) -> Option<Vec<T>> {
        let key = self.declare(Entry { is_list: true, ..entry });
        let texts = match self.table.get(key).and_then(Item::as_array).filter(|_| self.variable(key).is_none()) {
            Some(array) => array.iter().map(|item| item.as_str().map(String::from)).collect(),
            None => Some(Vec::from_iter(self.text(key)?.split(',').map(|text| text.trim().to_owned()))),
        };
        self.record(key, &format!("{texts:?}"));
        let texts = texts.ok_or_else(|| r#"expected a list of strings, like ["a", "b"]"#.to_owned());
        let values = texts.and_then(|texts| texts.iter().map(|text| T::parse(text)).collect());
        values.map_err(|problem| self.reject(key, &problem)).ok()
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
        let value = std::env::var(&name).ok().filter(|_| self.knows(key))?;
        // To unset `database_url` by accident would start an empty ledger.
        let is_secret =
            self.known.iter().any(|known| known.strip_suffix("_file").is_some_and(|secret| key.starts_with(secret)));
        Some((name, value)).filter(|(_, value)| !(is_secret && value.is_empty()))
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
        // At the top it is how a variable unsets a key. In a table, an unfilled template must not lift a restriction.
        if text.trim().is_empty() && !self.path.is_empty() {
            self.reject(key, "it is empty; give a value, or remove the line");
        }
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}
