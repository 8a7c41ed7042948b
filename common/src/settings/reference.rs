//! The settings as a page and as a JSON Schema.

use serde_json::{Value, json};

use super::{Form, Setting};

#[derive(Clone)]
pub(super) struct Entry {
    /// Like `agents.*.`, or empty at the top.
    pub table: String,
    pub key: &'static str,
    pub meaning: &'static str,
    pub form: Form,
    pub is_list: bool,
    pub is_required: bool,
    pub default: Option<Value>,
}

impl Entry {
    pub fn of<T: Setting>(key: &'static str, meaning: &'static str) -> Self {
        Self { table: String::new(), key, meaning, form: T::FORM, is_list: false, is_required: false, default: None }
    }

    fn row(&self) -> String {
        let key = if self.form == Form::Secret {
            format!("`{0}` or `{0}_file`", self.key)
        } else {
            format!("`{}`", self.key)
        };
        let form = match self.form {
            Form::Text(name) => name.into(),
            Form::Secret => "secret".into(),
            Form::Flag => "true or false".into(),
            Form::Count => "number".into(),
            Form::OneOf(choices) => format!("`{}`", choices.join("`, `")),
        };
        let default = match &self.default {
            Some(default) => format!("`{}`", default.to_string().replace("\",", "\", ")),
            None => if self.is_required { "required" } else { "" }.into(),
        };
        format!("| {key} | {form}{} | {default} | {} |\n", if self.is_list { ", a list" } else { "" }, self.meaning)
    }

    fn add_to(&self, mut table: &mut Value) {
        for step in self.table.split_terminator('.') {
            table["type"] = "object".into();
            table = if step == "*" { &mut table["additionalProperties"] } else { &mut table["properties"][step] };
        }
        let one = match self.form {
            Form::Text(_) | Form::Secret => json!({ "type": "string" }),
            Form::Flag => json!({ "type": "boolean" }),
            Form::Count => json!({ "type": "integer", "minimum": 1, "maximum": u32::MAX }),
            Form::OneOf(choices) => json!({ "enum": choices }),
        };
        let mut schema = if self.is_list {
            json!({ "anyOf": [{ "type": "array", "items": one }, { "type": "string" }] })
        } else {
            one
        };
        schema["description"] = self.meaning.into();
        if let Some(default) = &self.default {
            schema["default"] = default.clone();
        }
        (table["type"], table["additionalProperties"]) = ("object".into(), false.into());
        table["properties"][self.key] = schema;
        if self.form == Form::Secret {
            let description = format!("A file that holds `{}`.", self.key);
            table["properties"][format!("{}_file", self.key)] = json!({ "type": "string", "description": description });
        }
        // At the top, a variable may give it instead.
        if self.is_required && !self.table.is_empty() {
            table["required"] =
                table["required"].as_array().into_iter().flatten().cloned().chain([self.key.into()]).collect();
        }
    }
}

/// How to describe the settings.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// Tables for people
    Markdown,
    /// A JSON Schema for editors
    Schema,
}

impl Format {
    pub(super) fn render(self, file: &str, entries: &[Entry]) -> String {
        if let Self::Schema = self {
            let mut schema = json!({ "$schema": "https://json-schema.org/draft/2020-12/schema", "title": file });
            entries.iter().for_each(|entry| entry.add_to(&mut schema));
            return format!("{schema:#}\n");
        }
        let mut entries = entries.to_vec();
        entries.sort_by(|one, other| one.table.cmp(&other.table));
        let section = |entries: &[Entry]| {
            let heading = match entries[0].table.trim_end_matches('.').replace('*', "NAME") {
                table if table.is_empty() => format!("## `{file}`"),
                table => format!("### `[{table}]`"),
            };
            format!(
                "\n{heading}\n\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n{}",
                String::from_iter(entries.iter().map(Entry::row))
            )
        };
        entries.chunk_by(|one, next| one.table == next.table).map(section).collect()
    }
}
