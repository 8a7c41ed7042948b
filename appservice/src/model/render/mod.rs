//! Turns an agent's Markdown into the bodies of Matrix events.

mod html;
mod split;

pub use split::split;

use super::{Private, outgoing::Body};

/// The serialized text of one event. With its relation and an edit's wrapping it stays under the
/// 45,000 bytes that are sure to fit in a Megolm event.
pub const MAX_BODY_BYTES: usize = 41_000;

fn render(markdown: &str) -> Body {
    // If the parser panics on an answer, its plain text still arrives.
    let html = std::panic::catch_unwind(|| html::from_markdown(markdown)).unwrap_or_default();
    Body { plain: Private(markdown.into()), html: html.map(Private) }
}

fn serialized_size(body: &Body) -> usize {
    serde_json::to_vec(&(&body.plain, &body.html)).map_or(usize::MAX, |json| json.len())
}

fn parser(markdown: &str) -> pulldown_cmark::Parser<'_> {
    use pulldown_cmark::Options;
    pulldown_cmark::Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH)
}
