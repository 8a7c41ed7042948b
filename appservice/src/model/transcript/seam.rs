//! Tells whether two pieces of text that came one after the other are parts of one text.
//!
//! A2A does not say. A status, a message or an artifact may each hold one token, a line of progress or a whole answer,
//! so the pieces themselves are the only evidence.

/// What only ever follows something.
const CLOSING_MARKS: &str = ",.;:!?)%'’，。、；：！？）」";
const SENTENCE_ENDS: [char; 9] = ['.', '!', '?', '…', ':', '。', '！', '？', '：'];
/// A longer text is more than a note on progress.
const LONGEST_NOTE_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seam {
    /// No whole message ends or starts like that.
    InsideText,
    BetweenTexts,
    /// A later seam may tell.
    Unclear,
}

/// The seam after `text`, which `is_tokens` if it is already known to be made of pieces.
pub fn seam(text: &str, is_tokens: bool, next: &str) -> Seam {
    let (Some(last), Some(first)) = (text.chars().next_back(), next.chars().next()) else { return Seam::InsideText };
    if !is_tokens && trails_off(text) {
        return Seam::BetweenTexts;
    }
    if last.is_whitespace() || first.is_whitespace() || CLOSING_MARKS.contains(first) {
        return Seam::InsideText;
    }
    let ends_sentence = SENTENCE_ENDS.contains(&last);
    if is_tokens {
        // A stream of tokens has a space between its sentences.
        let is_new_message = first.is_uppercase() && has_spaces(next) && (ends_sentence || trails_off(next));
        return if is_new_message { Seam::BetweenTexts } else { Seam::InsideText };
    }
    if first.is_uppercase() && (has_spaces(text) || has_spaces(next)) && (ends_sentence || last.is_alphanumeric()) {
        return Seam::BetweenTexts;
    }
    // The messages of one agent all start with a capital, or none does.
    let goes_on = first.is_lowercase() || first.is_ascii_digit() && last.is_ascii_digit();
    if goes_on && !ends_sentence && has_spaces(text) && text.starts_with(char::is_uppercase) {
        return Seam::InsideText;
    }
    Seam::Unclear
}

pub fn has_spaces(text: &str) -> bool {
    text.trim().contains(char::is_whitespace)
}

/// Whether it is a short line that ends in an ellipsis, like "Searching…".
pub fn trails_off(text: &str) -> bool {
    let words = text.trim_end().strip_suffix("...").or(text.trim_end().strip_suffix('…'));
    fits_a_line(text) && words.is_some_and(|words| !words.is_empty())
}

pub fn fits_a_line(text: &str) -> bool {
    text.len() <= LONGEST_NOTE_BYTES && !text.trim().contains('\n')
}

/// Whether it reads like "Step 2 of 3" or "Searching the web.", and not like something that answers.
pub fn reads_like_progress(text: &str) -> bool {
    let is_activity = text.split_whitespace().take(2).any(|word| word.ends_with("ing"));
    trails_off(text) || fits_a_line(text) && (is_activity || !text.trim_end().ends_with(SENTENCE_ENDS))
}
