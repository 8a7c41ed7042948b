//! A control: something that a job's agent is to be told, at most once.

use serde::Deserialize;
use strum::Display;

use super::{Arrival, Prompt};
use crate::model::EventId;

#[derive(Clone, Debug)]
pub struct Control {
    /// The event that asked for it, which names it among its job's controls.
    pub event: EventId,
    pub arrived_as: Arrival,
    pub kind: ControlKind,
    pub state: ControlState,
}

#[derive(Clone, Debug)]
pub enum ControlKind {
    Cancel,
    /// The asker's answer to a question. `None` once it has ended, or if the stored one cannot be read.
    Answer(Option<Prompt>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ControlState {
    Pending,
    /// It may have been sent.
    A2aPrepared,
    Done,
    Ambiguous,
    Dropped,
}

impl Control {
    pub fn is_cancel(&self) -> bool {
        matches!(self.kind, ControlKind::Cancel)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, ControlState::Pending | ControlState::A2aPrepared)
    }

    /// The next to deal with: one that may have been sent, then a cancel, then an answer.
    pub fn next_of(controls: Vec<Self>) -> Option<Self> {
        let open = controls.into_iter().filter(Self::is_open);
        open.min_by_key(|control| (control.state == ControlState::Pending, !control.is_cancel()))
    }
}
