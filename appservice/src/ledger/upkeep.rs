//! Retention, scrubbing, the clock and the health probe.

use std::time::Duration;

use super::{Ledger, Queue, Result, signals::Wakes};
use crate::model::Timestamp;

/// Between replicas.
const CLOCK_SKEW: Duration = Duration::from_secs(5);
/// How long an unused conversation keeps its A2A context.
const CONVERSATIONS_LAST: Duration = Duration::from_hours(30 * 24);

/// Each deletes a bounded batch of rows from before `$1`, so that intake never waits long behind one.
const PAST_RETENTION: [&str; 4] = [
    "DELETE FROM bridge_events WHERE id IN (SELECT id FROM bridge_events e WHERE retained_from < $1
         AND NOT EXISTS (SELECT 1 FROM bridge_encrypted_intake WHERE matrix_event_id = e.matrix_event_id AND terminal_reason IS NULL)
         AND NOT EXISTS (SELECT 1 FROM bridge_delegations WHERE matrix_event_id = e.matrix_event_id AND ended_at IS NULL)
     ORDER BY retained_from LIMIT 500)",
    "DELETE FROM bridge_transactions WHERE (transaction_id, body_sha256) IN
         (SELECT transaction_id, body_sha256 FROM bridge_transactions WHERE received_at < $1 LIMIT 500)",
    "DELETE FROM bridge_outbox WHERE id IN
         (SELECT id FROM bridge_outbox WHERE job_id IS NULL AND due_at IS NULL AND created_at < $1 LIMIT 500)",
    "DELETE FROM bridge_rate_limits WHERE bucket IN (SELECT bucket FROM bridge_rate_limits WHERE full_at < $1 * 1000 LIMIT 500)",
];

impl Ledger {
    /// Deletes what has ended and is past retention.
    pub async fn purge(&self, now: Timestamp) -> Result<()> {
        for delete in PAST_RETENTION {
            while self.write(sql!(delete, now - self.rules.limits.retention)).await? > 0 {}
        }
        self.write(sql!("DELETE FROM bridge_budgets WHERE day < $1", now.day())).await?;
        self.write(sql!("DELETE FROM bridge_conversations WHERE used_at < $1", now - CONVERSATIONS_LAST))
            .await
            .map(drop)
    }

    /// After the clock was set back, work that was due in a moment would wait until it had caught up again.
    pub async fn follow_the_clock_back(&self, now: Timestamp) -> Result<()> {
        let mut commit = self.begin(now).await?;
        for queue in Queue::ALL {
            commit.run(sql!(format!("UPDATE {} SET due_at = $1 WHERE due_at > $1", queue.table()), now)).await?;
        }
        let envelopes = "UPDATE bridge_encrypted_intake SET next_attempt_at = $1, received_at = $1, deadline = $2
            WHERE terminal_reason IS NULL AND next_attempt_at > $1";
        commit.run(sql!(envelopes, now, now + self.rules.limits.key_wait)).await?;
        let jobs = "UPDATE bridge_delegations SET received_at = $1, turn_began_at = $1 WHERE ended_at IS NULL AND received_at > $1";
        commit.run(sql!(jobs, now)).await?;
        commit.run(sql!("DELETE FROM bridge_rate_limits")).await?;
        commit.finish().await?;
        self.signals.raise(Wakes::everything(self.rooms_with_envelopes().await?));
        Ok(())
    }

    /// Whether the ledger has been written at a time that is still well ahead.
    pub async fn is_ahead_of(&self, now: Timestamp) -> Result<bool> {
        let ahead = sql!("SELECT 1 FROM bridge_transactions WHERE received_at > $1 LIMIT 1", now + CLOCK_SKEW);
        Ok(!self.read::<(i64,)>(ahead).await?.is_empty())
    }

    /// Removes cleared content from SQLite's files. Returns false if it has to be tried again.
    pub async fn scrub(&self) -> Result<bool> {
        Ok(self.database.scrub().await?)
    }

    /// Proves that a commit can be made.
    pub async fn probe(&self, now: Timestamp) -> Result<()> {
        self.write(sql!("UPDATE bridge_ledger SET probed_at = $1", now)).await.map(drop)
    }
}
