//! Finds whom a text addresses: by a pill, or by a user ID typed as a word of its own.
//! Code, quotes and URLs address nobody.

use std::collections::BTreeSet;

use html5gum::{Token, Tokenizer};
use ruma::{MatrixToUri, MatrixUri, matrix_uri::MatrixId};

use super::{UserId, render::code_ranges};

const SILENT_TAGS: [&[u8]; 4] = [b"code", b"pre", b"blockquote", b"mx-reply"];
const INLINE_TAGS: [&[u8]; 9] = [b"b", b"i", b"u", b"s", b"em", b"strong", b"del", b"span", b"font"];
/// Stands in for what is left out, so that its neighbours do not become words of their own.
const LEFT_OUT: &str = "\u{fffc}";

pub fn in_plain_text(body: &str) -> BTreeSet<UserId> {
    if !body.contains('@') {
        return BTreeSet::new();
    }
    let (mut spoken, mut from) = (String::with_capacity(body.len()), 0);
    for range in code_ranges(body) {
        if from <= range.start && range.start < range.end {
            spoken.push_str(&body[from..range.start]);
            spoken.push_str(LEFT_OUT);
            if body[range.clone()].ends_with('\n') {
                spoken.push('\n');
            }
            from = range.end;
        }
    }
    spoken.push_str(&body[from..]);
    // By line: Markdown would also swallow the line after a quote, which is where people put their own words.
    spoken.lines().filter(|line| !line.trim_start().starts_with('>')).flat_map(typed_ids).collect()
}

pub fn in_html(html: &str) -> BTreeSet<UserId> {
    let (mut addressed, mut spoken) = (BTreeSet::new(), String::new());
    let (mut silent_depth, mut in_link) = (0usize, false);
    for Ok(token) in Tokenizer::new(html) {
        let name = match token {
            Token::String(text) if silent_depth == 0 && !in_link => {
                spoken.push_str(&String::from_utf8_lossy(&text));
                continue;
            }
            Token::StartTag(tag) => {
                silent_depth += usize::from(SILENT_TAGS.contains(&tag.name.as_slice()));
                if tag.name.as_slice() == b"a" && silent_depth == 0 {
                    in_link = true;
                    let target = tag.attributes.get(b"href".as_slice());
                    addressed.extend(target.and_then(|href| pill(str::from_utf8(href).ok()?)));
                }
                tag.name
            }
            Token::EndTag(tag) => {
                silent_depth = silent_depth.saturating_sub(SILENT_TAGS.contains(&tag.name.as_slice()).into());
                in_link &= tag.name.as_slice() != b"a";
                tag.name
            }
            _ => continue,
        };
        if !INLINE_TAGS.contains(&name.as_slice()) {
            spoken.push(' ');
        }
    }
    addressed.extend(typed_ids(&spoken));
    addressed
}

fn pill(href: &str) -> Option<UserId> {
    let target = MatrixToUri::parse(href).map(|link| link.id().clone());
    match target.or_else(|_| MatrixUri::parse(href).map(|link| link.id().clone())).ok()? {
        MatrixId::User(user) => user.as_str().parse().ok(),
        _ => None,
    }
}

fn typed_ids(text: &str) -> impl Iterator<Item = UserId> {
    // A server name ends in a letter, a digit, or the bracket of an IPv6 address.
    let is_punctuation = |c: char| !c.is_alphanumeric() && c != ']';
    let words = text.split_whitespace().filter(|word| word.starts_with('@'));
    words.map(move |word| word.trim_end_matches(is_punctuation)).filter(|id| id.is_ascii()).flat_map(str::parse)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn names_ghost(addressed: BTreeSet<UserId>) -> bool {
        addressed.contains(&"@agent-a:x.org".parse().unwrap())
    }

    #[test]
    fn a_typed_id_counts_only_as_a_word_of_its_own_outside_code_quotes_and_urls() {
        for (body, expected) in [
            ("@agent-a:x.org", true),
            ("hi @agent-a:x.org, how are you", true),
            ("@agent-a:x.org: go", true),
            ("well, @agent-a:x.org?!", true),
            ("> a quote\n@agent-a:x.org is that so?", true),
            ("```\ncode\n```\n@agent-a:x.org review it", true),
            ("a stray ` and @agent-a:x.org", true),
            ("@agent-a:x.org.evil.example", false),
            ("@agent-a:x.org:8448", false),
            ("mail@agent-a:x.org", false),
            ("\"@agent-a:x.org\"", false),
            ("https://matrix.to/#/@agent-a:x.org", false),
            ("type `hi @agent-a:x.org now`", false),
            ("```\n@agent-a:x.org\n```", false),
            ("~~~\n@agent-a:x.org", false),
            ("> hi @agent-a:x.org\n\nthey said", false),
        ] {
            assert_eq!(names_ghost(in_plain_text(body)), expected, "{body:?}");
        }
    }

    #[test]
    fn no_id_is_made_of_the_words_around_code() {
        assert!(in_plain_text("@agent-a:x`code`.org").is_empty());
    }

    #[test]
    fn a_pill_counts_outside_code_and_quotes() {
        let pill = r#"<a href="https://matrix.to/#/%40agent-a%3Ax.org?via=x.org">A</a>"#;
        for (html, expected) in [
            (format!("{pill}: hi"), true),
            ("<A HREF='matrix:u/agent-a:x.org'>A</A>".into(), true),
            ("<p>one</p><p><b>@agent-a:x.org</b>, two</p>".into(), true),
            (format!("<blockquote>said</blockquote>{pill}"), true),
            (format!("<mx-reply><blockquote>{pill}</blockquote></mx-reply>thanks"), false),
            (format!("<blockquote><blockquote></blockquote>{pill}</blockquote>"), false),
            ("<pre><code>@agent-a:x.org</code></pre>".into(), false),
            (r#"<a href="https://example.org">@agent-a:x.org</a>"#.into(), false),
            (r#"<a href="https://evil.example/#/@agent-a:x.org">A</a>"#.into(), false),
        ] {
            assert_eq!(names_ghost(in_html(&html)), expected, "{html}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_leading_id_addresses_whatever_follows(rest in "[ -~\né😀]{0,200}") {
            let text = format!("@agent-a:x.org {rest}");
            prop_assert!(names_ghost(in_plain_text(&text)) && names_ghost(in_html(&text)));
        }

        #[test]
        fn nothing_inside_a_fence_or_a_quote_addresses(inside in "([ -_a-}\n]|( @agent-a:x\\.org )){0,60}") {
            let quoted: String = inside.lines().map(|line| format!("> {line}\n")).collect();
            let fenced = format!("```\n{inside}\n```");
            prop_assert!(in_plain_text(&fenced).is_empty() && in_plain_text(&quoted).is_empty());
        }
    }
}
