//! `sotto jobs`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sotto_common::process::NotFound;

use super::{
    Dir,
    report::{Report, age, table},
    setting,
};
use crate::{
    clock,
    config::Config,
    ledger::{JobFilter, JobRecord, Ledger, Records},
    model::RoomId,
    operator::{self, Intervention},
    service::admin::Running,
};

const STATES: [&str; 9] = [
    "pending",
    "a2a_prepared",
    "awaiting_task",
    "awaiting_input",
    "reply_pending",
    "delivered",
    "denied",
    "ambiguous",
    "dead",
];

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Jobs {
    #[command(subcommand)]
    action: Option<Action>,
    /// The installation's folder
    #[arg(long, required = true)]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Only jobs in this state
    #[arg(long, value_parser = STATES)]
    state: Option<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only this room's
    #[arg(long, value_name = "ID", value_parser = setting::<RoomId>)]
    room: Option<RoomId>,
    /// At most this many
    #[arg(long, default_value_t = 50)]
    limit: u32,
}

#[derive(Subcommand)]
enum Action {
    /// Cancel a job, as its asker could
    Cancel(One),
    /// Give up a reply that cannot be posted, which frees its conversation
    Drop(One),
    /// Stop listing an ambiguous or dead job first
    Dismiss(One),
}

#[derive(Args)]
struct One {
    /// The number that `sotto jobs` shows
    job: i64,
    #[command(flatten)]
    dir: Dir,
}

impl Jobs {
    pub async fn run(self) -> Result<()> {
        let report = match (self.action, self.dir) {
            (Some(Action::Cancel(one)), _) => return intervene(Intervention::Cancel(one.job), one).await,
            (Some(Action::Drop(one)), _) => return intervene(Intervention::DropReply(one.job), one).await,
            (Some(Action::Dismiss(one)), _) => return intervene(Intervention::Dismiss(one.job), one).await,
            (None, dir) => Report { dir: Dir { dir: dir.unwrap_or_default() }, json: self.json },
        };
        let (config, database) = report.open().await?;
        let ghost = self
            .agent
            .map(|name| if name.starts_with('@') { name } else { config.shared.namespace.ghost(&name) }.parse());
        let filter =
            JobFilter { state: self.state, ghost: ghost.transpose()?, room: self.room, most: self.limit.into() };
        let jobs = Records(&database).jobs(&filter).await?;
        let row = |job: &JobRecord| {
            let why = job.terminal_reason.map(|end| end.to_string()).or(job.retry_reason.clone()).unwrap_or_default();
            let (ghost, event) = (job.ghost_mxid.localpart().into(), job.matrix_event_id.to_string());
            [
                job.id.to_string(),
                job.state.clone(),
                age(job.received_at),
                ghost,
                job.sender_mxid.to_string(),
                event,
                why,
            ]
        };
        report.print(&jobs, || match jobs.is_empty() {
            true => "There are no such jobs.".into(),
            false => table(["JOB", "STATE", "AGE", "GHOST", "ASKER", "EVENT", "WHY"], jobs.iter().map(row)),
        })
    }
}

async fn intervene(intervention: Intervention, One { job, dir }: One) -> Result<()> {
    let (layout, config) = (dir.layout(), Config::load(&dir.layout())?);
    let applied = match Running(&layout).intervene(intervention).await? {
        Some(applied) => applied,
        None => {
            let ledger = Ledger::open(&config.ledger, &config.ledger_key).await?;
            let applied = operator::intervene(&ledger, &config.conduct, intervention, clock::now()).await;
            ledger.close().await;
            applied?
        }
    };
    match (applied, intervention) {
        (None, _) => bail!(NotFound(format!("there is no job {job}"))),
        (Some(false), Intervention::Cancel(_)) => {
            bail!("job {job} has its outcome already; `sotto jobs drop {job}` gives up a reply that is stuck")
        }
        (Some(false), Intervention::DropReply(_)) => bail!("job {job} has no reply waiting"),
        (Some(true), Intervention::DropReply(_)) => println!("The reply of job {job} is dropped."),
        (Some(false), Intervention::Dismiss(_)) => bail!("job {job} is neither ambiguous nor dead"),
        (Some(true), Intervention::Cancel(_)) => println!("Job {job} is being cancelled. Its room will be told."),
        (Some(true), Intervention::Dismiss(_)) => println!("Job {job} is dismissed."),
    }
    Ok(())
}
