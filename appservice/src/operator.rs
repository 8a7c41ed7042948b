//! What an operator can do to the jobs in the ledger.

use serde::{Deserialize, Serialize};

use crate::{
    ledger::{Ledger, jobs},
    model::{Timestamp, job::StateName, limits::Conduct},
    policy::job::JobPlan,
    retry::RetryReason,
};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Intervention {
    /// As its asker could.
    Cancel(i64),
    /// Gives up what has not been posted of its outcome.
    DropReply(i64),
    /// An ended job no longer needs a look.
    Dismiss(i64),
}

/// `None` if there is no such job, and false if it is in no state for that.
pub async fn intervene(
    ledger: &Ledger,
    conduct: &Conduct,
    intervention: Intervention,
    now: Timestamp,
) -> Result<Option<bool>, RetryReason> {
    let (Intervention::Cancel(id) | Intervention::DropReply(id) | Intervention::Dismiss(id)) = intervention;
    let mut transaction = ledger.begin_exclusive(now).await?;
    let Some(snapshot) = transaction.read(jobs::find(&ledger.key, id)).await? else { return Ok(None) };
    let mut plan = JobPlan::new(snapshot, conduct, now);
    let job = plan.job();
    let applies = match intervention {
        Intervention::Cancel(_) if job.state.is_open() => {
            // A control is named after the event that asked for it.
            let by = format!("$operator-{}", now.0).parse().unwrap_or_else(|_| job.mention.matrix_event_id.clone());
            plan.cancel(&by)?;
            true
        }
        Intervention::DropReply(_) => plan.drop_reply()?,
        Intervention::Dismiss(_) if matches!(job.state.name(), StateName::Ambiguous | StateName::Dead) => {
            jobs::dismiss(&mut transaction, id);
            true
        }
        _ => false,
    };
    transaction.apply(plan.finish().1);
    transaction.commit().await?;
    Ok(Some(applies))
}
