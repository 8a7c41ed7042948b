//! What a job shows while it runs: its placeholder, the edits of it, and its extras.
//!
//! Each is stored ahead of its time. A quick answer deletes it unsent, and a crash cannot lose it.

use std::time::Duration;

use super::JobPlan;
use crate::model::{
    Timestamp, catalogue,
    effect::Effect,
    job::Job,
    limits::edit_interval,
    outbox::{Draft, StoredMessage},
    outgoing::{Content, Kind},
    placeholder::Placeholder,
};

const PLACEHOLDER_AFTER: Duration = Duration::from_secs(2);
/// News that comes and goes must not skip the time between edits for ever.
const MAX_URGENT_STATUSES: usize = 5;

/// The placeholder of a turn that begins now.
pub fn first_status(job: &Job, now: Timestamp) -> Draft {
    Draft::reply(job, Kind::Status, "", Content::notice(&job.turn.placeholder.body())).due(now + PLACEHOLDER_AFTER)
}

impl JobPlan<'_> {
    /// An edit that has not gone out yet is overwritten, which coalesces them. The agent's first words go out at once.
    pub fn show(&mut self, placeholder: Placeholder) {
        let turn = &self.job().turn;
        if turn.placeholder == placeholder || !self.job().state.is_open() {
            return;
        }
        let statuses = self.of_this_turn().filter(|message| message.kind == Kind::Status).count();
        let is_urgent = placeholder.has_news() && !turn.placeholder.has_news() && statuses < MAX_URGENT_STATUSES;
        let interval = if is_urgent { Duration::ZERO } else { edit_interval(self.now.since(turn.began_at)) };
        let content = Content::notice(&placeholder.body());
        self.snapshot.job.turn.placeholder = placeholder;
        self.has_changed = true;

        let Some(last) = self.of_this_turn().filter(|message| message.kind == Kind::Status).last() else { return };
        let edit = Draft::reply(self.job(), Kind::Status, &format!("after {}", last.id), content);
        let effect = match last.first_attempt_at {
            Some(sent_at) => edit.due(sent_at + interval).into(),
            None => {
                let due_at = last.due_at.filter(|_| !is_urgent).unwrap_or(self.now);
                Effect::Rewrite { marker: last.marker.clone(), ghost: edit.ghost, content: edit.content, due_at }
            }
        };
        self.effects.push(effect);
    }

    /// Once the placeholder is in the room: pins it and arms the outage notice, if so set.
    pub(super) fn add_extras(&mut self) {
        let arms = self.conduct.outage_notice_after.is_some();
        for (is_wanted, kind, words) in
            [(self.conduct.pin_placeholders, Kind::Pin, ""), (arms, Kind::Arm, catalogue::OUTAGE)]
        {
            if is_wanted && self.of_this_turn().all(|message| message.kind != kind) {
                self.say(Draft::reply(self.job(), kind, "", Content::words(words)));
            }
        }
    }

    pub(super) fn undo_extras(&mut self) {
        for (extra, undo) in [(Kind::Arm, Kind::Disarm), (Kind::Pin, Kind::Unpin)] {
            if self.has_tried(extra) {
                self.say(Draft::reply(self.job(), undo, "", Content::words("")));
            }
        }
    }

    /// Takes back what the turn has stored about its progress, but never tried to send.
    pub(super) fn withdraw_untried(&mut self) {
        let is_untried = |message: &&StoredMessage| {
            matches!(message.kind, Kind::Status | Kind::Progress | Kind::Pin | Kind::Arm)
                && message.first_attempt_at.is_none()
        };
        let untried = Vec::from_iter(self.of_this_turn().filter(is_untried).map(|message| message.id));
        self.snapshot.messages.retain(|message| !untried.contains(&message.id));
        self.effects.extend((!untried.is_empty()).then_some(Effect::Withdraw(untried)));
    }

    /// Whether the turn has put such a message in the room, or may have.
    pub(super) fn has_tried(&self, kind: Kind) -> bool {
        self.of_this_turn().any(|message| message.kind == kind && message.first_attempt_at.is_some())
    }

    fn of_this_turn(&self) -> impl Iterator<Item = &StoredMessage> {
        self.snapshot.messages.iter().filter(|message| message.turn == self.job().turn.number)
    }
}
