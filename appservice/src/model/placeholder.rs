//! What a job shows while it runs: the text so far, and one line beneath it.

use serde::{Deserialize, Serialize};

use super::{Private, catalogue, outgoing::Body, render, transcript::Fingerprint};

/// It is stored with the job, so it has been scanned for credentials.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placeholder {
    pub draft: Private<String>,
    pub line: StatusLine,
    pub shown_before_questions: Vec<Fingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StatusLine {
    #[default]
    Queued,
    Working,
    Progress(Private<String>),
    Unreachable,
    Cancelling,
}

impl Placeholder {
    pub fn with_line(&self, line: StatusLine) -> Self {
        Self { line, ..self.clone() }
    }

    /// Whether it shows anything that the agent has said.
    pub fn has_news(&self) -> bool {
        !self.draft.0.is_empty() || matches!(self.line, StatusLine::Progress(_))
    }

    /// With as much of the draft as one event holds.
    pub fn body(&self) -> Body {
        match render::split(&self.draft.0).next() {
            Some(draft) => render::with_footer(draft, &catalogue::beneath_draft(&self.line)),
            None => Body::plain(catalogue::without_draft(&self.line)),
        }
    }
}
