//! `sotto agent`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use sotto_common::{layout::Layout, settings::Name};
use toml_edit::{Array, Item, Table, value};
use url::Url;

use super::{Dir, setting};
use crate::{
    config::{Config, edit},
    model::agent::Agent,
    service::admin,
};

#[derive(Subcommand)]
pub enum Action {
    /// Give an A2A agent a ghost
    Add(Box<Add>),
    /// Show each agent, its address and who may invoke it
    List(Dir),
    /// Take an agent out of service. Its ghost keeps its device and its rooms
    Remove {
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
    /// The agent's A2A address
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
            Self::List(dir) => {
                let agents = Config::load(&dir.layout())?.agents;
                if agents.is_empty() {
                    eprintln!("There are no agents yet. Add one with `sotto agent add`.");
                }
                agents.values().for_each(|agent| describe(agent));
                Ok(())
            }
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
        config.agents.values().filter(|agent| agent.name == *name).for_each(|agent| describe(agent));
        apply(&layout).await
    }
}

fn describe(agent: &Agent) {
    // The rest of a URL can hold a credential.
    let address = format!("{}{}", agent.url.origin().ascii_serialization(), agent.url.path());
    let allowed: Vec<_> = agent.allow.iter().map(ToString::to_string).collect();
    let allowed = if allowed.is_empty() { "nobody".into() } else { allowed.join(", ") };
    println!("{}\n  agent:          {address}\n  who may invoke: {allowed}", agent.ghost);
}

async fn apply(layout: &Layout) -> Result<()> {
    if admin::reload(layout).await? {
        println!("The running appservice has taken this up.");
    }
    Ok(())
}
