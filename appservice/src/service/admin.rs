//! The Unix socket through which commands change a running appservice: both its ends.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use axum::{Router, http::StatusCode, routing::post};
use sotto_common::layout::Layout;

use crate::{config::Config, context::Context};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn router(context: Arc<Context>, layout: Layout) -> Router {
    let health = super::health::router(context.clone());
    let reload = async move || {
        let config = Config::load(&layout).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))?;
        tracing::info!(agents = config.agents.len(), "reloaded the agents");
        context.agents.send_replace(config.agents);
        Ok::<_, (StatusCode, String)>(())
    };
    Router::new().route("/reload", post(reload)).merge(health)
}

/// Has the appservice read its agents again. Returns false if it is not running.
pub async fn reload(layout: &Layout) -> Result<bool> {
    match client(layout)?.post("http://sotto/reload").send().await {
        Err(error) if error.is_connect() => Ok(false),
        response => match response? {
            response if response.status().is_success() => Ok(true),
            response => bail!("the file was saved, but the running appservice refused it: {}", response.text().await?),
        },
    }
}

pub async fn health(layout: &Layout) -> Result<()> {
    let response =
        client(layout)?.get("http://sotto/healthz").send().await.ok().context("the appservice does not answer")?;
    ensure!(response.status().is_success(), "{}", response.text().await?.trim());
    Ok(())
}

fn client(layout: &Layout) -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().unix_socket(layout.admin_socket()).tls_certs_only([]).timeout(TIMEOUT).build()
}
