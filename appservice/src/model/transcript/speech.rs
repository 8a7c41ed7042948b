//! What an agent says outside its artifacts: in messages, in working statuses, and in its task's history.

use super::{
    markdown,
    passages::{Passage, Passages, Source, paragraphs},
    seam::{reads_like_progress, trails_off},
};
use crate::model::{
    Private,
    file::File,
    update::{Message, Part},
};

#[derive(Clone, Debug, Default)]
pub struct Speech {
    passages: Passages,
    /// A tool has been used since the latest text.
    is_after_tool: bool,
    /// From a working status. It is likely to be internal, so it counts only if nothing else is said.
    latest_data: Option<String>,
    pub files: Vec<File>,
    pub error: Option<Private<String>>,
}

/// Whether the last note counts, which depends on what else the task ends with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LastNote {
    Never,
    UnlessProgress,
    UnlessUnfinished,
}

impl Speech {
    pub fn hear(&mut self, message: Message, source: Source, prompt: &str) {
        let mut words = Vec::new();
        let mut uses_tool = false;
        for part in message.parts {
            match part {
                Part::File(file) => self.files.push(file),
                Part::Error(error) => self.error = Some(error),
                Part::ToolCall(_) | Part::ToolResult => uses_tool = true,
                Part::Data(_) if source == Source::Status => self.latest_data = markdown::block(&part),
                Part::Text(_) | Part::Data(_) | Part::Link { .. } => words.push(part),
            }
        }
        let text = markdown::of_message(&words, prompt);
        if !text.is_empty() && std::mem::take(&mut self.is_after_tool) {
            self.passages.forget_asides();
        }
        if words.iter().all(|part| matches!(part, Part::Text(_))) {
            self.passages.push(&text, source);
        } else {
            self.passages.push_apart(&text, false);
        }
        if uses_tool {
            self.passages.close();
            self.is_after_tool = true;
            self.latest_data = None;
        }
    }

    /// All but the notes that were replaced, and but an echo of `prompt`.
    pub fn text(&self, last_note: LastNote, prompt: &str) -> String {
        let mut passages = Vec::from_iter(self.passages.iter());
        if passages.len() > 1 && passages[0].is_whole() && passages[0].text.trim() == prompt.trim() {
            passages.remove(0);
        }
        let counts = |note: &&Passage| match last_note {
            LastNote::Never => false,
            LastNote::UnlessProgress => !self.is_after_tool && !reads_like_progress(&note.text),
            LastNote::UnlessUnfinished => !trails_off(&note.text),
        };
        let note = self.latest_note().filter(counts);
        paragraphs(passages.into_iter().filter(|passage| !passage.is_note()).chain(note).map(|passage| &*passage.text))
    }

    pub fn latest_note(&self) -> Option<&Passage> {
        self.passages.iter().next_back().filter(|passage| passage.is_note())
    }

    /// What stands for an answer if there is nothing better.
    pub fn last_resort(&self) -> Option<&str> {
        self.latest_data.as_deref().or(self.latest_note().map(|note| &*note.text))
    }

    pub fn size(&self) -> usize {
        let texts = self.passages.iter().map(|passage| size_of::<Passage>() + passage.text.len());
        let files = self.files.iter().map(|file| size_of::<File>() + file.bytes.0.len() + file.name.0.len());
        texts.chain(files).sum()
    }
}
