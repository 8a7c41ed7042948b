//! What an operator can do to one job.

use serde::{Deserialize, Serialize};

use super::{Ledger, Result, jobs::JobRow};
use crate::model::Timestamp;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Intervention {
    /// As its asker could.
    Cancel(i64),
    /// An ended job no longer needs a look.
    Dismiss(i64),
}

impl Ledger {
    /// `None` if there is no such job, and false if it is in no state for that.
    pub async fn intervene(&self, intervention: Intervention, now: Timestamp) -> Result<Option<bool>> {
        let (Intervention::Cancel(id) | Intervention::Dismiss(id)) = intervention;
        let mut commit = self.begin(now).await?;
        let job: Option<JobRow> = commit.optional(sql!("SELECT * FROM bridge_delegations WHERE id = $1", id)).await?;
        let applies = match (intervention, &job) {
            (Intervention::Cancel(_), Some(job)) if job.prompt().is_some() => {
                // A control is named after the event that asked for it.
                let by = format!("$operator-{}", now.0).parse().unwrap_or_else(|_| job.mention.matrix_event_id.clone());
                commit.cancel_job(job, &by).await.map(|()| true)?
            }
            (Intervention::Dismiss(_), Some(job)) if matches!(&*job.state, "ambiguous" | "dead") => commit
                .run(sql!("INSERT INTO bridge_dismissals VALUES ($1) ON CONFLICT DO NOTHING", id))
                .await
                .map(|_| true)?,
            _ => false,
        };
        commit.finish().await.map(|()| job.map(|_| applies))
    }
}
