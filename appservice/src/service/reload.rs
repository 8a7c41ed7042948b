//! The agents and their policy follow the settings file while the service runs.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use sotto_common::layout::Layout;
use tokio::time::sleep;

use super::Service;
use crate::config::Config;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);

/// A bad file changes nothing.
pub fn reload(service: &Service, layout: &Layout) -> Result<()> {
    *service.settings_text() = fs::read(layout.app_settings()).ok();
    let loaded = Config::load(layout);
    service.metrics.settings_valid.set(loaded.is_ok().into());
    let config =
        loaded.inspect_err(|error| tracing::error!("the last good agents stay in force, because {error:#}"))?;
    tracing::info!(agents = config.agents.len(), "reloaded the agents; other settings take a restart");
    service.agents.send_replace(config.agents);
    Ok(())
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
