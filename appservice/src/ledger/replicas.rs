//! How replicas on one PostgreSQL ledger know of each other, with no clock and no coordinator but the database.
//!
//! A replica is alive while its session holds an advisory lock named after it. The server ends the session
//! of one that dies, freezes or is cut off, and the others then free its leases.

use std::{collections::BTreeSet, io::ErrorKind, time::Duration};

use secrecy::{ExposeSecret, SecretString};
use sqlx::{AssertSqlSafe, Executor, postgres::PgListener};
use tokio::{
    sync::{Mutex, watch},
    time::{MissedTickBehavior, interval, sleep, timeout},
};

use super::{Ledger, Queue, Result, signals::Wakes};
use crate::model::Timestamp;

pub const CHANNEL: &str = "sotto";
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(500);
/// The same as the server's patience with this session.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_secs(3);
const SESSION_SETUP: &str = "SET idle_session_timeout = '3s'";
/// Catches a replica that came and went between two roll calls.
const SWEEP_EVERY: u32 = 6;

const ARRIVE: &str = "SELECT pg_advisory_lock(1936684149, $1::int)";
const ALIVE: &str =
    "SELECT objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND classid = 1936684149 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

pub struct Presence {
    url: SecretString,
    session: Mutex<Option<PgListener>>,
    /// Every live replica, or none while this one is cut off.
    alive: watch::Sender<BTreeSet<i64>>,
}

impl Presence {
    pub async fn establish(url: &SecretString, owner: i64) -> Result<Self> {
        let mut session = arrive(url, owner).await?;
        let alive = watch::Sender::new(roll_call(&mut session).await?);
        Ok(Self { url: url.clone(), session: Mutex::new(Some(session)), alive })
    }

    pub async fn withdraw(&self) {
        if let Some(mut session) = self.session.lock().await.take() {
            // If this fails the session is gone, and its lock with it.
            let _ = session.execute("SELECT pg_advisory_unlock_all()").await;
        }
    }
}

async fn arrive(url: &SecretString, owner: i64) -> sqlx::Result<PgListener> {
    let mut session = PgListener::connect(url.expose_secret()).await?;
    // A silent reconnect would come back without the lock.
    session.eager_reconnect(false);
    session.listen(CHANNEL).await?;
    session.execute(SESSION_SETUP).await?;
    session.execute(sqlx::query(ARRIVE).bind(owner)).await?;
    Ok(session)
}

async fn roll_call(session: &mut PgListener) -> sqlx::Result<BTreeSet<i64>> {
    Ok(sqlx::query_scalar(ALIVE).fetch_all(session).await?.into_iter().collect())
}

impl Ledger {
    /// Whether this is the one replica that does what only one should.
    pub fn leads(&self) -> bool {
        self.presence.as_ref().is_none_or(|presence| presence.alive.borrow().first() == Some(&self.owner))
    }

    pub fn is_alone(&self) -> bool {
        self.presence.as_ref().is_none_or(|presence| presence.alive.borrow().len() == 1)
    }

    /// Keeps this replica alive, passes on the others' wakes, and takes over from the dead. Never returns.
    pub async fn attend(&self) {
        let Some(presence) = &self.presence else { return std::future::pending().await };
        let mut session = presence.session.lock().await;
        let mut has_been_away = false;
        loop {
            let attended = async {
                let current = match session.take() {
                    Some(current) => current,
                    None => in_time(arrive(&presence.url, self.owner)).await?,
                };
                self.follow(presence, session.insert(current), has_been_away).await
            };
            if let Err(error) = attended.await {
                tracing::error!("this replica has lost touch with the ledger: {error}");
            }
            (*session, has_been_away) = (None, true);
            presence.alive.send_replace(BTreeSet::new());
            sleep(ROLL_CALL_INTERVAL).await;
        }
    }

    async fn follow(&self, presence: &Presence, session: &mut PgListener, has_been_away: bool) -> Result<()> {
        let mut ticks = interval(ROLL_CALL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut calls = 0u32;
        loop {
            tokio::select! {
                heard = session.try_recv() => {
                    let heard = heard?.ok_or_else(|| sqlx::Error::Io(ErrorKind::ConnectionAborted.into()))?;
                    match serde_json::from_str::<(i64, Wakes)>(heard.payload()) {
                        Ok((sender, wakes)) if sender != self.owner => self.signals.raise(wakes),
                        _ => {}
                    }
                    continue;
                }
                _ = ticks.tick() => calls = calls.wrapping_add(1),
            }
            let alive = in_time(roll_call(session)).await?;
            let before = presence.alive.send_replace(alive.clone());
            let someone_left = !before.is_subset(&alive);
            // After a restart of the server, the others get one sweep's time to come back.
            if someone_left && !(has_been_away && calls < SWEEP_EVERY) || calls.is_multiple_of(SWEEP_EVERY) {
                self.free_orphaned_leases().await?;
            }
            if before != alive {
                // Wakes may have gone unheard, and the dead have left envelopes and audit records behind.
                self.signals.raise(Wakes::everything(self.rooms_with_envelopes().await?));
            }
        }
    }

    /// Frees the work of every owner that is not alive. On SQLite that is every other owner.
    pub(super) async fn free_orphaned_leases(&self) -> Result<()> {
        let alive = if self.presence.is_some() { ALIVE } else { "SELECT 0" };
        let mut commit = self.begin(Timestamp(0)).await?;
        for queue in Queue::ALL {
            let free = format!(
                "UPDATE {} SET lease_owner = NULL WHERE due_at IS NOT NULL AND lease_owner IS NOT NULL
                 AND lease_owner <> $1 AND lease_owner NOT IN ({alive})",
                queue.table()
            );
            if commit.run(sql!(AssertSqlSafe(free), self.owner)).await? > 0 {
                commit.wakes.queue(queue);
            }
        }
        commit.finish().await
    }

    /// What a commit tells the other replicas, if it has woken anything.
    pub(super) fn announcement(&self, wakes: &Wakes) -> Option<String> {
        self.presence.as_ref().filter(|_| wakes.concerns_others())?;
        serde_json::to_string(&(self.owner, wakes)).ok()
    }
}

async fn in_time<T>(call: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(ROLL_CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(sqlx::Error::Io(ErrorKind::TimedOut.into())))
}
