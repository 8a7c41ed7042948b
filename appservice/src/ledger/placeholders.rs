//! What a job shows while it runs: its placeholder, and the edits of it.
//!
//! Each is stored ahead of its time. A quick answer deletes it unsent, and a crash cannot lose it.

use std::time::Duration;

use super::{Leased, Ledger, Queue, Result, columns::Json, commit::Commit, jobs::JobRow, outbox::Draft};
use crate::model::{
    Timestamp, catalogue,
    job::Job,
    limits::edit_interval,
    outgoing::{Content, Kind},
    placeholder::Placeholder,
};

const PLACEHOLDER_AFTER: Duration = Duration::from_secs(2);

/// What a turn has put in the room, or may have.
pub struct Turn {
    pub has_placeholder: bool,
    extras_to_undo: Vec<Kind>,
}

impl Ledger {
    pub async fn show(&self, job: &Leased<Job>, placeholder: &Placeholder, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let row = commit.job(job.lease.id).await?;
        commit.show(&row, placeholder).await?;
        commit.finish_lazily().await
    }

    /// The delayed events that must be kept from firing.
    pub async fn armed(&self) -> Result<Vec<String>> {
        let armed = self.read(sql!("SELECT delay_id FROM bridge_outbox WHERE delay_id IS NOT NULL")).await?;
        Ok(armed.into_iter().map(|(delay,)| delay).collect())
    }
}

impl Commit<'_> {
    pub async fn open_turn(&mut self, job: &JobRow, placeholder: &Placeholder) -> Result<()> {
        let draft = Draft::reply(job, Kind::Status, "", Content::notice(&placeholder.body()));
        self.enqueue(draft.due(self.now + PLACEHOLDER_AFTER)).await
    }

    /// An edit that has not gone out yet is overwritten, which coalesces them. The agent's first words go out at once.
    pub async fn show(&mut self, job: &JobRow, placeholder: &Placeholder) -> Result<()> {
        let store = "UPDATE bridge_delegations SET placeholder = $2 WHERE id = $1 AND terminal_reason IS NULL";
        if job.placeholder() == *placeholder || self.run(sql!(store, job.id, Json(placeholder))).await? == 0 {
            return Ok(());
        }
        let last = "SELECT id, first_attempt_at, due_at FROM bridge_outbox WHERE job_id = $1 AND turn = $2 AND kind = 'status' ORDER BY id DESC LIMIT 1";
        let last: Option<(i64, Option<Timestamp>, Option<Timestamp>)> =
            self.optional(sql!(last, job.id, job.turn)).await?;
        let Some((last, sent_at, due_at)) = last else { return Ok(()) };
        let draft = Draft::reply(job, Kind::Status, &format!("after {last}"), Content::notice(&placeholder.body()));
        let is_urgent = placeholder.has_news() && !job.placeholder().has_news();
        let due_at = due_at.filter(|_| !is_urgent).unwrap_or(self.now);
        // Another replica may have claimed it since it was read.
        let overwrite = "UPDATE bridge_outbox SET content = $2, due_at = $3 WHERE id = $1 AND first_attempt_at IS NULL";
        if self.run(sql!(overwrite, last, Json(&draft.content.0), due_at)).await? == 1 {
            self.wakes.queue_at(Queue::Outbox, due_at);
            return Ok(());
        }
        let interval = if is_urgent { Duration::ZERO } else { edit_interval(self.now.since(job.turn_began_at)) };
        self.enqueue(draft.due(sent_at.unwrap_or(self.now) + interval)).await
    }

    /// After a status has been sent: pins the placeholder and arms the outage notice, if so set.
    pub async fn add_extras(&mut self, job: i64, turn: i64) -> Result<()> {
        let conduct = &self.rules.conduct;
        for (is_wanted, kind) in
            [(conduct.pin_placeholders, Kind::Pin), (conduct.outage_notice_after.is_some(), Kind::Arm)]
        {
            if is_wanted
                && let job = self.job(job).await?
                && job.turn == turn
                && job.state != "reply_pending"
            {
                let words = if kind == Kind::Arm { catalogue::OUTAGE } else { "" };
                self.enqueue(Draft::reply(&job, kind, "", Content::words(words))).await?;
            }
        }
        Ok(())
    }

    /// Takes back what the turn has stored but never tried to send.
    pub async fn close_turn(&mut self, job: &JobRow) -> Result<Turn> {
        let untried = "DELETE FROM bridge_outbox WHERE job_id = $1 AND turn = $2 AND first_attempt_at IS NULL
            AND kind IN ('status', 'progress', 'pin', 'arm')";
        self.run(sql!(untried, job.id, job.turn)).await?;
        let tried = sql!("SELECT DISTINCT kind FROM bridge_outbox WHERE job_id = $1 AND turn = $2", job.id, job.turn);
        let tried: Vec<(Kind,)> = self.all(tried).await?;
        let undoing = [(Kind::Arm, Kind::Disarm), (Kind::Pin, Kind::Unpin)];
        let extras_to_undo =
            undoing.into_iter().filter(|(extra, _)| tried.contains(&(*extra,))).map(|(_, undo)| undo).collect();
        Ok(Turn { has_placeholder: tried.contains(&(Kind::Status,)), extras_to_undo })
    }

    pub async fn undo_extras(&mut self, job: &JobRow, turn: Turn) -> Result<()> {
        for undo in turn.extras_to_undo {
            self.enqueue(Draft::reply(job, undo, "", Content::words(""))).await?;
        }
        Ok(())
    }
}
