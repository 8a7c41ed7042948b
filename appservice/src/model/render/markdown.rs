//! The Markdown that models write, and where its pieces are in the source.

use std::ops::Range;

use comrak::{
    Arena, Node, Options,
    nodes::{LineColumn, NodeValue},
};

pub fn options() -> Options<'static> {
    let mut options = Options::default();
    let extension = &mut options.extension;
    extension.table = true;
    extension.strikethrough = true;
    // This takes the single tilde away from strikethrough. It is then written out as it came.
    extension.subscript = true;
    extension.cjk_friendly_emphasis = true;
    extension.math_dollars = true;
    extension.math_dollars_block = true;
    extension.math_latex = true;
    extension.math_latex_block = true;
    // In a chat, a new line is meant.
    options.render.hardbreaks = true;
    options.render.escape = true;
    options
}

/// Turns the parser's lines and columns into offsets.
pub struct Lines<'a> {
    text: &'a str,
    starts: Vec<usize>,
}

impl<'a> Lines<'a> {
    pub fn of(text: &'a str) -> Self {
        let breaks = text.match_indices(['\n', '\r']).filter(|(at, _)| !text[*at..].starts_with("\r\n"));
        Self { text, starts: [0].into_iter().chain(breaks.map(|(at, _)| at + 1)).collect() }
    }

    /// Where the line with that number starts, counting from 1.
    pub fn start(&self, line: usize) -> usize {
        self.starts.get(line.saturating_sub(1)).copied().unwrap_or(self.text.len())
    }

    /// The whole lines that a block stands on.
    pub fn around(&self, block: Node) -> Range<usize> {
        let place = block.data().sourcepos;
        self.start(place.start.line)..self.start(place.end.line + 1)
    }

    fn exactly(&self, inline: Node) -> Range<usize> {
        let place = inline.data().sourcepos;
        let after = |LineColumn { line, column }| self.start(line) + column;
        self.text.floor_char_boundary(after(place.start).saturating_sub(1))
            ..self.text.ceil_char_boundary(after(place.end))
    }
}

/// The code spans and code blocks of `text`, in order.
pub fn code_ranges(text: &str) -> Vec<Range<usize>> {
    let (arena, lines) = (Arena::new(), Lines::of(text));
    let range = |node: Node| match node.data().value {
        NodeValue::Code(_) => Some(lines.exactly(node)),
        NodeValue::CodeBlock(_) => Some(lines.around(node)),
        _ => None,
    };
    comrak::parse_document(&arena, text, &Options::default()).descendants().filter_map(range).collect()
}
