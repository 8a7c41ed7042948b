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

use crate::{clock, context::Context};

const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

pub fn router(context: Arc<Context>) -> Router {
    Router::new()
        .route("/healthz", get(async |State(context): State<Arc<Context>>| report(healthy(&context)).await))
        .route("/readyz", get(async |State(context): State<Arc<Context>>| report(ready(&context)).await))
        .with_state(context)
}

pub fn metrics_router(context: Arc<Context>) -> Router {
    let metrics = async |State(context): State<Arc<Context>>| {
        let metrics = &context.metrics;
        if let Some(sidecar) = &context.sidecar {
            let status = timeout(CHECK_TIMEOUT, sidecar.status()).await.ok().and_then(Result::ok);
            metrics.set_up("sidecar", status.is_some());
            status.into_iter().for_each(|status| metrics.mirror_findings(status.findings));
        }
        let backlog = timeout(CHECK_TIMEOUT, context.ledger.records().backlog()).await.ok().and_then(Result::ok);
        metrics.set_up("ledger", backlog.is_some());
        metrics.set_backlog(&backlog.unwrap_or_default(), clock::now());
        metrics.set_up("homeserver", *context.homeserver_is_up.borrow());
        let ready = context.ready_ghosts.borrow();
        metrics
            .unready_ghosts
            .set(context.agents.borrow().keys().filter(|ghost| !ready.contains(*ghost)).count() as i64);
        ([(CONTENT_TYPE, OPENMETRICS)], context.metrics.render())
    };
    Router::new().route("/metrics", get(metrics)).with_state(context)
}

/// Anyone who reaches the port may read this, so it says what is wrong and the log says why.
async fn report(check: impl Future<Output = Result<(), &'static str>>) -> (StatusCode, String) {
    match timeout(CHECK_TIMEOUT, check).await.unwrap_or(Err("the check timed out")) {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("{problem}\n")),
    }
}

async fn healthy(context: &Context) -> Result<(), &'static str> {
    context.ledger.probe(clock::now()).await.map_err(|_| "the ledger cannot commit")
}

async fn ready(context: &Context) -> Result<(), &'static str> {
    context.homeserver.probe().await.map_err(|_| "the homeserver does not answer")?;
    let agents = context.agents.borrow().clone();
    if let Some(sidecar) = &context.sidecar {
        let status = sidecar.status().await.map_err(|_| "the sidecar does not answer")?;
        let published: std::collections::HashSet<_> = status.published.iter().map(String::as_str).collect();
        if !agents.keys().all(|ghost| published.contains(&**ghost)) {
            return Err("a ghost has not published its keys");
        }
    }
    if !agents.keys().all(|ghost| context.ready_ghosts.borrow().contains(ghost)) {
        return Err("a ghost is not registered");
    }
    healthy(context).await
}
