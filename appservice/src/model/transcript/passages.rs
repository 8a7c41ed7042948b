//! Puts pieces of text back together into the passages that the agent wrote.

use super::{
    overlap::squashed,
    seam::{Seam, fits_a_line, has_spaces, seam, trails_off},
};
use crate::model::credentials;

/// How many notes on progress are held in case they turn out to be tokens.
const MAX_UNDECIDED_NOTES: usize = 64;

/// Where a piece came, which decides what it can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A working status or the task's history: a token, the text so far, a note on progress, or the answer.
    Status,
    /// A message: the same, but never a mere note.
    Message,
    /// An artifact, or one part of a message: a token, or a section of the answer.
    Section,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Whole,
    /// Pieces with no space in them, joined although they might have been one-word notes.
    Fragments,
    Tokens,
    /// Sent again from its start each time that it grew.
    Resent,
}

#[derive(Clone, Debug)]
pub struct Passage {
    pub text: String,
    source: Source,
    shape: Shape,
    longest_piece: usize,
    may_continue_previous: bool,
    is_closed: bool,
}

impl Passage {
    /// Whether it came in one piece.
    pub fn is_whole(&self) -> bool {
        self.shape == Shape::Whole
    }

    /// A note is replaced by the next one. Anything else stays.
    pub fn is_note(&self) -> bool {
        let is_one_line = self.is_whole() && fits_a_line(&self.text) && !self.text.starts_with(char::is_whitespace);
        self.source == Source::Status && (is_one_line || self.shape != Shape::Tokens && trails_off(&self.text))
    }

    /// Whether `piece` is this draft once more, or its end.
    pub fn is_repeated_by(&self, piece: &str) -> bool {
        self.is_resent_as(piece) || self.ends_with_copy(piece)
    }

    fn is_resent_as(&self, piece: &str) -> bool {
        let (text, piece) = (self.text.trim(), piece.trim());
        let has_grown = piece.len() > text.len() && (self.source != Source::Section || !self.is_whole());
        // Two equal pieces are two pieces, unless the first is known to have been a draft.
        !text.is_empty() && piece.starts_with(text) && (has_grown || !self.is_whole())
    }

    /// Whether `piece` repeats several of the latest tokens at once.
    fn ends_with_copy(&self, piece: &str) -> bool {
        self.shape == Shape::Tokens
            && piece.len() > self.longest_piece
            && has_spaces(piece)
            && squashed(&self.text).ends_with(&squashed(piece))
    }

