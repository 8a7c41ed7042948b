//! Retention, scrubbing, the clock and the health probe.

use std::time::Duration;

use sotto_common::sql::Durability;

use super::{Durable, Ledger, Query, Queue, Result, Transaction, envelopes, signals::Wakes};
use crate::model::Timestamp;

/// Between replicas.
const CLOCK_SKEW: Duration = Duration::from_secs(5);
/// How long an unused conversation keeps its A2A context.
const CONVERSATIONS_LAST: Duration = Duration::from_hours(30 * 24);

/// Each deletes a bounded batch of rows from before `$1`, so that intake never waits long behind one. A message goes
/// only once `forgotten_at` covers it.
const PAST_RETENTION: [&str; 5] = [
    "DELETE FROM bridge_events WHERE id IN (SELECT id FROM bridge_events e WHERE retained_from < $1
         AND NOT EXISTS (SELECT 1 FROM bridge_encrypted_intake WHERE matrix_event_id = e.matrix_event_id AND terminal_reason IS NULL)
         AND NOT EXISTS (SELECT 1 FROM bridge_delegations WHERE matrix_event_id = e.matrix_event_id AND ended_at IS NULL)
         AND NOT EXISTS (SELECT 1 FROM bridge_delegations j JOIN bridge_outbox ON job_id = j.id
             WHERE matrix_event_id = e.matrix_event_id AND first_attempt_at > (SELECT forgotten_at FROM bridge_ledger))
     ORDER BY retained_from LIMIT 500)",
    "DELETE FROM bridge_transactions WHERE (transaction_id, body_sha256) IN
         (SELECT transaction_id, body_sha256 FROM bridge_transactions WHERE received_at < $1 LIMIT 500)",
    "DELETE FROM bridge_outbox WHERE id IN
         (SELECT id FROM bridge_outbox WHERE job_id IS NULL AND due_at IS NULL AND created_at < $1
          AND COALESCE(first_attempt_at, 0) <= (SELECT forgotten_at FROM bridge_ledger) LIMIT 500)",
    "DELETE FROM bridge_rate_limits WHERE bucket IN (SELECT bucket FROM bridge_rate_limits WHERE full_at < $1 * 1000 LIMIT 500)",
    // An episode lasts up to a day, however short the retention is.
    "DELETE FROM bridge_episodes WHERE last_at < $1 - 86400000",
];

/// What must outlive the rows from before `$1`: each room's latest use, and how far stamps will be unknown.
const KEPT_PAST_RETENTION: [&str; 2] = [
    "UPDATE bridge_rooms SET used_at = latest FROM (
         SELECT j.room_id AS used, MAX(j.received_at) AS latest FROM bridge_events e JOIN bridge_delegations j USING (matrix_event_id)
         WHERE retained_from < $1 GROUP BY j.room_id
     ) AS expiring WHERE room_id = used AND COALESCE(used_at, 0) < latest",
    "UPDATE bridge_ledger SET forgotten_at = latest FROM (SELECT MAX(first_attempt_at) AS latest FROM (
         SELECT first_attempt_at FROM bridge_events JOIN bridge_delegations j USING (matrix_event_id)
         JOIN bridge_outbox ON job_id = j.id WHERE retained_from < $1 AND ended_at IS NOT NULL
         UNION ALL SELECT first_attempt_at FROM bridge_outbox WHERE job_id IS NULL AND due_at IS NULL AND created_at < $1
     ) AS claims) AS expiring WHERE forgotten_at < latest",
];

/// Deletes what had ended before `retained_from`.
pub async fn purge(ledger: &Ledger, retained_from: Timestamp, now: Timestamp) -> Result<()> {
    for keep in KEPT_PAST_RETENTION {
        ledger.write(sql!(keep, retained_from), Durability::Lazy).await?;
    }
    for delete in PAST_RETENTION {
        // Alone, because an edit may be adding a job to an event that is about to go.
        loop {
            let mut transaction = ledger.begin_exclusive(now).await?;
            let deleted = transaction.run(sql!(delete, retained_from)).await?;
            transaction.commit().await?;
            if deleted == 0 {
                break;
            }
        }
    }
    ledger.write(sql!("DELETE FROM bridge_budgets WHERE day < $1", now.day()), Durability::Lazy).await?;
    let lapsed = sql!("DELETE FROM bridge_conversations WHERE used_at < $1", now - CONVERSATIONS_LAST);
    ledger.write(lapsed, Durability::Lazy).await?;
    Ok(())
}

/// After the clock was set back, work that was due in a moment would wait until it had caught up again.
pub async fn follow_the_clock_back(ledger: &Ledger, key_wait: Duration, now: Timestamp) -> Result<()> {
    let mut transaction = ledger.begin_exclusive(now).await?;
    for queue in Queue::ALL {
        transaction.write(sql!(format!("UPDATE {} SET due_at = $1 WHERE due_at > $1", queue.table()), now));
    }
    let envelopes = "UPDATE bridge_encrypted_intake SET next_attempt_at = $1, received_at = $1, deadline = $2
        WHERE terminal_reason IS NULL AND next_attempt_at > $1";
    transaction.write(sql!(envelopes, now, now + key_wait));
    let jobs = "UPDATE bridge_delegations SET received_at = $1, turn_began_at = $1 WHERE ended_at IS NULL AND received_at > $1";
    transaction.write(sql!(jobs, now));
    transaction.write(sql!("DELETE FROM bridge_rate_limits"));
    transaction.wakes = Wakes::everything(transaction.read(envelopes::rooms_with_live()).await?);
    transaction.commit().await?;
    Ok(())
}

/// Whether the ledger has been written at a time that is still well ahead.
pub fn is_ahead_of(now: Timestamp) -> Query<bool> {
    let ahead = sql!("SELECT 1 FROM bridge_transactions WHERE received_at > $1 LIMIT 1", now + CLOCK_SKEW);
    Query::<Option<(i64,)>>::optional(ahead).map(|found| found.is_some())
}

/// Neither time moves back, since two rooms may show one rollback.
pub fn set_floor(transaction: &mut Transaction, floor: Timestamp) {
    transaction.write(sql!("UPDATE bridge_ledger SET floor_at = $1 WHERE floor_at < $1", floor));
    transaction.write(sql!("UPDATE bridge_ledger SET forgotten_at = $1 WHERE forgotten_at < $1", floor));
}

/// A new ledger has sent nothing, so whatever an earlier one left in the rooms is no sign of a rollback.
pub async fn disown_earlier_stamps(ledger: &Ledger, now: Timestamp) -> Result<()> {
    let disown = "UPDATE bridge_ledger SET forgotten_at = $1 WHERE NOT EXISTS (SELECT 1 FROM bridge_ghosts)";
    ledger.write(sql!(disown, now), Durability::Durable).await?;
    Ok(())
}

/// Removes cleared content from SQLite's files. Returns false if it has to be tried again.
pub async fn scrub(ledger: &Ledger) -> Result<bool> {
    Ok(ledger.database.scrub().await?)
}

/// Proves that a commit can be made, which also puts every earlier one on the disk.
pub async fn probe(ledger: &Ledger) -> Result<Durable> {
    // SQLite would skip a write that changes nothing, and with it the wait for the disk.
    ledger.write(sql!("UPDATE bridge_ledger SET probed_at = probed_at + 1"), Durability::Durable).await?;
    Ok(Durable(()))
}
