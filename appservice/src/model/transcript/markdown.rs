//! The parts of a message or an artifact, as Markdown.

use super::passages::{Passages, Source, paragraphs};
use crate::model::update::Part;

/// The parts of an artifact are chunks of one text.
pub fn of_chunks(parts: &[Part]) -> String {
    let mut markdown = String::new();
    for part in parts {
        match (part, block(part)) {
            (Part::Text(chunk), _) => markdown.push_str(&chunk.0),
            (_, Some(block)) => markdown.push_str(&format!("\n\n{block}\n\n")),
            _ => {}
        }
    }
    markdown
}

/// The parts of a message are paragraphs, unless they are tokens. A first one that only echoes `prompt` is left out.
pub fn of_message(parts: &[Part], prompt: &str) -> String {
    let parts = match parts {
        [Part::Text(only)] => return only.0.clone(),
        [Part::Text(first), rest @ ..] if first.0.trim() == prompt.trim() => rest,
        all => all,
    };
    let mut passages = Passages::default();
    for part in parts {
        match (part, block(part)) {
            (Part::Text(text), _) => passages.push(&text.0, Source::Section),
            (_, Some(block)) => passages.push_apart(&block, false),
            _ => {}
        }
    }
    paragraphs(passages.iter().map(|passage| &*passage.text))
}

/// Data and links stand in a block of their own.
pub fn block(part: &Part) -> Option<String> {
    match part {
        // No line of JSON starts with a backtick, so none can close the fence.
        Part::Data(json) => Some(format!("```json\n{}\n```", json.0)),
        Part::Link { url, name } => {
            // Escaped brackets would be read as a formula.
            let label = name.as_ref().unwrap_or(url).0.replace('[', "(").replace(']', ")");
            Some(format!("[{}](<{}>)", escaped(&label, r"\<>*_`~&$"), escaped(&url.0, r"\<>&")))
        }
        _ => None,
    }
}

fn escaped(text: &str, special: &str) -> String {
    let one_line = text.chars().filter(|c| !c.is_control());
    one_line.flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}
