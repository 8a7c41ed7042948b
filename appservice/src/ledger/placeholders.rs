//! What a job shows while it runs: its placeholder, the edits of it, and its notes on progress.
//!
//! Each is stored ahead of its time. A quick answer deletes it unsent, and a crash cannot lose it.

use std::time::Duration;

use super::{Leased, Ledger, Result, columns::Json, commit::Commit, jobs::JobRow, outbox::Draft};
use crate::model::{
    Timestamp, catalogue,
    job::Job,
    limits::edit_interval,
    outgoing::{Body, Content, Kind},
};

const PLACEHOLDER_AFTER: Duration = Duration::from_secs(2);
/// Some agents say their answer as a status just before they finish. This lets the finish overtake it.
const PROGRESS_AFTER: Duration = Duration::from_secs(1);
const MAX_EDITS_PER_TURN: usize = 100;
const MAX_PROGRESS_NOTES: i64 = 3;

/// What a turn has put in the room, or may have.
pub struct Turn {
    pub has_placeholder: bool,
    extras_to_undo: Vec<Kind>,
}

impl Ledger {
    pub async fn report(
        &self,
        job: &Leased<Job>,
        draft: Option<&Body>,
        note: Option<&Body>,
        now: Timestamp,
    ) -> Result<()> {
        let mut commit = self.begin(now).await?;
        commit.fence(job.lease).await?;
        let row = commit.job(job.lease.id).await?;
        if let Some(draft) = draft {
            commit.show(&row, draft).await?;
        }
        if let Some(note) = note {
            commit.note_progress(&row, note).await?;
        }
        commit.finish_lazily().await
    }

    /// The delayed events that must be kept from firing.
    pub async fn armed(&self) -> Result<Vec<String>> {
        let armed = self.read(sql!("SELECT delay_id FROM bridge_outbox WHERE delay_id IS NOT NULL")).await?;
        Ok(armed.into_iter().map(|(delay,)| delay).collect())
    }
}

impl Commit<'_> {
    pub async fn open_turn(&mut self, job: &JobRow, placeholder: &Body) -> Result<()> {
        self.enqueue(
            Draft::reply(job, Kind::Status, "", Content::notice(placeholder)).due(self.now + PLACEHOLDER_AFTER),
        )
        .await
    }

    /// Makes `body` the placeholder's text. One that has not gone out yet is overwritten, which coalesces edits.
    pub async fn show(&mut self, job: &JobRow, body: &Body) -> Result<()> {
        let draft = Draft::saying(job, Kind::Status, body);
        let shown = "SELECT id, marker, first_attempt_at FROM bridge_outbox WHERE job_id = $1 AND turn = $2 AND kind = 'status' ORDER BY id";
        let shown: Vec<(i64, String, Option<Timestamp>)> = self.all(sql!(shown, job.id, job.turn)).await?;
        let Some((last, _, sent_at)) =
            shown.last().filter(|_| shown.iter().all(|(_, marker, _)| *marker != draft.marker))
        else {
            return Ok(());
        };
        // Another replica may have claimed it since it was read.
        let overwrite = "UPDATE bridge_outbox SET marker = $2, content = $3 WHERE id = $1 AND first_attempt_at IS NULL";
        if self.run(sql!(overwrite, last, draft.marker, Json(&draft.content.0))).await? == 1
            || shown.len() > MAX_EDITS_PER_TURN
        {
            return Ok(());
        }
        let due_at = sent_at.unwrap_or(self.now) + edit_interval(self.now.since(job.turn_began_at));
        self.enqueue(draft.due(due_at)).await
    }

    async fn note_progress(&mut self, job: &JobRow, note: &Body) -> Result<()> {
        let notes = "SELECT COUNT(*), COUNT(due_at) FROM bridge_outbox WHERE job_id = $1 AND kind = 'progress'";
        let (notes, unsent): (i64, i64) = self.one(sql!(notes, job.id)).await?;
        if notes >= MAX_PROGRESS_NOTES || unsent > 0 {
            return Ok(());
        }
        let prompt = &job.mention.matrix_event_id;
        let mut draft = Draft::saying(job, Kind::Progress, note);
        draft.content = draft.content.replying(prompt, Some(job.mention.thread_root.as_ref().unwrap_or(prompt)));
        self.enqueue(draft.due(self.now + PROGRESS_AFTER)).await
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
