//! Why a call to an agent came to nothing.

use std::fmt::Display;

use super::{Private, job::JobEnd};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    /// How a job ends that fails so. Only `AgentUnreachable` proves that nothing was sent.
    pub end: JobEnd,
    /// For the operator. It never quotes the agent.
    pub detail: String,
    /// The agent's own words, if it had any.
    pub words: Option<Private<String>>,
}

impl Failure {
    pub fn new(end: JobEnd, detail: impl Display) -> Self {
        Self { end, detail: format!("{detail:#}"), words: None }
    }

    pub fn lost(detail: impl Display) -> Self {
        Self::new(JobEnd::AcknowledgementLost, format_args!("the agent's response was lost: {detail}"))
    }

    pub fn unreadable() -> Self {
        Self::new(JobEnd::ResponseUnreadable, "the agent's response is not in its protocol")
    }

    pub fn too_large() -> Self {
        Self::new(JobEnd::ResponseTooLarge, "the agent's response is over the limit")
    }

    /// Whether the agent, or the way to it, is only down or busy.
    pub fn is_outage(&self) -> bool {
        matches!(self.end, JobEnd::AgentUnreachable | JobEnd::AcknowledgementLost | JobEnd::AgentRateLimited)
    }
}
