//! Push is not complete: a homeserver drops what it had queued when it restarts. This reads each room
//! forward from a cursor, and feeds what it finds to the same intake.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    clock,
    context::{Context, Setback},
    ledger::{CatchUp, Standing},
    model::{RoomId, UserId, event::Event},
};

/// The pause between two requests while the homeserver is also pushing.
const GIVE_WAY: Duration = Duration::from_millis(100);
/// The least pause between two rooms of the slow sweep.
const SWEEP_PACE: Duration = Duration::from_millis(200);
const RETRY_UNFINISHED: Duration = Duration::from_secs(2);
/// One room's turn, so that a long backlog does not keep the others waiting.
const PAGES_PER_TURN: usize = 20;

/// Sweeps at start and whenever the homeserver comes back, and slowly in between.
pub async fn run(context: Arc<Context>) {
    let mut is_up = context.homeserver_is_up.subscribe();
    while is_up.wait_for(|is_up| *is_up).await.is_ok() {
        let sweeps = async {
            let mut sweeper = Sweeper { context: &context, pushed: context.pushed.subscribe() };
            sweeper.after_outage().await;
            context.is_caught_up.send_replace(true);
            loop {
                sleep(context.config.catch_up_interval).await;
                sweeper.sweep(SWEEP_PACE).await;
            }
        };
        // A sweep may stop anywhere: each page is one commit, and is read again if lost.
        tokio::select! {
            _ = is_up.changed() => drop(context.is_caught_up.send_replace(false)),
            () = sweeps => {}
        }
    }
}

/// Records events that were read rather than pushed, unless a capacity bound is reached.
pub async fn feed(context: &Context, room: &RoomId, events: &[Event], cursor: Option<&str>) -> Result<(), Setback> {
    match context.ledger.record_page(room, events, cursor, clock::now()).await? {
        CatchUp::Recorded => Ok(()),
        CatchUp::Paused => Err(Setback::waiting_for("room in the queue")),
    }
}

struct Sweeper<'a> {
    context: &'a Context,
    pushed: watch::Receiver<Option<Instant>>,
}

impl Sweeper<'_> {
    async fn after_outage(&mut self) {
        // A 502 only means that a retry is already on its way.
        if let Err(error) = self.context.homeserver.ping().await {
            tracing::warn!(
                "the ping failed; check that the homeserver has registration.yaml and can reach its `url`: {error}"
            );
        }
        self.sweep(Duration::ZERO).await;
    }

    async fn sweep(&mut self, pace: Duration) {
        let ghosts: Vec<_> = self.context.agents.borrow().keys().cloned().collect();
        for ghost in ghosts {
            self.give_way(pace).await;
            match self.reconcile(&ghost).await {
                // It is not registered yet, or no longer.
                Err(setback) if setback.is_final() => {
                    self.context.ready_ghosts.send_modify(|ready| ready.retain(|other| *other != ghost))
                }
                Err(setback) => tracing::warn!(%ghost, "cannot list the ghost's rooms: {setback}"),
                Ok(()) => {}
            }
        }
        let mut rooms = loop {
            match self.context.ledger.joined_rooms().await {
                Ok(rooms) => break rooms,
                Err(error) => tracing::error!("{error}"),
            }
            sleep(RETRY_UNFINISHED).await;
        };
        // What is still unfinished after one interval is left to the next sweep.
        let until = clock::now() + self.context.config.catch_up_interval;
        loop {
            let mut unfinished = Vec::new();
            for room in rooms {
                match self.read_forward(&room, pace).await {
                    Ok(()) => {}
                    Err(setback) => {
                        tracing::warn!(%room, "catch-up is unfinished: {setback}");
                        sleep(setback.delay(0)).await;
                        unfinished.extend((!setback.is_final()).then_some(room));
                    }
                }
            }
            if unfinished.is_empty() || clock::now() > until {
                return;
            }
            rooms = unfinished;
            sleep(RETRY_UNFINISHED).await;
        }
    }

    async fn reconcile(&self, ghost: &UserId) -> Result<(), Setback> {
        let (homeserver, read_at) = (&self.context.homeserver, clock::now());
        let (invites, joined) = (homeserver.invites(ghost).await?, homeserver.joined_rooms(ghost).await?);
        Ok(self.context.ledger.reconcile(ghost, joined, &invites, read_at).await?)
    }

    async fn read_forward(&mut self, id: &RoomId, pace: Duration) -> Result<(), Setback> {
        let Context { ledger, homeserver, .. } = self.context;
        let ghosts = ledger.ghosts_in(id).await?;
        let Some(reader) = ghosts.iter().find(|ghost| ghost.state == Standing::Joined) else { return Ok(()) };
        let room = homeserver.room(id, &reader.ghost_mxid);
        let Some(mut cursor) = ledger.cursor(id).await? else {
            return Ok(ledger.start_cursor(id, &room.history_before(None).await?.start).await?);
        };
        for _ in 0..PAGES_PER_TURN {
            self.give_way(pace).await;
            let page = room.messages_after(&cursor).await?;
            let Some(end) = page.end.as_ref().filter(|end| **end != cursor) else { return Ok(()) };
            feed(self.context, id, &page.events(), Some(end)).await?;
            cursor.clone_from(end);
        }
        Err(Setback::waiting_for("the other rooms' turn"))
    }

    async fn give_way(&mut self, pace: Duration) {
        let is_busy = self.pushed.has_changed().unwrap_or_default();
        self.pushed.mark_unchanged();
        sleep(if is_busy { pace.max(GIVE_WAY) } else { pace }).await;
    }
}
