//! Push is not complete: a homeserver drops what it had queued when it restarts. This reads each room
//! forward from a cursor, and feeds what it finds to the same intake.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Page, Recorder, rooms::reconcile};
use crate::{
    clock,
    homeserver::Homeserver,
    ledger::{self, Ledger, memberships, rooms},
    model::{RoomId, UserId},
    readiness::Readiness,
    retry::RetryReason,
    rollback::RollbackGuard,
};

/// The pause between two requests while the homeserver is also pushing.
const GIVE_WAY: Duration = Duration::from_millis(100);
/// The least pause between two rooms of the slow sweep.
const SWEEP_PACE: Duration = Duration::from_millis(200);
const RETRY_UNFINISHED: Duration = Duration::from_secs(2);
/// One room's turn, so that a long backlog does not keep the others waiting.
const PAGES_PER_TURN: usize = 20;

pub struct CatchUp {
    pub recorder: Recorder,
    pub homeserver: Homeserver,
    pub readiness: Arc<Readiness>,
    pub rollbacks: Arc<RollbackGuard>,
    pub interval: Duration,
}

impl CatchUp {
    /// Sweeps at start and whenever the homeserver or the ledger comes back, and slowly in between.
    pub async fn run(self) {
        let mut is_up = self.readiness.homeserver_is_up.subscribe();
        while is_up.wait_for(|is_up| *is_up).await.is_ok() {
            let sweeps = async {
                let mut sweeper = Sweeper { stage: &self, pushed: self.readiness.pushed.subscribe() };
                sweeper.after_outage().await;
                self.readiness.is_caught_up.send_replace(true);
                loop {
                    sleep(self.interval).await;
                    sweeper.sweep(SWEEP_PACE).await;
                }
            };
            // A sweep may stop anywhere: each page is one commit, and is read again if lost.
            tokio::select! {
                _ = is_up.changed() => drop(self.readiness.is_caught_up.send_replace(false)),
                // It may come back without its latest commits.
                () = self.recorder.ledger.disconnection() => {}
                () = sweeps => {}
            }
        }
    }
}

/// Gives the room a cursor, if it has none. A later one would skip what was said in between, so it is made durable.
pub(super) async fn start_cursor(ledger: &Ledger, room: &RoomId, cursor: &str) -> ledger::Result<()> {
    let mut transaction = ledger.begin_durable(&[room], clock::now()).await?;
    rooms::start_cursor(&mut transaction, room, cursor);
    transaction.commit().await?;
    Ok(())
}

struct Sweeper<'a> {
    stage: &'a CatchUp,
    pushed: watch::Receiver<Option<Instant>>,
}

impl Sweeper<'_> {
    async fn after_outage(&mut self) {
        // A 502 only means that a retry is already on its way.
        if let Err(error) = self.stage.homeserver.ping().await {
            tracing::warn!(
                "the ping failed; check that the homeserver has registration.yaml and can reach its `url`: {error}"
            );
        }
        self.sweep(Duration::ZERO).await;
    }

    async fn sweep(&mut self, pace: Duration) {
        let ghosts: Vec<_> = self.stage.recorder.rules.agents.borrow().keys().cloned().collect();
        for ghost in ghosts {
            self.give_way(pace).await;
            match self.reconcile(&ghost).await {
                // It is not registered yet, or no longer.
                Err(reason) if reason.is_final() => {
                    self.stage.readiness.ghosts.send_modify(|ready| ready.retain(|other| *other != ghost))
                }
                Err(reason) => tracing::warn!(%ghost, "cannot list the ghost's rooms: {reason}"),
                Ok(()) => {}
            }
        }
        let mut rooms = loop {
            match self.stage.recorder.ledger.read(memberships::joined_rooms()).await {
                Ok(rooms) => break rooms,
                Err(error) => tracing::error!("{error}"),
            }
            sleep(RETRY_UNFINISHED).await;
        };
        // What is still unfinished after one interval is left to the next sweep.
        let until = clock::now() + self.stage.interval;
        loop {
            let mut unfinished = Vec::new();
            for room in rooms {
                match self.read_forward(&room, pace).await {
                    Ok(()) => {}
                    Err(reason) => {
                        tracing::warn!(%room, "catch-up is unfinished: {reason}");
                        sleep(reason.delay(0)).await;
                        unfinished.extend((!reason.is_final()).then_some(room));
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

    async fn reconcile(&self, ghost: &UserId) -> Result<(), RetryReason> {
        let CatchUp { recorder: Recorder { ledger, rules, .. }, homeserver, .. } = self.stage;
        let read_at = clock::now();
        let invites = homeserver.invites(ghost).await?;
        let mut joined = homeserver.joined_rooms(ghost).await?;
        let known = HashSet::<_>::from_iter(
            ledger.read(memberships::of_ghost(ghost)).await?.into_iter().map(|known| known.room_id),
        );
        for unknown in &joined - &known {
            if homeserver.room(&unknown, ghost).is_for_verification().await? {
                joined.remove(&unknown);
            }
        }
        reconcile(ledger, rules, ghost, &joined, &invites, read_at).await
    }

    async fn read_forward(&mut self, id: &RoomId, pace: Duration) -> Result<(), RetryReason> {
        let CatchUp { recorder, homeserver, rollbacks, .. } = self.stage;
        let (facts, cursor) = recorder.ledger.read((rooms::facts(id), rooms::cursor(id))).await?;
        let Some(reader) = facts.reader() else { return Ok(()) };
        let room = homeserver.room(id, reader);
        let Some(mut cursor) = cursor else {
            return Ok(start_cursor(&recorder.ledger, id, &room.latest_position().await?).await?);
        };
        for _ in 0..PAGES_PER_TURN {
            self.give_way(pace).await;
            let page = room.messages_after(&cursor).await?;
            // The last page need not have an `end`. It is then read again next time, which changes nothing.
            let (events, end) = (page.events(), page.end.filter(|end| *end != cursor));
            if end.is_some() || !events.is_empty() {
                rollbacks.check_events(&events).await?;
                recorder.record_page(Page { room: id, events: &events, cursor: end.as_deref() }, clock::now()).await?;
            }
            match end {
                Some(end) => cursor = end,
                None => return Ok(()),
            }
        }
        Err(RetryReason::waiting_for("the other rooms' turn"))
    }

    async fn give_way(&mut self, pace: Duration) {
        let is_busy = self.pushed.has_changed().unwrap_or_default();
        self.pushed.mark_unchanged();
        sleep(if is_busy { pace.max(GIVE_WAY) } else { pace }).await;
    }
}
