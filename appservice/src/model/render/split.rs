//! Splits Markdown that is too big for one event, in order and at sensible places.

use std::panic::catch_unwind;

use pulldown_cmark::{CodeBlockKind, Event, Tag};

use super::{MAX_BODY_BYTES, parser, render, serialized_size};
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
        let line_start = |offset: usize| text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
        let half = text.ceil_char_boundary(carried.max(text.len() / 2));
        let after_last = |separator: char| text[half..].rfind(separator).map(|offset| half + offset + 1);
        let mut cut = Self::at(after_last('\n').or_else(|| after_last(' ')).unwrap_or(text.len()));

        let (mut depth, mut last_block, mut cut_through) = (0, 0, None);
        for (event, range) in parser(text).into_offset_iter() {
            match event {
                Event::Start(tag) => {
                    if depth == 0 || depth == 1 && tag == Tag::Item {
                        last_block = range.start;
                    }
                    let stays_whole = matches!(tag, Tag::CodeBlock(CodeBlockKind::Fenced(_)) | Tag::Table(_));
                    if stays_whole && range.start < cut.at && (cut.at < range.end || range.end == text.len()) {
                        cut_through = Some((tag, range.start));
                    }
                    depth += 1;
                }
                Event::End(_) => depth -= 1,
                _ => {}
            }
        }
        match cut_through {
            Some((_, start))
                if !text[carried.min(start)..line_start(start).max(carried.min(start))].trim().is_empty() =>
            {
                return Self::at(line_start(start));
            }
            Some((Tag::Table(_), start)) => cut.reopen = text[start..].split_inclusive('\n').take(2).collect(),
            Some((_, start)) => {
                let opening = &text[line_start(start)..];
                let fence = text[start..].trim_start().chars().take_while(|c| matches!(c, '`' | '~'));
                let indent = opening.chars().take_while(|c| matches!(c, ' ' | '>'));
                cut.close = format!("\n{}", indent.chain(fence).collect::<String>());
                cut.reopen = opening.split_inclusive('\n').take(1).collect();
            }
            None if line_start(last_block) > half => return Self::at(line_start(last_block)),
            None => {}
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
