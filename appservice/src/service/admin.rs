//! The Unix socket through which commands reach a running appservice: both its ends.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use axum::{Json, Router, http::StatusCode, routing::post};
use reqwest::{Client, Method};
use serde::{Serialize, de::DeserializeOwned};
use sotto_common::layout::Layout;

use super::{Service, health, reload::reload};
use crate::{
    clock,
    config::Config,
    model::UserId,
    operator::{self, Intervention},
};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn router(service: Arc<Service>, layout: Layout) -> Router {
    let health = health::router(service.clone());
    let (reloaded, watched) = (service.clone(), service.clone());
    let agents_down = async move || Json(watched.agents_down());
    let (compared, saved) = (service.clone(), layout.clone());
    let needing_restart =
        async move || respond(Config::load(&saved).map(|saved| compared.config.needing_restart(&saved)));
    let reload = async move || respond(reload(&reloaded, &layout));
    let intervene = async move |Json(intervention)| {
        let applied = operator::intervene(&service.ledger, &service.rules.conduct, intervention, clock::now()).await;
        respond(applied.map_err(Into::into))
    };
    health
        .route("/reload", post(reload))
        .route("/intervene", post(intervene))
        .route("/agents-down", post(agents_down))
        .route("/needing-restart", post(needing_restart))
}

fn respond<T>(result: Result<T>) -> Result<Json<T>, (StatusCode, String)> {
    result.map(Json).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))
}

/// Each returns `None` if no appservice runs in the folder.
pub struct Running<'a>(pub &'a Layout);

impl Running<'_> {
    /// Has it read its agents again. Returns the changed settings that need a restart.
    pub async fn reload(&self) -> Result<Option<Vec<String>>> {
        self.post("reload", ()).await
    }

    /// The same, with nothing changed.
    pub async fn needing_restart(&self) -> Result<Option<Vec<String>>> {
        self.post("needing-restart", ()).await
    }

    pub async fn intervene(&self, intervention: Intervention) -> Result<Option<Option<bool>>> {
        self.post("intervene", intervention).await
    }

    /// The ghosts whose agents did not respond to its latest try.
    pub async fn agents_down(&self) -> Result<Option<Vec<UserId>>> {
        self.post("agents-down", ()).await
    }

    /// `check` is `healthz` or `readyz`. The error says what is wrong.
    pub async fn check(&self, check: &str) -> Result<Option<()>> {
        Ok(self.call(Method::GET, check, ()).await?.map(drop))
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: impl Serialize) -> Result<Option<T>> {
        Ok(self.call(Method::POST, path, body).await?.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    async fn call(&self, method: Method, path: &str, body: impl Serialize) -> Result<Option<String>> {
        let client =
            Client::builder().unix_socket(self.0.admin_socket()).tls_certs_only([]).timeout(TIMEOUT).build()?;
        match client.request(method, format!("http://sotto/{path}")).json(&body).send().await {
            Err(error) if error.is_connect() => Ok(None),
            response => match response? {
                response if response.status().is_success() => Ok(Some(response.text().await?)),
                response => bail!("{}", response.text().await?.trim()),
            },
        }
    }
}
