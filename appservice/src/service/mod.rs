//! Starts the stages, and drains them in order.

pub mod admin;
mod health;
mod housekeeping;
mod neighbours;
mod profiles;
mod reload;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use axum::serve::ListenerExt;
use sotto_common::{files, layout::Layout, listen, process, trace, walls::Walls};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{clock, config::Config, context::Context, delegate, derive, dispatch, intake, reply, telemetry};

/// Joins are heavy for the homeserver.
const CONCURRENT_REVIEWS: usize = 8;
const LAST_WRITES_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn serve(layout: Layout, supervised: bool) -> Result<()> {
    let (settings_text, config) = (std::fs::read(layout.app_settings()).ok(), Config::load(&layout)?);
    process::start_logging(config.shared.log_level);
    Walls { readable: &["/".into()], hidden: &layout.crypto(), writable: &[&layout.app()] }.raise();
    let stop = process::stop_requested(supervised)?;
    let _traces = trace::start("sotto", config.shared.otlp_endpoint.as_ref())?;
    // Replicas may share a ledger, but not a folder, whose socket is one process's.
    let _lock = files::lock(&layout.app().join("lock"), "sotto")?;
    let context = Arc::new(Context::new(config, settings_text).await?);
    let Config { listen, metrics_listen, concurrency, drain_timeout, .. } = context.config;

    let api = intake::api::router(context.clone()).merge(health::router(context.clone()));
    let listener = listen::on_tcp(listen, "listen").await?.tap_io(|stream| drop(stream.set_nodelay(true)));
    let api = axum::serve(listener, api).with_graceful_shutdown(context.draining.clone().cancelled_owned());
    let metrics =
        axum::serve(listen::on_tcp(metrics_listen, "metrics_listen").await?, health::metrics_router(context.clone()));
    let admin = axum::serve(listen::on_socket(&layout.admin_socket())?, admin::router(context.clone(), layout.clone()));

    // These finish what they have begun. The others may stop anywhere.
    let (mut working, mut replying, mut background) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
    let stop_replying = CancellationToken::new();
    working.spawn(async { drop(api.await) });
    working.spawn(derive::run(context.clone()));
    working.spawn(dispatch::run(context.clone(), concurrency, context.draining.clone(), delegate::advance));
    replying.spawn(dispatch::run(context.clone(), concurrency, stop_replying.clone(), reply::deliver));
    background.spawn(dispatch::run(
        context.clone(),
        CONCURRENT_REVIEWS,
        CancellationToken::new(),
        intake::memberships::review,
    ));
    background.spawn(dispatch::run(
        context.clone(),
        CONCURRENT_REVIEWS,
        CancellationToken::new(),
        intake::moderators::check,
    ));
    background.spawn(reply::keep_outage_notices_back(context.clone()));
    background.spawn(profiles::keep_current(context.clone()));
    background.spawn(reload::follow_the_file(context.clone(), layout));
    background.spawn(housekeeping::attend(context.clone()));
    background.spawn(intake::catch_up::run(context.clone()));
    background.spawn(neighbours::watch_homeserver(context.clone()));
    background.spawn(neighbours::keep_ghosts_ready(context.clone()));
    background.spawn(housekeeping::write_audit(context.clone()));
    background.spawn(housekeeping::scrub(context.clone()));
    background.spawn(housekeeping::purge(context.clone()));
    background.spawn(housekeeping::follow_the_clock(context.clone()));
    background.spawn(async { drop(metrics.await) });
    background.spawn(async { drop(admin.await) });
    tracing::info!(%listen, agents = context.config.agents.len(), "the appservice is listening");

    // A process with a stage missing would look healthy and say nothing.
    tokio::select! {
        () = stop => tracing::info!("draining"),
        _ = working.join_next() => bail!("a stage stopped unexpectedly"),
        _ = replying.join_next() => bail!("the reply stage stopped unexpectedly"),
        _ = background.join_next() => bail!("a background task stopped unexpectedly"),
    }
    context.draining.cancel();
    let drain = async {
        while working.join_next().await.is_some() {}
        while context.ledger.has_untried_messages(clock::now()).await.unwrap_or_default() {
            sleep(Duration::from_millis(20)).await;
        }
        stop_replying.cancel();
        replying.join_next().await
    };
    if timeout(drain_timeout, drain).await.is_err() {
        tracing::warn!("`drain_timeout` has passed; the next start takes up what is unfinished");
    }
    tokio::join!(working.shutdown(), replying.shutdown(), background.shutdown());
    let last_writes = async {
        telemetry::audit::write_out(&context.ledger, &context.metrics).await?;
        context.ledger.scrub().await?;
        context.ledger.close().await;
        Ok(())
    };
    timeout(LAST_WRITES_TIMEOUT, last_writes).await.context("the ledger did not close in time")?
}
