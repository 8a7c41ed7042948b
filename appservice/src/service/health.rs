//! Health, readiness and metrics.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use sotto_common::process::OPENMETRICS;
use tokio::time::timeout;

use super::Service;
use crate::{clock, ledger::upkeep};

const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/healthz", get(async |State(service): State<Arc<Service>>| report(healthy(&service)).await))
        .route("/readyz", get(async |State(service): State<Arc<Service>>| report(ready(&service)).await))
        .with_state(service)
}

pub fn metrics_router(service: Arc<Service>) -> Router {
    let metrics = async |State(service): State<Arc<Service>>| {
        let metrics = &service.metrics;
        if let Some(sidecar) = &service.sidecar {
            let status = timeout(CHECK_TIMEOUT, sidecar.status()).await.ok().and_then(Result::ok);
            metrics.set_up("sidecar", status.is_some());
            status.into_iter().for_each(|status| metrics.mirror_findings(status.findings));
        }
        let backlog = timeout(CHECK_TIMEOUT, service.ledger.records().backlog()).await.ok().and_then(Result::ok);
        metrics.set_up("ledger", backlog.is_some());
        metrics.set_backlog(&backlog.unwrap_or_default(), clock::now());
        metrics.set_up("homeserver", *service.readiness.homeserver_is_up.borrow());
        metrics.agents_down.set(service.agents_down().len() as i64);
        let ready = service.readiness.ghosts.borrow();
        metrics
            .unready_ghosts
            .set(service.agents.borrow().keys().filter(|ghost| !ready.contains(*ghost)).count() as i64);
        ([(CONTENT_TYPE, OPENMETRICS)], service.metrics.render())
    };
    Router::new().route("/metrics", get(metrics)).with_state(service)
}

/// Anyone who reaches the port may read this, so it says what is wrong and the log says why.
async fn report(check: impl Future<Output = Result<(), &'static str>>) -> (StatusCode, String) {
    match timeout(CHECK_TIMEOUT, check).await.unwrap_or(Err("the check timed out")) {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("{problem}\n")),
    }
}

async fn healthy(service: &Service) -> Result<(), &'static str> {
    upkeep::probe(&service.ledger).await.map(drop).map_err(|_| "the ledger cannot commit")
}

async fn ready(service: &Service) -> Result<(), &'static str> {
    service.homeserver.probe().await.map_err(|_| "the homeserver does not answer")?;
    let agents = service.agents.borrow().clone();
    if let Some(sidecar) = &service.sidecar {
        let status = sidecar.status().await.map_err(|_| "the sidecar does not answer")?;
        let published: std::collections::HashSet<_> = status.published.iter().map(String::as_str).collect();
        if !agents.keys().all(|ghost| published.contains(&**ghost)) {
            return Err("a ghost has not published its keys");
        }
    }
    if !agents.keys().all(|ghost| service.readiness.ghosts.borrow().contains(ghost)) {
        return Err("a ghost is not registered");
    }
    healthy(service).await
}
