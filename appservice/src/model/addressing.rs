//! Finds whom a text addresses: by a pill, or by a user ID that is no part of a longer word.
//! Code, quotes and URLs address nobody.

use std::{collections::BTreeSet, sync::LazyLock};

use html5gum::{Token, Tokenizer};
use regex::Regex;
use ruma::{MatrixToUri, MatrixUri, matrix_uri::MatrixId};

use super::{UserId, render::code_ranges};

const SILENT_TAGS: [&[u8]; 4] = [b"code", b"pre", b"blockquote", b"mx-reply"];
const INLINE_TAGS: [&[u8]; 9] = [b"b", b"i", b"u", b"s", b"em", b"strong", b"del", b"span", b"font"];
/// Stands in for what is left out, so that its neighbours do not become words of their own.
const LEFT_OUT: &str = "\u{fffc}";
/// In one message. The addresses of further ones are not passed on.
const MAX_LINKS: usize = 256;

/// What a message's HTML says that its plain text may not.
#[derive(Default)]
pub struct Html {
    pub addressed: BTreeSet<UserId>,
    /// In their order, pills included.
    pub links: Vec<Link>,
}

pub struct Link {
    pub label: String,
    pub href: String,
    /// Set for a pill.
    pub user: Option<UserId>,
}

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

pub fn in_html(html: &str) -> Html {
    let (mut found, mut spoken) = (Html::default(), String::new());
    let (mut silent_depth, mut in_fallback, mut link) = (0usize, false, None::<Link>);
    for Ok(token) in Tokenizer::new(html) {
        let name = match token {
            Token::String(text) => {
                let said = link.as_mut().map(|link| &mut link.label).or((silent_depth == 0).then_some(&mut spoken));
                said.into_iter().for_each(|said| said.push_str(&String::from_utf8_lossy(&text)));
                continue;
            }
            Token::StartTag(tag) => {
                silent_depth += usize::from(SILENT_TAGS.contains(&tag.name.as_slice()));
                in_fallback |= tag.name.as_slice() == b"mx-reply";
                if tag.name.as_slice() == b"a" && !in_fallback {
                    let href = tag.attributes.get(b"href".as_slice()).map(|href| String::from_utf8_lossy(href));
                    let href = href.unwrap_or_default().into_owned();
                    let user = pill(&href);
                    found.addressed.extend(user.clone().filter(|_| silent_depth == 0));
                    link = Some(Link { label: String::new(), href, user });
                }
                tag.name
            }
            Token::EndTag(tag) => {
                silent_depth = silent_depth.saturating_sub(SILENT_TAGS.contains(&tag.name.as_slice()).into());
                in_fallback &= tag.name.as_slice() != b"mx-reply";
                let ended = link.take_if(|_| tag.name.as_slice() == b"a");
                found.links.extend(ended.filter(|_| found.links.len() < MAX_LINKS));
                tag.name
            }
            _ => continue,
        };
        if !INLINE_TAGS.contains(&name.as_slice()) {
            spoken.push(' ');
        }
    }
    found.addressed.extend(typed_ids(&spoken));
    found
}

fn pill(href: &str) -> Option<UserId> {
    let target = MatrixToUri::parse(href).map(|link| link.id().clone());
    match target.or_else(|_| MatrixUri::parse(href).map(|link| link.id().clone())).ok()? {
        MatrixId::User(user) => user.as_str().parse().ok(),
        _ => None,
    }
}

/// Scripts without capitals, such as Chinese, put no spaces around a word, so their letters do not count.
pub fn is_part_of_a_word(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase() || c.is_numeric()
}

fn typed_ids(text: &str) -> impl Iterator<Item = UserId> {
    #[expect(clippy::expect_used, reason = "the pattern is fixed")]
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        let id = r"@[!-9;-?A-~]+:(?:\[[0-9a-fA-F:.]+\]|[A-Za-z0-9.-]*[A-Za-z0-9])(?::[0-9]+)?";
        Regex::new(id).expect("the pattern is valid")
    });
    let continues_a_word = |c: char| is_part_of_a_word(c) || LEFT_OUT.contains(c);
    let opens = move |c: char| "([{<*,".contains(c) || !c.is_ascii() && !continues_a_word(c) && !"“„‘«".contains(c);
    let closes = move |c: char| !continues_a_word(c) && !"/@_".contains(c);
    let words = text.split_whitespace().filter(|word| word.contains('@'));
    words.flat_map(move |word| {
        let before_any_url = word.find("://").unwrap_or(word.len());
        let stands_alone = move |id: &regex::Match| {
            id.start() < before_any_url
                && word[..id.start()].chars().next_back().is_none_or(opens)
                && word[id.end()..].chars().next().is_none_or(closes)
        };
        ID.find_iter(word).filter(stands_alone).flat_map(|id| id.as_str().parse())
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn names_ghost(addressed: BTreeSet<UserId>) -> bool {
        addressed.contains(&"@agent-a:x.org".parse().unwrap())
    }

    #[test]
    fn a_typed_id_counts_unless_it_is_part_of_a_word_or_in_code_quotes_and_urls() {
        for (body, expected) in [
            ("@agent-a:x.org", true),
            ("hi @agent-a:x.org, how are you", true),
            ("@agent-a:x.org: go", true),
            ("well, @agent-a:x.org?!", true),
            ("> a quote\n@agent-a:x.org is that so?", true),
            ("```\ncode\n```\n@agent-a:x.org review it", true),
            ("a stray ` and @agent-a:x.org", true),
            ("@agent-a:x.org，这是什么？", true),
            ("请问@agent-a:x.org这是什么", true),
            ("ready (@agent-a:x.org)?", true),
            ("「@agent-a:x.org」と[@b:y]", true),
            ("josé@agent-a:x.org", false),
            ("https://example.org/(@agent-a:x.org)", false),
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
            assert_eq!(names_ghost(in_html(&html).addressed), expected, "{html}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_leading_id_addresses_whatever_follows(rest in "[ -~\né😀]{0,200}") {
            let text = format!("@agent-a:x.org {rest}");
            prop_assert!(names_ghost(in_plain_text(&text)) && names_ghost(in_html(&text).addressed));
        }

        #[test]
        fn nothing_inside_a_fence_or_a_quote_addresses(inside in "([ -_a-}\n]|( @agent-a:x\\.org )){0,60}") {
            let quoted: String = inside.lines().map(|line| format!("> {line}\n")).collect();
            let fenced = format!("```\n{inside}\n```");
            prop_assert!(in_plain_text(&fenced).is_empty() && in_plain_text(&quoted).is_empty());
        }
    }
}
