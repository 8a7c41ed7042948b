//! `sotto agent`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use sotto_common::{layout::Layout, settings::Name, sql::Database};
use tokio::time::timeout;
use toml_edit::{Array, Item, Table, value};
use url::Url;

use super::{
    Dir,
    listing::{describe, record},
    report::{Report, printable},
    rooms::WITHDRAWN,
    setting, trial,
};
use crate::{
    backend::{Backends, Check, Finding},
    config::{Config, edit},
    ledger::{Records, SCHEMA},
    model::{UserId, agent::Agent, failure::Failure},
    service::admin::Running,
    sidecar::Sidecar,
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum Action {
    /// Give an A2A agent a ghost
    #[command(
        after_help = "Example:\n  sotto agent add helper https://helper.example.org --allow example.org --dir sotto"
    )]
    Add(Box<Add>),
    /// Show each agent, its address and the policy in force
    List(Report),
    /// Make one call with no room, and print the wire and what a room would see
    #[command(after_help = "Example:\n  sotto agent try helper 'What can you do?' --dir sotto")]
    Try {
        /// Its name in `sotto agent list`
        name: String,
        /// The prompt. The agent really runs it
        text: String,
        #[command(flatten)]
        dir: Dir,
    },
    /// Take an agent out of service. Its ghost stays in its rooms, and reads nothing there
    Remove {
        /// Its name in `sotto agent list`
        name: String,
        /// Also leave every room, and delete the ghost's device and keys. The sidecar must be running
        #[arg(long)]
        retire: bool,
        #[command(flatten)]
        dir: Dir,
    },
}

#[derive(Args)]
pub struct Add {
    /// The ghost will be @agent-NAME:server
    #[arg(value_parser = setting::<Name>)]
    name: Name,
    /// The agent's A2A address, or its card's
    #[arg(value_parser = setting::<Url>)]
    url: Url,
    #[command(flatten)]
    dir: Dir,
    /// A user (@ada:example.org) or a server (example.org) that may invite and invoke it [default: its own server]
    #[arg(long, value_name = "PATTERN")]
    allow: Vec<String>,
    /// Where its card is, if not in the usual place
    #[arg(long, value_name = "URL", value_parser = setting::<Url>)]
    card: Option<Url>,
    /// Send prompts unencrypted to an http:// address that is not on this machine
    #[arg(long)]
    allow_plain_http: bool,
    /// A file that holds the bearer token to send
    #[arg(long, value_name = "FILE")]
    bearer_token_file: Option<PathBuf>,
}

impl Action {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Add(add) => add.run().await,
            Self::List(report) => {
                let config = Config::load(&report.dir.layout())?;
                warn_of_doubts(&config);
                let agents = config.agents;
                report.print(&Vec::from_iter(agents.values().map(|agent| record(agent))), || match agents.is_empty() {
                    true => "There are no agents yet. Add one with `sotto agent add`.".into(),
                    false => Vec::from_iter(agents.values().map(|agent| describe(agent))).join("\n"),
                })
            }
            Self::Try { name, text, dir } => trial::run(&dir.layout(), &name, text).await,
            Self::Remove { name, retire, dir } => remove(&dir.layout(), &name, retire).await,
        }
    }
}

/// An agent that has been removed already can still be retired, so an interrupted run can be repeated.
async fn remove(layout: &Layout, name: &str, retires: bool) -> Result<()> {
    let mut was_there = false;
    let config = edit::agents(layout, |agents| {
        was_there = agents.remove(name).is_some();
        Ok(())
    })?;
    let ghost: UserId = config.shared.namespace.ghost(name).parse()?;
    let has_ghost = async || -> Result<bool> {
        let ghosts = Records(&Database::inspect(&config.ledger, &SCHEMA).await?).ghosts().await?;
        Ok(ghosts.iter().any(|known| known.ghost_mxid == ghost))
    };
    let retires = retires && has_ghost().await?;
    ensure!(was_there || retires, "there is no agent called `{name}`");
    apply(layout).await?;
    if retires {
        let rooms = retire(&config, &ghost)
            .await
            .with_context(|| format!("{name} is removed, but not retired; run this again"))?;
        println!("Retired {name}. Its ghost has left its rooms ({rooms}), and its device and keys are deleted.");
    } else {
        println!("Removed {name}. Its ghost stays in its rooms and reads nothing; `--retire` takes it out of them.");
    }
    Ok(())
}

/// Returns how many rooms the ghost was in.
async fn retire(config: &Config, ghost: &UserId) -> Result<usize> {
    let homeserver = config.homeserver()?;
    let mut rooms = homeserver.joined_rooms(ghost).await?;
    rooms.extend(homeserver.invites(ghost).await?.into_iter().map(|invite| invite.room));
    for room in &rooms {
        homeserver.room(room, ghost).leave(WITHDRAWN).await?;
    }
    if let Some(sidecar) = Sidecar::new(&config.sidecars, &config.folder)? {
        sidecar.retire(ghost).await?;
    }
    Ok(rooms.len())
}

pub fn warn_of_doubts(config: &Config) {
    config.doubts().iter().for_each(|doubt| eprintln!("Warning: {doubt}."));
}

impl Add {
    async fn run(self) -> Result<()> {
        let (layout, Name(name)) = (self.dir.layout(), &self.name);
        let mut agent = Table::new();
        agent["url"] = value(self.url.as_str());
        if let Some(card) = &self.card {
            agent["card"] = value(card.as_str());
        }
        if !self.allow.is_empty() {
            agent["allow"] = value(Array::from_iter(&self.allow));
        }
        if let Some(file) = &self.bearer_token_file {
            agent["bearer_token_file"] =
                value(std::path::absolute(file)?.to_str().context("the file's path is not UTF-8")?);
        }
        if self.allow_plain_http {
            agent["allow_plain_http"] = value(true);
        }
        let config = edit::agents(&layout, |agents| {
            ensure!(!agents.contains_key(name), "there is already an agent called `{name}`; remove it first");
            agents.insert(name, Item::Table(agent));
            Ok(())
        })?;
        let added = config.agents.values().find(|agent| agent.name == *name).context("the agent was not added")?;
        println!("{}", describe(added));
        warn_of_doubts(&config);
        apply(&layout).await?;
        warn_of_trouble(added).await
    }
}

/// The agent may be started later, so nothing here is an error.
async fn warn_of_trouble(agent: &Arc<Agent>) -> Result<()> {
    let findings = timeout(CHECK_TIMEOUT, Backends::new(0, None)?.check(agent, Check::Card)).await;
    for finding in findings.unwrap_or_else(|_| vec![Finding::of(&Failure::lost("it is slow or frozen"))]) {
        match finding {
            Finding::Note(note) => println!("  {}", printable(&note)),
            Finding::Problem { finding, remedy } => {
                eprintln!("{}", printable(&format!("Warning: {finding}\n  Remedy: {remedy}")))
            }
        }
    }
    Ok(())
}

async fn apply(layout: &Layout) -> Result<()> {
    if Running(layout).reload().await.context("the file was saved, but the running appservice refused it")?.is_some() {
        println!("The running appservice has taken this up.");
    }
    Ok(())
}
