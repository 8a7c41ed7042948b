//! `sotto rooms`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use futures_util::{StreamExt, stream};
use serde_json::json;
use sotto_common::process::NotFound;

use super::{
    Dir,
    report::{Report, age, table},
    setting,
};
use crate::{
    homeserver::Homeserver,
    ledger::{Records, RoomRecord},
    model::RoomId,
};

const CONCURRENT_READS: usize = 8;
pub const WITHDRAWN: &str = "Its operator has taken the agent out of this room.";

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Rooms {
    #[command(subcommand)]
    action: Option<Action>,
    /// The installation's folder
    #[arg(long, required = true)]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Take the ghosts out of a room, which cancels their work there
    Leave {
        /// Its ID in `sotto rooms`
        #[arg(value_parser = setting::<RoomId>)]
        room: RoomId,
        /// Only this agent's ghost
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        #[command(flatten)]
        dir: Dir,
    },
}

impl Rooms {
    pub async fn run(self) -> Result<()> {
        match self.action {
            Some(Action::Leave { room, agent, dir }) => leave(&room, agent, Report { dir, json: false }).await,
            None => list(Report { dir: Dir { dir: self.dir.unwrap_or_default() }, json: self.json }).await,
        }
    }
}

async fn list(report: Report) -> Result<()> {
    let (config, database) = report.open().await?;
    let homeserver = &config.homeserver()?;
    // Names are read for the listing and never stored. A room is listed even if its name cannot be read.
    let named =
        stream::iter(Records(&database).rooms().await?).map(async |room| (name_of(&room, homeserver).await, room));
    let mut rooms: Vec<_> = named.buffered(CONCURRENT_READS).collect().await;
    rooms.sort_by_key(|(name, _)| (name.is_none(), name.as_deref().map(str::to_lowercase)));

    let record = |(name, room): &(Option<String>, RoomRecord)| {
        json!({
            "name": name, "room_id": room.id, "ghosts": room.ghosts, "is_encrypted": room.is_encrypted,
            "is_paused": room.is_paused, "last_used_at": room.used_at,
        })
    };
    let row = |(name, room): &(Option<String>, RoomRecord)| {
        let ghosts = Vec::from_iter(room.ghosts.iter().map(|ghost| ghost.localpart())).join(", ");
        [
            name.as_deref().unwrap_or("-").replace(char::is_control, " "),
            room.id.to_string(),
            if room.is_paused { format!("{ghosts} (not reading)") } else { ghosts },
            room.used_at.map_or("never".into(), |at| format!("{} ago", age(at))),
        ]
    };
    report.print(&Vec::from_iter(rooms.iter().map(record)), || match rooms.is_empty() {
        true => "No ghost is in any room.".into(),
        false => table(["NAME", "ROOM", "GHOSTS", "LAST USE"], rooms.iter().map(row)),
    })
}

async fn name_of(room: &RoomRecord, homeserver: &Homeserver) -> Option<String> {
    homeserver.room(&room.id, room.ghosts.first()?).name().await.ok()?
}

/// The homeserver pushes each departure, and the appservice acts on that as on a kick.
async fn leave(id: &RoomId, agent: Option<String>, report: Report) -> Result<()> {
    let (config, database) = report.open().await?;
    let room = Records(&database).rooms().await?.into_iter().find(|room| room.id == *id);
    let mut ghosts = room.map(|room| room.ghosts).unwrap_or_default();
    ghosts.retain(|ghost| agent.is_none() || config.shared.namespace.name_of(ghost) == agent.as_deref());
    ensure!(!ghosts.is_empty(), NotFound(format!("no such ghost is in {id}; see `sotto rooms`")));
    for ghost in &ghosts {
        config.homeserver()?.room(id, ghost).leave(WITHDRAWN).await.with_context(|| format!("{ghost} has not left"))?;
        println!("{ghost} has left {id}.");
    }
    Ok(())
}
