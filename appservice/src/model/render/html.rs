//! Markdown to the HTML that Matrix allows. Tags come only from Markdown's own syntax, never from the text.

use comrak::{
    Arena, Node,
    arena_tree::NodeEdge,
    html::{format_document_with_formatter, format_node_default},
    nodes::{NodeLink, NodeMath, NodeValue, TableAlignment},
    options::Plugins,
};
use url::Url;

use super::markdown::options;

/// Clients drop what is nested past 100 tags, and a table or a code block is more than one.
const MAX_NESTING: usize = 32;

/// `None` if the text has no formatting.
pub fn from_markdown(markdown: &str) -> Option<String> {
    let (arena, options) = (Arena::new(), options());
    let document = comrak::parse_document(&arena, markdown, &options);
    let is_plain = |node: Node| {
        matches!(
            node.data().value,
            NodeValue::Document | NodeValue::Paragraph | NodeValue::Text(_) | NodeValue::SoftBreak
        )
    };
    if !markdown.contains('\\') && document.descendants().all(is_plain) {
        return None;
    }
    let mut around = Surroundings::default();
    for edge in Vec::from_iter(document.traverse()) {
        match edge {
            NodeEdge::Start(node) => {
                if let Some(value) = for_matrix(node, &around) {
                    node.data_mut().value = value;
                }
                around.count(node, 1);
            }
            NodeEdge::End(node) => around.count(node, -1),
        }
    }
    let mut html = String::new();
    // Unlike `format_html`, this does not insist that the tree could have come from Markdown.
    format_document_with_formatter(document, &options, &mut html, &Plugins::default(), format_node_default, ()).ok()?;
    Some(html.trim_end().into())
}

pub fn escaped(text: &str) -> String {
    let mut html = String::new();
    // Writing to a string cannot fail.
    let _ = comrak::html::escape(&mut html, text);
    html
}

/// How many nodes of each sort are open.
#[derive(Default)]
struct Surroundings {
    any: usize,
    links: usize,
    cells: usize,
}

impl Surroundings {
    fn count(&mut self, node: Node, change: isize) {
        self.any = self.any.saturating_add_signed(change);
        match node.data().value {
            NodeValue::Link(_) => self.links = self.links.saturating_add_signed(change),
            NodeValue::TableCell => self.cells = self.cells.saturating_add_signed(change),
            _ => {}
        }
    }
}

/// What to write in the node's place, if not the node itself. Its children are written either way.
fn for_matrix(node: Node, around: &Surroundings) -> Option<NodeValue> {
    const NO_TAG: NodeValue = NodeValue::EscapedTag("");
    let is_table_part = matches!(node.data().value, NodeValue::TableRow(_) | NodeValue::TableCell);
    let is_unwrapped = |parent: Node| matches!(parent.data().value, NodeValue::EscapedTag(_));
    let is_too_deep = if is_table_part { node.parent().is_some_and(is_unwrapped) } else { around.any > MAX_NESTING };
    if is_too_deep && node.first_child().is_some() {
        return Some(NO_TAG);
    }
    Some(match &node.data().value {
        // A client that fetched an image would tell its host who is reading, so it becomes a link.
        NodeValue::Link(link) | NodeValue::Image(link) if around.links == 0 && is_safe(link) => {
            if node.first_child().is_none() {
                let url = escaped(&link.url);
                return Some(NodeValue::Raw(format!("<a href=\"{url}\">{url}</a>")));
            }
            let mut link = link.clone();
            link.title.clear();
            NodeValue::Link(link)
        }
        NodeValue::Link(_) | NodeValue::Image(_) => NO_TAG,
        NodeValue::Subscript => NodeValue::EscapedTag("~"),
        NodeValue::Table(table) => {
            let mut table = table.clone();
            table.alignments.fill(TableAlignment::None);
            NodeValue::Table(table)
        }
        // Markdown has no other way to break a line in a cell.
        NodeValue::HtmlInline(tag) if around.cells > 0 && is_line_break(tag) => NodeValue::LineBreak,
        NodeValue::HtmlBlock(block) => {
            NodeValue::Raw(format!("<p>{}</p>\n", escaped(block.literal.trim_end()).replace('\n', "<br />\n")))
        }
        // Its last line was cut off, so it has no line break.
        NodeValue::CodeBlock(block) if block.fenced && !block.closed => {
            let mut block = block.clone();
            block.literal.truncate(block.literal.trim_end_matches('\n').len());
            NodeValue::CodeBlock(block)
        }
        NodeValue::MathBlock(block) => formula("div", block.literal.trim()),
        NodeValue::Math(math) => inline_formula(math, node),
        _ => return None,
    })
}

fn is_safe(link: &NodeLink) -> bool {
    Url::parse(&link.url).is_ok_and(|url| matches!(url.scheme(), "https" | "http" | "mailto"))
}

fn is_line_break(tag: &str) -> bool {
    tag.trim_matches(['<', '>', '/', ' ']).eq_ignore_ascii_case("br")
}

