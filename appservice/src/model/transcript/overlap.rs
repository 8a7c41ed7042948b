//! Compares two texts that may be copies of one another.

/// A shorter text can stand inside another by chance.
const SHORTEST_REPEAT_BYTES: usize = 12;

/// The text without its white space, on which copies tend to differ.
pub fn squashed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Whether `text` says all that `other` does.
pub fn includes(text: &str, other: &str) -> bool {
    let (text, other) = (squashed(text), squashed(other));
    text.starts_with(&other) || text.ends_with(&other) || other.len() >= SHORTEST_REPEAT_BYTES && text.contains(&other)
}

/// Whether `text` says all that `other` does, and more.
pub fn is_richer(text: &str, other: &str) -> bool {
    includes(text, other) && squashed(text).len() > squashed(other).len()
}
