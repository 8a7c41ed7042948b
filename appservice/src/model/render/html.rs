//! Markdown to the HTML that Matrix allows. Tags come only from Markdown's own syntax, never from the text.

use pulldown_cmark::{Alignment, Event, LinkType, Tag};
use url::Url;

/// Clients drop what is nested past 100 tags, and a table or a code block is more than one.
const MAX_NESTING: usize = 32;

/// `None` if the text has no formatting.
pub fn from_markdown(markdown: &str) -> Option<String> {
    // For each open tag, the tag that was written in its place.
    let mut open: Vec<Option<Tag>> = Vec::new();
    let (mut safe, mut is_formatted) = (Vec::new(), markdown.contains('\\'));
    for event in super::parser(markdown) {
        is_formatted |=
            !matches!(event, Event::Start(Tag::Paragraph) | Event::End(_) | Event::Text(_) | Event::SoftBreak);
        match event {
            Event::Start(tag) => {
                let tag = allowed(tag).filter(|_| open.len() < MAX_NESTING);
                safe.extend(tag.clone().map(Event::Start));
                open.push(tag);
            }
            Event::End(_) => safe.extend(open.pop().flatten().map(|tag| Event::End(tag.to_end()))),
            Event::Html(line) => safe.extend([Event::Text(line.trim_end().to_owned().into()), Event::HardBreak]),
            Event::InlineHtml(text) => safe.push(Event::Text(text)),
            // In a chat, a new line is meant.
            Event::SoftBreak => safe.push(Event::HardBreak),
            other => safe.push(other),
        }
    }
    is_formatted.then(|| {
        let mut html = String::new();
        pulldown_cmark::html::push_html(&mut html, safe.into_iter());
        html.trim_end().into()
    })
}

/// The tag to write for `tag`. With none, its text is still written.
fn allowed(tag: Tag) -> Option<Tag> {
    match tag {
        // A client that fetched it would tell its host who is reading.
        Tag::Image { .. } => None,
        Tag::Link { link_type, dest_url, id, .. } => {
            let scheme_is_safe = |url: Url| matches!(url.scheme(), "https" | "http" | "mailto");
            let is_safe = link_type == LinkType::Email || Url::parse(&dest_url).is_ok_and(scheme_is_safe);
            is_safe.then_some(Tag::Link { link_type, dest_url, title: "".into(), id })
        }
        Tag::Table(columns) => Some(Tag::Table(vec![Alignment::None; columns.len()])),
        Tag::HtmlBlock => Some(Tag::Paragraph),
        other => Some(other),
    }
}

#[cfg(test)]
mod tests {
    use html5gum::{Token, Tokenizer};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn markdown_is_rendered_and_markup_stays_text() {
        for (markdown, html) in [
            ("**a**\nb", "<p><strong>a</strong><br />\nb</p>"),
            ("a <script>x</script>", "<p>a &lt;script&gt;x&lt;/script&gt;</p>"),
            ("<div onclick=x>", "<p>&lt;div onclick=x&gt;<br />\n</p>"),
            ("[a](javascript:x) [b](https://b.example \"t\")", "<p>a <a href=\"https://b.example\">b</a></p>"),
            ("![a cat](https://tracker.example/cat.png)", "<p>a cat</p>"),
            ("```rust\n<a>\n```", "<pre><code class=\"language-rust\">&lt;a&gt;\n</code></pre>"),
        ] {
            assert_eq!(from_markdown(markdown).as_deref(), Some(html));
        }
        assert_eq!(from_markdown("Just text, 1 < 2.\nTwo lines."), None);
    }

    const TAGS: &str =
        "p br hr a em strong del code pre blockquote ul ol li h1 h2 h3 h4 h5 h6 table thead tbody tr th td";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2_000, ..Default::default() })]

        #[test]
        fn only_allowed_tags_and_attributes_come_out(
            markdown in r#"([*_`~>#|!\[\]()<"'&\\: a1.\n-]|<img src=x>|</p>|\]\(javascript:x\)|\]\(https://a "t"\)|\n\|:-:\|\n|```){0,60}"#
        ) {
            for Ok(token) in Tokenizer::new(&from_markdown(&markdown).unwrap_or_default()) {
                let Token::StartTag(tag) = token else { continue };
                prop_assert!(TAGS.split(' ').any(|name| name.as_bytes() == tag.name.as_slice()));
                for (name, value) in &tag.attributes {
                    let is_safe_link = value.starts_with(b"https:") || value.starts_with(b"mailto:");
                    prop_assert!(matches!(name.as_slice(), b"class" | b"start") || name.as_slice() == b"href" && is_safe_link);
                }
            }
        }
    }
}
