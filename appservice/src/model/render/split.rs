//! Splits Markdown that is too big for one event, in order and at sensible places.

use std::panic::catch_unwind;

use comrak::{Arena, Node, nodes::NodeValue};

use super::{
    MAX_BODY_BYTES,
    markdown::{Lines, options},
    render, serialized_size,
};
use crate::model::outgoing::Body;

/// A fence line or a table head longer than this is not repeated.
const MAX_CARRY_BYTES: usize = 1_000;

/// The bodies are made as they are taken, each from a bounded window of the text.
pub fn split(markdown: &str) -> impl Iterator<Item = Body> {
    let (mut rest, mut carry) = (markdown.trim_end().trim_start_matches(['\r', '\n']), String::new());
    std::iter::from_fn(move || {
        let mut window = MAX_BODY_BYTES;
        while !rest.is_empty() {
            let taken = rest.floor_char_boundary(window);
            let text = format!("{carry}{}", &rest[..taken]);
            let cut = if taken == rest.len() {
                Cut::at(text.len())
            } else {
                catch_unwind(|| Cut::find(&text, carry.len())).unwrap_or(Cut::at(text.len()))
            };
            let body = render(&format!("{}{}", text[..cut.at].trim_end_matches('\n'), cut.close));
            let size = serialized_size(&body);
            if size <= MAX_BODY_BYTES {
                (rest, carry) = (&rest[cut.at - carry.len()..], cut.reopen);
                return Some(body);
            }
            // Escaping and tags make the size known only after rendering, so aim again.
            window = taken * MAX_BODY_BYTES / size * 19 / 20;
            if window < 4 {
                (window, carry) = (4, String::new());
            }
        }
        None
    })
}

struct Cut {
    at: usize,
    /// What ends the block that the cut runs through, and what starts it again.
    close: String,
    reopen: String,
}

impl Cut {
    fn at(at: usize) -> Self {
        Self { at, close: String::new(), reopen: String::new() }
    }

    /// The best cut in `text`, past its first `carried` bytes.
    fn find(text: &str, carried: usize) -> Self {
        let half = text.ceil_char_boundary(carried.max(text.len() / 2));
        let after_last = |separator: char| text[half..].rfind(separator).map(|offset| half + offset + 1);
        let mut cut = Self::at(after_last('\n').or_else(|| after_last(' ')).unwrap_or(text.len()));

        let (arena, lines) = (Arena::new(), Lines::of(text));
        let document = comrak::parse_document(&arena, text, &options());
        let is_cut_through = |block: &Node| {
            let range = lines.around(block);
            let stays_whole = match &block.data().value {
                NodeValue::CodeBlock(code) => code.fenced,
                value => matches!(value, NodeValue::Table(_) | NodeValue::MathBlock(_)),
            };
            stays_whole && range.start < cut.at && (cut.at < range.end || range.end == text.len())
        };
        let Some(block) = document.descendants().find(is_cut_through) else {
            let is_list = |block: &Node| matches!(block.data().value, NodeValue::List(_));
            let last = document
                .last_child()
                .map(|last| Some(last).filter(is_list).and_then(|list| list.last_child()).unwrap_or(last));
            return last.map(|last| lines.around(last).start).filter(|start| *start > half).map_or(cut, Self::at);
        };
        let start = lines.around(block).start;
        if !text[carried.min(start)..start].trim().is_empty() {
            return Self::at(start);
        }
        let first_lines = |count| String::from_iter(text[start..].split_inclusive('\n').take(count));
        match &block.data().value {
            NodeValue::Table(_) => cut.reopen = first_lines(2),
            NodeValue::CodeBlock(code) => {
                let indent = String::from_iter(text[start..].chars().take_while(|c| matches!(c, ' ' | '>')));
                let fence = char::from(code.fence_char).to_string().repeat(code.fence_length);
                cut.close = format!("\n{indent}{fence}");
                cut.reopen = first_lines(1);
            }
            _ => {}
        }
        if cut.reopen.len() > MAX_CARRY_BYTES || !cut.reopen.ends_with('\n') { Self::at(cut.at) } else { cut }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parts(markdown: &str) -> Vec<String> {
        let bodies: Vec<_> = split(markdown).collect();
        assert!(bodies.iter().all(|body| serialized_size(body) <= MAX_BODY_BYTES));
        bodies.into_iter().map(|body| body.plain.0).collect()
    }

    fn numbered(lines: usize, line: impl Fn(usize) -> String) -> String {
        (0..lines).map(line).collect()
    }

    #[test]
    fn text_is_cut_between_paragraphs() {
        let text = numbered(400, |n| format!("{n} {}\nend.\n\n", "word ".repeat(40)));
        let parts = parts(&text);
        assert!(parts.len() > 1 && parts.iter().all(|part| part.ends_with("end.")));
        assert_eq!(parts.join("\n\n"), text.trim_end());
    }

    #[test]
    fn a_fence_that_fits_an_event_is_kept_whole() {
        let code = format!("```c\n{}```", "int x;\n\n".repeat(1_500));
        assert_eq!(parts(&format!("{}\n\n{code}", "word ".repeat(2_500))).last(), Some(&code));
    }

    #[test]
    fn a_longer_fence_is_closed_and_reopened_and_a_table_repeats_its_head() {
        let code = parts(&format!("````py\n{}````", numbered(9_000, |n| format!("x = {n}\n"))));
        assert!(code.len() > 1 && code.iter().all(|part| part.starts_with("````py\nx = ") && part.ends_with("\n````")));
        let table = parts(&format!("|a|b|\n|-|-|\n{}", numbered(3_000, |n| format!("|{n}|x|\n"))));
        assert!(table.len() > 1 && table.iter().all(|part| part.starts_with("|a|b|\n|-|-|\n|")));
    }

    #[test]
    fn size_is_measured_after_escaping() {
        for unit in ["\u{1}", "\"", "😀", "<b>", ">"] {
            let text = unit.repeat(50_000);
            assert_eq!(parts(&text).concat(), text);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

        #[test]
        fn every_line_arrives_once_and_in_order(
            blocks in prop::collection::vec(("(```\n|\n|\n- |\n> |\n# |\n  ~~~\n)", "[é\"<*_ ]{0,30}", 1..2_000usize), 1..8)
        ) {
            let mut next = 0..;
            let mut text = String::new();
            for (opening, filler, lines) in blocks {
                text += &opening;
                text.extend(next.by_ref().take(lines).map(|n| format!("@{n}@{filler}\n")));
            }
            let said = parts(&text).join("\n");
            let numbers: Vec<usize> = said.split('@').filter_map(|word| word.parse().ok()).collect();
            prop_assert_eq!(numbers, (0..next.start).collect::<Vec<_>>());
        }
    }
}
