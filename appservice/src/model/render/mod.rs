//! Turns an agent's Markdown into the bodies of Matrix events.

mod html;
mod markdown;
mod split;

pub use markdown::code_ranges;
pub use split::split;

use super::{Private, outgoing::Body};

/// The serialized text of one event. With a status line, its relation and an edit's wrapping it stays under the
/// 45,000 bytes that are sure to fit in a Megolm event.
pub const MAX_BODY_BYTES: usize = 41_000;

fn render(markdown: &str) -> Body {
    // If the parser panics on an answer, its plain text still arrives.
    let html = std::panic::catch_unwind(|| html::from_markdown(markdown)).unwrap_or_default();
    Body { plain: Private(markdown.into()), html: html.map(Private) }
}

/// `body`, with a line of plain text beneath it. It is added after rendering, so no open code fence can swallow it.
pub fn with_footer(body: Body, footer: &str) -> Body {
    let html = body.html.map(|html| Private(format!("{}\n<p><em>{}</em></p>", html.0, html::escaped(footer))));
    Body { plain: Private(format!("{}\n\n{footer}", body.plain.0)), html }
}

fn serialized_size(body: &Body) -> usize {
    serde_json::to_vec(&(&body.plain, &body.html)).map_or(usize::MAX, |json| json.len())
}
