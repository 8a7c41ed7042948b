//! Takes out the reasoning that a model writes into its text, between `<think>` and `</think>`.

use crate::model::render::code_ranges;

const TAGS: [(&str, &str); 2] = [("<think>", "</think>"), ("<thinking>", "</thinking>")];

pub fn without_reasoning(text: &str) -> String {
    TAGS.iter().fold(text.into(), |text: String, (opening, closing)| without_blocks(&text, opening, closing))
}

/// Where an unfinished text ends in what may become an opening tag.
pub fn unfinished_tag(text: &str) -> Option<usize> {
    text.rfind('<').filter(|start| TAGS.iter().any(|(opening, _)| opening.starts_with(&text[*start..])))
}

fn without_blocks(text: &str, opening: &str, closing: &str) -> String {
    if !text.contains(opening) && !text.contains(closing) {
        return text.into();
    }
    let mut rest = text;
    // A leading block is cut before the text is parsed, since it may leave a code fence open.
    while let Some(block) = rest.trim_start().strip_prefix(opening) {
        rest = block.split_once(closing).map_or("", |(_, after)| after.trim_start());
    }
    let code = code_ranges(rest);
    // In code, or in the middle of a line, a tag is being talked about.
    let next = |tag: &str, from: usize| {
        rest[from..].match_indices(tag).map(|(offset, _)| from + offset).find(|at| {
            let in_code =
                code.get(code.partition_point(|range| range.end <= *at)).is_some_and(|range| range.contains(at));
            let before = rest[..*at].trim_end_matches(' ');
            let starts_sentence = before.is_empty() || before.ends_with(['\n', '.', '!', '?', '。']);
            !in_code && (starts_sentence || rest[at + tag.len()..].starts_with('\n'))
        })
    };
    // Some chat templates write the opening tag themselves, so the model sends only the closing one.
    let unopened = next(closing, 0).filter(|end| !rest[..*end].contains(opening));
    let mut from = unopened.map_or(0, |end| end + closing.len());
    let mut kept = String::new();
    while let Some(start) = next(opening, from) {
        kept.push_str(&rest[from..start]);
        from = rest[start..].find(closing).map_or(rest.len(), |end| start + end + closing.len());
    }
    kept + &rest[from..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_goes_wherever_it_stands_and_even_if_it_is_unfinished() {
        for (text, expected) in [
            ("<think>\nHm.\n</think>\n\nFour.", "Four."),
            ("<think>```\nHm.</think>Four.", "Four."),
            ("<thinking>Hm.</thinking> Four.", "Four."),
            ("<think>Hm, so", ""),
            ("Hm.\n</think>\n\nFour.", "Four."),
            ("One moment. <think>Hm.</think>Four.", "One moment. Four."),
            ("One moment\n<think>Hm", "One moment"),
        ] {
            assert_eq!(without_reasoning(text).trim(), expected);
        }
    }

    #[test]
    fn a_tag_that_is_talked_about_stays() {
        for text in
            ["Models write <think> and </think> tags.", "Like `<think>`.", "So:\n```\n<think>\nHm.\n</think>\n```"]
        {
            assert_eq!(without_reasoning(text), text);
        }
    }
}
