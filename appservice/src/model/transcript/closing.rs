//! Decides what a task's final status adds to its answer.

use super::{
    overlap::{includes, is_richer},
    passages::paragraphs,
};

/// A text is a stock phrase if it has one of these words, and no others but fillers.
const ENDINGS: [&str; 7] = ["complete", "completed", "done", "finished", "success", "succeeded", "successfully"];
const FILLERS: [&str; 17] = [
    "agent",
    "all",
    "been",
    "execution",
    "has",
    "is",
    "job",
    "processed",
    "processing",
    "request",
    "response",
    "run",
    "task",
    "the",
    "was",
    "workflow",
    "your",
];

/// Whether it only says that the task is over, like "Task completed successfully".
pub fn is_stock_phrase(text: &str) -> bool {
    let text = text.to_lowercase();
    let mut words =
        text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty() && !FILLERS.contains(word));
    words.next().is_some_and(|word| ENDINGS.contains(&word)) && words.all(|word| ENDINGS.contains(&word))
}

/// `answer`, and `closing` if that adds to it.
pub fn with_closing(answer: String, closing: &str) -> String {
    if answer.trim().is_empty() || is_richer(closing, &answer) {
        return closing.into();
    }
    if includes(&answer, closing) || is_stock_phrase(closing) {
        return answer;
    }
    paragraphs([&*answer, closing])
}
