//! A worker's commits. Each reads the job afresh under its lease, plans a step, and writes the effects.

use crate::{
    ledger::{Durable, Leased, Ledger, Transaction, jobs},
    model::{Timestamp, job::Job, limits::Conduct},
    policy::job::{JobPlan, Planned},
    retry::RetryReason,
};

#[derive(Clone, Copy)]
pub struct Commits<'a> {
    pub ledger: &'a Ledger,
    pub conduct: &'a Conduct,
}

impl Commits<'_> {
    /// Returns the job as the step has left it.
    pub async fn lazy(
        self,
        job: &Leased<Job>,
        now: Timestamp,
        step: impl FnOnce(&mut JobPlan) -> Planned,
    ) -> Result<Job, RetryReason> {
        let mut transaction = self.ledger.begin(&[&job.work.mention.room_id], now).await?;
        let changed = self.plan(&mut transaction, job, step).await?;
        transaction.commit().await?;
        Ok(changed)
    }

    /// For a step after which something is sent to the agent.
    pub async fn durable(
        self,
        job: &Leased<Job>,
        now: Timestamp,
        step: impl FnOnce(&mut JobPlan) -> Planned,
    ) -> Result<(Job, Durable), RetryReason> {
        let mut transaction = self.ledger.begin_durable(&[&job.work.mention.room_id], now).await?;
        let changed = self.plan(&mut transaction, job, step).await?;
        Ok((changed, transaction.commit().await?))
    }

    async fn plan(
        self,
        transaction: &mut Transaction<'_>,
        job: &Leased<Job>,
        step: impl FnOnce(&mut JobPlan) -> Planned,
    ) -> Result<Job, RetryReason> {
        let snapshot = transaction.read_under(&job.lease, jobs::get(&self.ledger.key, job.lease.id)).await?;
        let mut plan = JobPlan::new(snapshot, self.conduct, transaction.now);
        step(&mut plan)?;
        let (changed, effects) = plan.finish();
        transaction.apply(effects);
        Ok(changed)
    }
}
