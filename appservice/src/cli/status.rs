//! `sotto status`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::report::{Report, age, table};
use crate::{clock, ledger::Records, service::admin::Running};

const EPISODES_SHOWN_FOR: Duration = Duration::from_hours(24);

pub async fn run(report: Report) -> Result<()> {
    let (config, database) = report.open().await?;
    let records = Records(&database);
    let service = match Running(&report.dir.layout()).check("readyz").await {
        Ok(Some(())) => "ready".into(),
        Ok(None) => "not running".into(),
        Err(problem) => format!("not ready: {problem}"),
    };
    let agents_down = Running(&report.dir.layout()).agents_down().await.ok().flatten().unwrap_or_default();
    let (rooms, encrypted_rooms, need_a_look) = records.totals().await?;
    let (known, backlog) = (records.ghosts().await?, records.backlog().await?);
    let episodes = records.episodes(clock::now() - EPISODES_SHOWN_FOR).await?;
    let untrusted = records.untrusted_senders(clock::now() - EPISODES_SHOWN_FOR).await?;
    let restored_at = records.restored_at().await?;
    let ghosts =
        Vec::from_iter(config.agents.keys().map(|ghost| match known.iter().find(|known| known.ghost_mxid == *ghost) {
            Some(known) => (ghost, known.device_id.as_deref(), known.rooms, known.invites),
            None => (ghost, None, 0, 0),
        }));
    let found = json!({
        "service": service, "rooms": rooms, "encrypted_rooms": encrypted_rooms, "jobs_needing_a_look": need_a_look,
        "ghosts": Vec::from_iter(ghosts.iter().map(|(ghost, device, rooms, invites)| {
            json!({ "ghost_mxid": ghost, "device_id": device, "rooms": rooms, "invites": invites })
        })),
        "waiting": backlog, "key_loss_episodes": episodes, "agents_down": agents_down,
        "untrusted_senders": untrusted, "restored_at": restored_at,
    });
    report.print(&found, || {
        let ghosts = ghosts.iter().map(|(ghost, device, rooms, invites)| {
            [ghost.to_string(), device.unwrap_or("none").into(), rooms.to_string(), invites.to_string()]
        });
        let waiting =
            backlog.iter().map(|waiting| [waiting.state.clone(), waiting.count.to_string(), age(waiting.oldest_at)]);
        let losses =
            episodes.iter().map(|episode| [episode.room_id.to_string(), age(episode.began_at), age(episode.last_at)]);
        let refused =
            untrusted.iter().map(|one| [one.sender_mxid.to_string(), one.mentions.to_string(), age(one.last_at)]);
        let sections = [
            Some(format!("The appservice is {service}. Rooms: {rooms}, of which {encrypted_rooms} encrypted.")),
            Some(table(["GHOST", "DEVICE", "ROOMS", "INVITES"], ghosts)),
            (!agents_down.is_empty())
                .then(|| table(["AGENT IS DOWN"], agents_down.iter().map(|ghost| [ghost.to_string()]))),
            Some(if backlog.is_empty() {
                "No work is waiting.".into()
            } else {
                table(["WAITING", "COUNT", "OLDEST"], waiting)
            }),
            (!episodes.is_empty()).then(|| table(["MESSAGES WENT UNREAD IN", "FIRST", "LATEST"], losses)),
            (!untrusted.is_empty()).then(|| table(["ASKED FROM AN UNVERIFIED DEVICE", "TIMES", "LATEST"], refused)),
            restored_at.map(|at| format!("The ledger was last put back to an earlier state {} ago.", age(at))),
            (need_a_look > 0).then(|| format!("Jobs that ended ambiguous or dead: {need_a_look}. See `sotto jobs`.")),
        ];
        Vec::from_iter(sections.into_iter().flatten()).join("\n\n")
    })
}
