//! Starts the stages, and drains them in order.

pub mod admin;
mod dependencies;
mod health;
mod housekeeping;
mod parts;
mod profiles;
mod reload;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use axum::serve::ListenerExt;
use parts::Service;
use sotto_common::{files, layout::Layout, listen, process, sandbox::Sandbox, trace};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    config::Config,
    derive, dispatch, intake,
    ledger::{outbox, upkeep},
    reply, telemetry,
};

/// Joins are heavy for the homeserver.
const CONCURRENT_REVIEWS: usize = 8;
/// Standard output may have no reader.
const LAST_AUDIT_TIMEOUT: Duration = Duration::from_secs(2);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn serve(layout: Layout, supervised: bool) -> Result<()> {
    let (settings_text, config) = (std::fs::read(layout.app_settings()).ok(), Config::load(&layout)?);
    process::start_logging(config.shared.log_level);
    config.doubts().iter().for_each(|doubt| tracing::warn!("{doubt}"));
    Sandbox { readable: &["/".into()], hidden: &layout.crypto(), writable: &[&layout.app()] }.enter();
    let stop = process::stop_requested(supervised)?;
    let _traces = trace::start("sotto", config.shared.otlp_endpoint.as_ref())?;
    // Replicas may share a ledger, but not a folder, whose socket is one process's.
    let _lock = files::lock(&layout.app().join("lock"), "sotto")?;
    let service = Arc::new(Service::new(config, settings_text).await?);
    let Config { listen, metrics_listen, concurrency, drain_timeout, .. } = service.config;
    let (ledger, draining) = (&service.ledger, &service.draining);

    let api = intake::api::router(service.api()).merge(health::router(service.clone()));
    let listener = listen::on_tcp(listen, "listen").await?.tap_io(|stream| drop(stream.set_nodelay(true)));
    let metrics_listener = listen::on_tcp(metrics_listen, "metrics_listen").await?;
    let admin_listener = listen::on_socket(&layout.admin_socket())?;

    // These finish what they have begun. The others may stop anywhere.
    let (mut working, mut replying, mut background) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
    let (stop_replying, never) = (CancellationToken::new(), CancellationToken::new());
    working.spawn(listen::serve(listener, api, draining.clone()));
    working.spawn(derive::run(service.derivation(), draining.clone()));
    working.spawn(dispatch::run(service.delegation(), ledger.clone(), concurrency, draining.clone()));
    replying.spawn(dispatch::run(service.replies(), ledger.clone(), concurrency, stop_replying.clone()));
    background.spawn(dispatch::run(service.reviews(), ledger.clone(), CONCURRENT_REVIEWS, never.clone()));
    background.spawn(dispatch::run(service.moderators(), ledger.clone(), CONCURRENT_REVIEWS, never.clone()));
    background.spawn(dispatch::run(service.history_requests(), ledger.clone(), CONCURRENT_REVIEWS, never.clone()));
    background.spawn(service.catch_up().run());
    let outage_notice_after = service.config.conduct.outage_notice_after;
    background.spawn(reply::outage_notices::keep_back(ledger.clone(), service.homeserver.clone(), outage_notice_after));
    background.spawn(profiles::keep_current(service.clone()));
    background.spawn(reload::follow_the_file(service.clone(), layout.clone()));
    background.spawn(reload::keep_rooms_told(service.clone()));
    background.spawn(dependencies::watch_homeserver(service.clone()));
    background.spawn(dependencies::keep_ghosts_ready(service.clone()));
    background.spawn(dependencies::watch_agents_that_are_down(service.clone()));
    background.spawn(housekeeping::attend(service.clone()));
    background.spawn(housekeeping::write_audit(service.clone()));
    background.spawn(housekeeping::scrub(service.clone()));
    background.spawn(housekeeping::purge(service.clone()));
    background.spawn(housekeeping::follow_the_clock(service.clone()));
    background.spawn(listen::serve(metrics_listener, health::metrics_router(service.clone()), never.clone()));
    background.spawn(listen::serve(admin_listener, admin::router(service.clone(), layout), never));
    tracing::info!(%listen, agents = service.config.agents.len(), "the appservice is listening");

    // A process with a stage missing would look healthy and say nothing.
    tokio::select! {
        () = stop => tracing::info!("draining"),
        _ = working.join_next() => bail!("a stage stopped unexpectedly"),
        _ = replying.join_next() => bail!("the reply stage stopped unexpectedly"),
        _ = background.join_next() => bail!("a background task stopped unexpectedly"),
    }
    draining.cancel();
    let drain = async {
        while working.join_next().await.is_some() {}
        while ledger.read(outbox::has_untried(clock::now())).await.unwrap_or_default() {
            sleep(Duration::from_millis(20)).await;
        }
        stop_replying.cancel();
        replying.join_next().await
    };
    if timeout(drain_timeout, drain).await.is_err() {
        tracing::warn!("`drain_timeout` has passed; the next start takes up what is unfinished");
    }
    tokio::join!(working.shutdown(), replying.shutdown(), background.shutdown());
    let audited = timeout(LAST_AUDIT_TIMEOUT, telemetry::audit::write_out(ledger, &service.metrics)).await;
    if !matches!(audited, Ok(Ok(()))) {
        tracing::warn!("some audit records were not written; they stay in the ledger for the next start");
    }
    let close = async {
        upkeep::scrub(ledger).await?;
        ledger.close().await;
        Ok(())
    };
    timeout(CLOSE_TIMEOUT, close).await.context("the ledger did not close in time")?
}
