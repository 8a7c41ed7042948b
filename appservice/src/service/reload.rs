//! The agents and their policy follow the settings file while the service runs.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use sotto_common::layout::Layout;
use tokio::time::sleep;

use super::Service;
use crate::{
    clock,
    config::Config,
    intake::rooms::review_reading,
    ledger::{memberships, rooms},
    retry::retry_commit,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
const ROOMS_PER_READ: usize = 500;

/// Returns the changed settings that need a restart. A bad file changes nothing.
pub fn reload(service: &Service, layout: &Layout) -> Result<Vec<String>> {
    *service.settings_text() = fs::read(layout.app_settings()).ok();
    let loaded = Config::load(layout);
    service.metrics.settings_valid.set(loaded.is_ok().into());
    let config =
        loaded.inspect_err(|error| tracing::error!("the last good agents stay in force, because {error:#}"))?;
    tracing::info!(agents = config.agents.len(), "reloaded the agents");
    config.doubts().iter().for_each(|doubt| tracing::warn!("{doubt}"));
    let waiting = service.config.needing_restart(&config);
    waiting.iter().for_each(|key| tracing::warn!("the change of `{key}` needs a restart"));
    service.agents.send_replace(config.agents);
    Ok(waiting)
}

pub async fn follow_the_file(service: Arc<Service>, layout: Layout) {
    let mut last_look = None;
    loop {
        sleep(LOOK_INTERVAL).await;
        let text = fs::read(layout.app_settings()).ok();
        // Only what has stood for two looks, because half of a file that is being saved can be valid.
        if text == last_look && text != *service.settings_text() {
            let _ = reload(&service, &layout);
        }
        last_look = text;
    }
}

/// A change of the agents can stop or start the reading of any room.
pub async fn keep_rooms_told(service: Arc<Service>) {
    let Service { ledger, rules, .. } = &*service;
    let mut agents = service.agents.subscribe();
    let review_all = || async {
        for some in ledger.read(memberships::joined_rooms()).await?.chunks(ROOMS_PER_READ) {
            for room in ledger.read(rooms::facts_of(&Vec::from_iter(some))).await?.values() {
                review_reading(ledger, rules, room, clock::now()).await?;
            }
        }
        Ok(())
    };
    loop {
        if let Err(reason) = retry_commit(review_all).await {
            tracing::error!("{reason}");
        }
        let _ = agents.changed().await;
    }
}