fn inline_formula(math: &NodeMath, node: Node) -> NodeValue {
    let tex = &math.literal;
    let starts_a_word =
        |next: Node| next.data().value.text().is_some_and(|text| text.starts_with(|c: char| c.is_ascii_alphabetic()));
    let is_alone = node.previous_sibling().is_none() && node.next_sibling().is_none();
    if math.latex && math.display_math && tex.chars().all(|c| c.is_alphanumeric() || " .,".contains(c)) {
        // Brackets that were only escaped, as in a citation.
        NodeValue::Text(format!("[{tex}]").into())
    } else if !math.latex && !math.display_math && node.next_sibling().is_some_and(starts_a_word) {
        // Two variables of a shell, as in `$HOME/$USER`.
        NodeValue::Text(format!("${tex}$").into())
    } else {
        formula(if math.display_math && is_alone { "div" } else { "span" }, tex.trim())
    }
}

/// A client that cannot typeset it shows the source.
fn formula(tag: &str, tex: &str) -> NodeValue {
    let tex = escaped(tex);
    NodeValue::Raw(format!("<{tag} data-mx-maths=\"{tex}\"><code>{tex}</code></{tag}>"))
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
            ("<div onclick=x>", "<p>&lt;div onclick=x&gt;</p>"),
            ("[a](javascript:x) [b](https://b.example \"t\")", "<p>a <a href=\"https://b.example\">b</a></p>"),
            (
                "![a cat](https://tracker.example/cat.png)",
                "<p><a href=\"https://tracker.example/cat.png\">a cat</a></p>",
            ),
            ("![](https://a.example/c)", "<p><a href=\"https://a.example/c\">https://a.example/c</a></p>"),
            ("[![a](https://a.example)](https://b.example)", "<p><a href=\"https://b.example\">a</a></p>"),
            ("```\ncut o", "<pre><code>cut o</code></pre>"),
            ("```rust\n<a>\n```", "<pre><code class=\"language-rust\">&lt;a&gt;\n</code></pre>"),
        ] {
            assert_eq!(from_markdown(markdown).as_deref(), Some(html));
        }
        assert_eq!(from_markdown("Just text, 1 < 2.\nTwo lines."), None);
    }

    #[test]
    fn text_comes_out_as_models_mean_it() {
        let formula = |tag: &str, tex: &str| format!("<{tag} data-mx-maths=\"{tex}\"><code>{tex}</code></{tag}>");
        for (markdown, expected) in [
            ("so $a^*<b^*$.", formula("span", "a^*&lt;b^*")),
            (r"so \(x_1\)", formula("span", "x_1")),
            ("$$\na \\\\ b\n=\nc\n$$", formula("div", "a \\\\ b\n=\nc")),
            ("\\[\nx^2\n\\]", formula("div", "x^2")),
            ("**$5** or $5/$10, ~$3 or ~$4", "<strong>$5</strong> or $5/$10, ~$3 or ~$4".into()),
            ("*in* $HOME/$USER", "<em>in</em> $HOME/$USER".into()),
            (r"see \[1\]", "see [1]".into()),
            ("**重要：**先保存", "<strong>重要：</strong>先保存".into()),
            ("1~2天，3~4元 ~~no~~", "1~2天，3~4元 <del>no</del>".into()),
            ("|a|\n|-|\n|b<BR/>c|", "<td>b<br />\nc</td>".into()),
            ("write a <br> tag", "write a &lt;br&gt; tag".into()),
        ] {
            let html = from_markdown(markdown).unwrap_or_default();
            assert!(html.contains(&expected), "{html}");
        }
    }

    #[test]
    fn deep_text_loses_its_tags_and_keeps_its_words() {
        let html = from_markdown(&format!("{0}deep\n{0}\n{0}|a|\n{0}|-|\n{0}|cell|", "> ".repeat(90))).unwrap();
        assert!(html.matches("<blockquote>").count() == MAX_NESTING && html.contains("deep") && html.contains("cell"));
    }

    const TAGS: &str =
        "span div p br hr a em strong del code pre blockquote ul ol li h1 h2 h3 h4 h5 h6 table thead tbody tr th td";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2_000, ..Default::default() })]

        #[test]
        fn only_allowed_tags_and_attributes_come_out(
            markdown in r#"([*_`~$>#|!\[\]()<"'&\\: a1.\n-]|<img src=x>|</p>|\]\(javascript:x\)|\]\(https://a "t"\)|\n\|:-:\|\n|```){0,60}"#
        ) {
            for Ok(token) in Tokenizer::new(&from_markdown(&markdown).unwrap_or_default()) {
                let Token::StartTag(tag) = token else { continue };
                prop_assert!(TAGS.split(' ').any(|name| name.as_bytes() == tag.name.as_slice()));
                for (name, value) in &tag.attributes {
                    let is_safe_link = value.starts_with(b"https:") || value.starts_with(b"mailto:");
                    prop_assert!(matches!(name.as_slice(), b"class" | b"start" | b"data-mx-maths") || name.as_slice() == b"href" && is_safe_link);
                }
            }
        }
    }
}
