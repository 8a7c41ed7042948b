//! What an agent may be shown of a room's past, and who has chosen so.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sotto_common::choice_setting;
use strum::{EnumString, IntoStaticStr, VariantNames};

use super::{Timestamp, job::Mention};

pub const DEFAULT_RECAP: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum HistoryMode {
    Off,
    /// With `!recap`, or after a moderator's `!history on`.
    OnRequest,
    /// Also with every prompt, until a moderator's `!history off`.
    On,
}

choice_setting!(HistoryMode);

/// The operator's choice for one agent. The bounds are for one prompt.
#[derive(Clone, Copy, Debug)]
pub struct HistoryPolicy {
    pub mode: HistoryMode,
    pub max_messages: u32,
    pub max_bytes: u32,
}

impl Default for HistoryPolicy {
    fn default() -> Self {
        Self { mode: HistoryMode::OnRequest, max_messages: 500, max_bytes: 256 << 10 }
    }
}

/// Whom a `!history` command is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Room,
    Sender,
}

/// A `!history` command that has yet to take effect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistoryRequest {
    /// Its ghost is the one that responds.
    pub command: Mention,
    pub choice: Choice,
}

impl HistoryRequest {
    pub fn is_for_the_room(&self) -> bool {
        self.choice.holder == *self.command.room_id
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    /// The room's ID, or a person's.
    pub holder: String,
    pub is_on: bool,
    pub chosen_at: Timestamp,
}

/// When each holder last chose `off`. The homeserver keeps this, so that a rollback of the ledger cannot undo it.
/// It can only take consent away, so the homeserver need not be trusted with it.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawals {
    #[serde(default)]
    pub withdrawn_at: BTreeMap<String, Timestamp>,
}

/// Each holder's latest choice in one room.
#[derive(Debug, Default)]
pub struct Consent(BTreeMap<String, Choice>);

impl Consent {
    pub fn new(stored: Vec<Choice>, Withdrawals { withdrawn_at }: Withdrawals) -> Self {
        let withdrawn = withdrawn_at.into_iter().map(|(holder, chosen_at)| Choice { holder, is_on: false, chosen_at });
        let mut consent = Self::default();
        withdrawn.chain(stored).for_each(|choice| consent.note(choice));
        consent
    }

    /// It counts unless the holder has a later one.
    pub fn note(&mut self, choice: Choice) {
        if self.of(&choice.holder).is_none_or(|known| known.chosen_at <= choice.chosen_at) {
            self.0.insert(choice.holder.clone(), choice);
        }
    }

    pub fn of(&self, holder: &str) -> Option<&Choice> {
        self.0.get(holder)
    }

    pub fn is_withdrawn(&self, holder: &str) -> bool {
        self.of(holder).is_some_and(|choice| !choice.is_on)
    }

    pub fn withdrawals(&self) -> Withdrawals {
        let withdrawn = self.0.values().filter(|choice| !choice.is_on);
        Withdrawals { withdrawn_at: withdrawn.map(|choice| (choice.holder.clone(), choice.chosen_at)).collect() }
    }
}

/// How many messages a job's agent was shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub shown: i64,
    /// Counted for a recap only.
    pub left_out: Option<i64>,
}
