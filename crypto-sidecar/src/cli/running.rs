//! The commands that ask the running sidecar: `health`, `identities` and `verify`.

use std::{io::stdin, pin::pin, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::{FutureExt, future::OptionFuture};
use serde_json::{Value, json};
use sotto_common::{commands, layout::Layout, process};
use sotto_proto::{
    HealthRequest, IdentitiesRequest, Identity, VerifyRequest, verify_request::Move, verify_response::Stage,
};
use tokio::{task::spawn_blocking, time::sleep};
use tonic::Status;

use super::ghost_id;
use crate::{config::Config, service::admin};

const POLL: Duration = Duration::from_millis(300);

pub async fn health(layout: &Layout) -> Result<()> {
    admin::connect(&layout.crypto()).await?.health(HealthRequest {}).await.map(drop).map_err(plain)
}

pub async fn print_identities(layout: &Layout, as_json: bool) -> Result<()> {
    let identities = admin::connect(&layout.crypto()).await?.identities(IdentitiesRequest {}).await.map_err(plain)?;
    let identities = identities.into_inner().identities;
    let describe = |Identity { ghost, master_key, device_id, device_key, problem }: &Identity| match problem.is_empty()
    {
        true => format!(
            "{ghost}\n  master key: {}\n  device:     {device_id}\n  device key: {}\n",
            grouped(master_key),
            grouped(device_key)
        ),
        false => format!("{ghost}\n  {problem}\n"),
    };
    let record = |Identity { ghost, master_key, device_id, device_key, problem }: &Identity| json!({ "ghost": ghost, "master_key": master_key, "device_id": device_id, "device_key": device_key, "problem": problem });
    let text = if as_json {
        format!("{:#}\n", Value::from_iter(identities.iter().map(record)))
    } else {
        identities.iter().map(describe).collect()
    };
    commands::print(text.as_bytes())?;
    ensure!(identities.iter().all(|identity| identity.problem.is_empty()), "not every ghost is working");
    Ok(())
}

/// The sidecar ends a verification that has had no answer for ten minutes, or that this has stopped asking about.
pub async fn verify(layout: &Layout, ghost: &str, user: String) -> Result<()> {
    let ghost = ghost_id(&Config::load(layout)?, ghost)?;
    let (mut sidecar, mut next) = (admin::connect(&layout.crypto()).await?, Move::Start);
    let (mut interrupted, mut answer) = (pin!(process::stop_requested(false)?.fuse()), None);
    loop {
        let request = VerifyRequest { ghost: ghost.to_string(), user: user.clone(), r#move: next.into() };
        let response = sidecar.verify(request).await.map_err(plain)?.into_inner();
        if next == Move::Start {
            println!("{user} is invited to a room called Verification. Waiting for them to join it and accept.");
        }
        match response.stage() {
            Stage::Comparing if answer.is_none() => {
                println!("\n  {}\n\nDoes {user} see the same, in the same order? [y/N]", response.emoji.join("\n  "));
                answer =
                    Some(spawn_blocking(|| stdin().lines().next().and_then(Result::ok).unwrap_or_default()).fuse());
            }
            Stage::Waiting | Stage::Comparing => {}
            Stage::Verified => {
                println!("{ghost} has verified {user}.");
                return Ok(());
            }
            Stage::Cancelled => bail!("the verification was cancelled or timed out; nothing is verified"),
        }
        next = tokio::select! {
            Some(answer) = OptionFuture::from(answer.as_mut()) => match answer?.trim().to_lowercase().as_str() {
                "y" | "yes" => Move::Confirm,
                _ => Move::Cancel,
            },
            () = &mut interrupted => Move::Cancel,
            () = sleep(POLL) => Move::Wait,
        };
    }
}

/// In fours, as clients show a key.
fn grouped(key: &str) -> String {
    key.as_bytes().chunks(4).map(String::from_utf8_lossy).collect::<Vec<_>>().join(" ")
}

fn plain(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}