    fn append(&mut self, piece: &str, shape: Shape) {
        self.text.push_str(piece);
        self.longest_piece = self.longest_piece.max(piece.len());
        self.shape = shape;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Passages {
    all: Vec<Passage>,
    /// A `<think>` block is open. It must stay in one passage, or its end would pass for the answer.
    is_reasoning: bool,
}

impl Passages {
    pub fn push(&mut self, piece: &str, source: Source) {
        if piece.is_empty() {
            return;
        }
        let was_reasoning = self.is_reasoning;
        if let Some(tag) = piece.rfind("think>").or(piece.rfind("thinking>")) {
            self.is_reasoning = piece[..tag].ends_with('<');
        }
        let Some(last) = self.all.last_mut() else { return self.start(piece, source, false) };
        if last.is_resent_as(piece) && !(last.is_closed && last.is_whole()) {
            last.text = piece.into();
            last.shape = Shape::Resent;
            return;
        }
        if last.is_closed || last.shape == Shape::Resent {
            return self.start(piece, source, false);
        }
        if last.ends_with_copy(piece) {
            return;
        }
        let seam = seam(&last.text, last.shape == Shape::Tokens, piece);
        // The scan can hide the rest of a credential only if it sees its start.
        if seam == Seam::InsideText || was_reasoning || credentials::unfinished_from(&last.text).is_some() {
            return self.join(piece);
        }
        if seam == Seam::Unclear && source != Source::Section && !has_spaces(&last.text) && !has_spaces(piece) {
            return last.append(piece, Shape::Fragments);
        }
        self.start(piece, source, seam == Seam::Unclear);
    }

    /// Adds a text that is known to be complete in itself, and says if it was made of tokens.
    pub fn push_apart(&mut self, text: &str, is_tokens: bool) {
        self.close();
        self.start(text, Source::Section, false);
        if let Some(last) = self.all.last_mut() {
            last.is_closed = true;
            last.shape = if is_tokens { Shape::Resent } else { Shape::Whole };
        }
    }

    /// Nothing that follows continues the latest passage.
    pub fn close(&mut self) {
        if let Some(last) = self.all.last_mut() {
            last.is_closed = true;
        }
    }

    /// Forgets the short things that came as statuses, such as "Let me check." before a tool's call.
    pub fn forget_asides(&mut self) {
        self.all.retain(|passage| passage.source != Source::Status || !fits_a_line(&passage.text));
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Passage> + Clone {
        self.all.iter()
    }

    fn start(&mut self, piece: &str, source: Source, may_continue_previous: bool) {
        let (text, longest_piece) = (piece.into(), piece.len());
        let shape = Shape::Whole;
        self.all.push(Passage { text, source, shape, longest_piece, may_continue_previous, is_closed: false });
        if let Some(oldest) = self.all.len().checked_sub(MAX_UNDECIDED_NOTES + 1)
            && self.all[oldest].is_note()
        {
            self.all.remove(oldest);
        }
    }

    /// `piece` shows that the latest passage is tokens, and so were those that it may continue.
    fn join(&mut self, piece: &str) {
        let first = self.all.iter().rposition(|passage| !passage.may_continue_previous).unwrap_or_default();
        let undecided = self.all.split_off(first + 1);
        for piece in undecided.iter().map(|passage| &*passage.text).chain([piece]) {
            self.all[first].append(piece, Shape::Tokens);
        }
        self.all[first].is_closed = false;
    }
}

/// One text, with a blank line between passages unless one starts in mid-sentence.
pub fn paragraphs<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let mut all = String::new();
    for text in texts.into_iter().filter(|text| !text.trim().is_empty()) {
        let goes_on = text.starts_with(' ') && !text.starts_with("  ");
        if !all.is_empty() && !goes_on {
            all.truncate(all.trim_end().len());
            all.push_str("\n\n");
        }
        all.push_str(text.trim_start_matches(['\r', '\n']));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pieces and passages are both written with `|` between them.
    fn passages(pieces: &str, source: Source) -> String {
        let mut passages = Passages::default();
        pieces.split('|').for_each(|piece| passages.push(piece, source));
        Vec::from_iter(passages.iter().map(|passage| &*passage.text)).join("|")
    }

    #[test]
    fn tokens_are_joined_wherever_they_come() {
        for pieces in [
            "We| have| two| and| two|.",
            "Th|ere| are| 1|10| of| them",
            "ha|ha|!",
            "The train lea|ves at 9.",
            "**|Note|**|:| see| a| apple",
            "需要|三|天|，|费用|一百|元|。",
            "line 1\n|line 1\n|line 2",
            "The key is ghp_aB|E6gH9j|K2mN",
            "<think>|Fine.|So it is 4.|</think>|Four",
            "Well|...| maybe",
        ] {
            for source in [Source::Status, Source::Message, Source::Section] {
                assert_eq!(passages(pieces, source), pieces.replace('|', ""), "{source:?}");
            }
        }
    }

    #[test]
    fn whole_texts_stay_apart_even_if_they_are_equal() {
        for (pieces, source) in [
            ("step 1|step 2|step 2", Source::Status),
            ("Searching...|Reading…|The answer is 4.", Source::Status),
            ("Searching the web|Reading results|It is 4", Source::Status),
            ("Test 1:|PASS|Test 2:|PASS|PASS", Source::Section),
            ("yes|no|yes", Source::Section),
            ("All is well|All is well|All is well today", Source::Section),
        ] {
            assert_eq!(passages(pieces, source), pieces);
        }
    }

    #[test]
    fn a_text_that_is_sent_again_stands_once() {
        for (pieces, source, expected) in [
            ("We|We have|We have|We have two", Source::Status, "We have two"),
            ("Let|Let me see. |We|We have", Source::Status, "Let me see. |We have"),
            ("We| have| two|We have two", Source::Status, "We have two"),
            ("We| have| two|We have two\n", Source::Section, "We have two\n"),
            ("One| moment. |We| have| two|We have two", Source::Section, "One moment. We have two"),
            (
                "step 4|We| have|Checking the stock…| two| pens",
                Source::Status,
                "step 4|We have|Checking the stock…| two pens",
            ),
        ] {
            assert_eq!(passages(pieces, source), expected);
        }
    }

    #[test]
    fn notes_do_not_pile_up() {
        let mut passages = Passages::default();
        (0..1_000).for_each(|step| passages.push(&format!("step {step}"), Source::Status));
        assert_eq!(passages.iter().count(), MAX_UNDECIDED_NOTES);
    }
}
