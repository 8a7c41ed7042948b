//! A task's artifacts, and the text that they amount to.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::{
    markdown,
    overlap::is_richer,
    passages::{Passage, Passages, Source, paragraphs},
};
use crate::model::{
    catalogue, digest,
    file::File,
    update::{Artifact, Part, Purpose},
};

/// A chunk is matched against this many of the latest artifacts, so that a long stream stays linear.
const MAX_OPEN_ARTIFACTS: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Artifacts(Vec<Assembled>);

#[derive(Clone, Debug)]
struct Assembled {
    artifact: Artifact,
    is_chunked: bool,
}

/// Recognises the artifacts' text that the room was shown before a question, since the task goes on holding it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    bytes: usize,
    hash: String,
}

struct Section<'a> {
    from: &'a Assembled,
    text: String,
}

impl Artifacts {
    pub fn add(&mut self, artifact: Artifact, appends: bool) {
        let is_same =
            |known: &&mut Assembled| known.artifact.id == artifact.id && (appends || !artifact.id.0.is_empty());
        match self.0.iter_mut().rev().take(MAX_OPEN_ARTIFACTS).find(is_same) {
            Some(known) if appends => known.append(artifact),
            // An empty last chunk only says that the artifact is complete.
            Some(_) if artifact.parts.iter().all(|part| matches!(part, Part::Text(text) if text.0.is_empty())) => {}
            Some(known) => {
                known.is_chunked = true;
                known.artifact = artifact;
            }
            None => self.push(artifact),
        }
    }

    pub fn push(&mut self, artifact: Artifact) {
        let texts = artifact.parts.iter().filter(|part| matches!(part, Part::Text(_)));
        self.0.push(Assembled { is_chunked: texts.count() > 1, artifact });
    }

    /// Without what was `shown` in earlier turns, and without an echo of `prompt`.
    pub fn text(&self, shown: &[Fingerprint], prompt: &str) -> String {
        let mut passages = Passages::default();
        let mut name = None;
        for Section { from, text } in self.sections_after(shown) {
            let is_one_text = matches!(from.artifact.parts[..], [Part::Text(_)]) && !from.is_chunked;
            let repeats_draft = passages.iter().next_back().is_some_and(|last| last.is_repeated_by(&text));
            if name.replace(&from.artifact.name) != Some(&from.artifact.name) && !repeats_draft {
                passages.close();
            }
            if is_one_text || repeats_draft {
                passages.push(&text, Source::Section);
            } else {
                passages.push_apart(&text, from.is_chunked);
            }
        }
        let is_echo = |passage: &Passage| {
            passage.text.trim() == prompt.trim() || passage.text.starts_with(catalogue::QUOTE_LABEL)
        };
        // An agent that says nothing else may mean it.
        let says_more = !passages.iter().all(is_echo);
        paragraphs(passages.iter().filter(|passage| !(says_more && is_echo(passage))).map(|passage| &*passage.text))
    }

    /// Of the text that was not `shown` before.
    pub fn fingerprint(&self, shown: &[Fingerprint]) -> Option<Fingerprint> {
        let sections = self.sections_after(shown);
        let text = String::from_iter(sections.iter().map(|section| &*section.text));
        Some(Fingerprint { bytes: text.len(), hash: digest(&[&sections.first()?.from.artifact.id.0, &text]) })
    }

    pub fn question(&self) -> Option<String> {
        self.with_purpose(Purpose::Question).next_back().map(|known| markdown::of_chunks(&known.artifact.parts))
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        let parts = self.with_purpose(Purpose::Answer).flat_map(|known| &known.artifact.parts);
        parts.filter_map(Part::as_file)
    }

    pub fn hold_more_than(&self, other: &Self) -> bool {
        let has_more_text = || is_richer(&self.text(&[], ""), &other.text(&[], ""));
        let has_only_question = self.question().is_some() && other.question().is_none();
        match self.files().count().cmp(&other.files().count()) {
            Ordering::Equal => has_only_question || has_more_text(),
            order => order == Ordering::Greater,
        }
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(|known| known.artifact.size()).sum()
    }

    fn with_purpose(&self, purpose: Purpose) -> impl DoubleEndedIterator<Item = &Assembled> {
        self.0.iter().filter(move |known| known.artifact.purpose == purpose)
    }

    fn sections_after(&self, shown: &[Fingerprint]) -> Vec<Section<'_>> {
        let sections = self
            .with_purpose(Purpose::Answer)
            .map(|from| Section { from, text: markdown::of_chunks(&from.artifact.parts) });
        let mut sections = Vec::from_iter(sections.filter(|section| !section.text.is_empty()));
        for Fingerprint { bytes, hash } in shown {
            let text = String::from_iter(sections.iter().map(|section| &*section.text));
            let (Some(first), Some(start)) = (sections.first(), text.get(..*bytes)) else { continue };
            if digest(&[&first.from.artifact.id.0, start]) != *hash {
                continue;
            }
            let mut left = *bytes;
            sections.retain_mut(|section| {
                let cut = left.min(section.text.len());
                section.text.drain(..cut);
                left -= cut;
                !section.text.is_empty()
            });
        }
        sections
    }
}

impl Assembled {
    fn append(&mut self, chunk: Artifact) {
        self.is_chunked = true;
        // One chunk of reasoning is left out, but says nothing of the rest.
        if self.artifact.purpose == Purpose::Internal || chunk.purpose == Purpose::Internal {
            return;
        }
        for part in chunk.parts {
            match (self.artifact.parts.last_mut(), part) {
                (Some(Part::Text(text)), Part::Text(more)) => text.0.push_str(&more.0),
                (_, part) => self.artifact.parts.push(part),
            }
        }
    }
}
