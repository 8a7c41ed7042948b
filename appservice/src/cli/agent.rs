//! `sotto agent`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use sotto_common::{layout::Layout, settings::Name};
use tokio::time::timeout;
use toml_edit::{Array, Item, Table, value};
use url::Url;

use super::{
    Dir,
    report::{Report, printable},
    setting, trial,
};
use crate::{
    backend::{Backends, Check, Finding},
    config::{Config, edit},
    model::{agent::Agent, failure::Failure},
    service::admin::Running,
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum Action {
    /// Give an A2A agent a ghost
    #[command(
        after_help = "Example:\n  sotto agent add helper https://helper.example.org --allow example.org --dir sotto"
    )]
    Add(Box<Add>),
    /// Show each agent, its address and who may invoke it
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
    /// Take an agent out of service. Its ghost keeps its device and its rooms
    Remove {
        /// Its name in `sotto agent list`
        name: String,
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
                let agents = Config::load(&report.dir.layout())?.agents;
                let record = |agent: &Agent| json!({ "name": agent.name, "ghost_mxid": agent.ghost, "url": address(agent), "allow": allowed(agent) });
                report.print(&Vec::from_iter(agents.values().map(|agent| record(agent))), || match agents.is_empty() {
                    true => "There are no agents yet. Add one with `sotto agent add`.".into(),
                    false => Vec::from_iter(agents.values().map(|agent| describe(agent))).join("\n"),
                })
            }
            Self::Try { name, text, dir } => trial::run(&dir.layout(), &name, text).await,
            Self::Remove { name, dir } => {
                let remove = |agents: &mut dyn toml_edit::TableLike| {
                    agents.remove(&name).map(drop).with_context(|| format!("there is no agent called `{name}`"))
                };
                edit::agents(&dir.layout(), remove)?;
                println!("Removed {name}. Its ghost stays in its rooms until someone there removes it.");
                apply(&dir.layout()).await
            }
        }
    }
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

fn describe(agent: &Agent) -> String {
    let allowed = Some(allowed(agent).join(", ")).filter(|allowed| !allowed.is_empty()).unwrap_or("nobody".into());
    format!("{}\n  agent:          {}\n  who may invoke: {allowed}", agent.ghost, address(agent))
}

/// The rest of a URL can hold a credential.
fn address(agent: &Agent) -> String {
    format!("{}{}", agent.url.origin().ascii_serialization(), agent.url.path())
}

fn allowed(agent: &Agent) -> Vec<String> {
    agent.policy.allow.iter().map(ToString::to_string).collect()
}

async fn apply(layout: &Layout) -> Result<()> {
    if Running(layout).reload().await.context("the file was saved, but the running appservice refused it")?.is_some() {
        println!("The running appservice has taken this up.");
    }
    Ok(())
}
