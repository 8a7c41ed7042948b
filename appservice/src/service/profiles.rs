//! A ghost's name and avatar, from the settings or else from its agent's card.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context as _, Result};
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};
use sotto_common::backoff::Backoff;
use tokio::time::{Instant, sleep_until};

use super::Service;
use crate::{
    ledger::ghosts,
    model::{UserId, agent::Agent, catalogue::NAME_SUFFIX, digest},
};

/// An agent that is down has no card to read. Nothing waits for it.
const RETRY: Backoff = Backoff::millis(2_000, 60_000);
/// With its suffix, it stays under the 256 that Synapse allows.
const MAX_NAME_CHARS: usize = 200;
const CONCURRENT_PROFILES: usize = 4;

/// Sets each once per start or reload.
pub async fn keep_current(service: Arc<Service>) {
    let (mut agents, mut ready) = (service.agents.subscribe(), service.readiness.ghosts.subscribe());
    let mut tried: HashMap<UserId, bool> = HashMap::new();
    let (mut retries, mut retry_at) = (0u32, Instant::now() + RETRY.delay(0));
    loop {
        let is_due = |agent: &&Arc<Agent>| ready.borrow().contains(&agent.ghost) && !tried.contains_key(&agent.ghost);
        let due: Vec<_> = agents.borrow().values().filter(is_due).cloned().collect();
        let results = stream::iter(due).map(|agent| attempt(&service, agent)).buffer_unordered(CONCURRENT_PROFILES);
        tried.extend(results.collect::<Vec<_>>().await);
        tokio::select! {
            _ = agents.changed() => tried.clear(),
            _ = ready.changed() => {}
            () = sleep_until(retry_at) => {
                retries = if tried.extract_if(|_, is_set| !*is_set).count() > 0 { retries.saturating_add(1) } else { 0 };
                retry_at = Instant::now() + RETRY.delay(retries);
            }
        }
    }
}

async fn attempt(service: &Service, agent: Arc<Agent>) -> (UserId, bool) {
    let result = set(service, &agent)
        .await
        .inspect_err(|error| tracing::warn!(ghost = %agent.ghost, "its profile is not set: {error:#}"));
    (agent.ghost.clone(), result.is_ok())
}

async fn set(service: &Service, agent: &Arc<Agent>) -> Result<()> {
    let Service { ledger, backends, .. } = service;
    let own_name = agent.display_name.as_ref().unwrap_or(&agent.name);
    let read = async {
        let name = match &agent.display_name {
            Some(name) => name.clone(),
            None => backends.of(agent).await?.profile().name.clone(),
        };
        let avatar = match &agent.avatar {
            Some(path) => Some(tokio::fs::read(path).await.with_context(|| format!("cannot read {}", path.display()))?),
            None => backends.of(agent).await?.icon().await,
        };
        anyhow::Ok((name, avatar))
    };
    match read.await {
        Ok((name, avatar)) => {
            publish(service, &agent.ghost, if name.is_empty() { own_name } else { &name }, avatar).await?;
            // Even if the settings give both, since the card also says what the agent is for.
            Ok(backends.of(agent).await.map(drop)?)
        }
        Err(error) => {
            // The ghost may join rooms meanwhile, and must not pass for a person.
            if ledger.read(ghosts::profile(&agent.ghost)).await?.is_none() {
                publish(service, &agent.ghost, own_name, None).await?;
            }
            Err(error)
        }
    }
}

async fn publish(service: &Service, ghost: &UserId, name: &str, avatar: Option<Vec<u8>>) -> Result<()> {
    let Service { homeserver, ledger, .. } = service;
    let name = &(String::from_iter(name.chars().take(MAX_NAME_CHARS)) + NAME_SUFFIX);
    // Each change is an event in every room, so none is made for nothing.
    let profile = digest(&[name, &hex::encode(Sha256::digest(avatar.as_deref().unwrap_or_default()))]);
    if ledger.read(ghosts::profile(ghost)).await?.as_ref() == Some(&profile) {
        return Ok(());
    }
    homeserver.set_profile(ghost, "displayname", name).await?;
    if let Some(avatar) = avatar {
        let image = infer::get(&avatar).filter(|kind| kind.matcher_type() == infer::MatcherType::Image);
        let url = homeserver.upload(ghost, image.context("the avatar is not an image")?.mime_type(), avatar).await?;
        homeserver.set_profile(ghost, "avatar_url", &url).await?;
    }
    Ok(ghosts::save_profile(ledger, ghost, &profile).await?)
}
