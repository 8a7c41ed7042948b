//! How the processes on one PostgreSQL database know of each other, with no clock and no other coordinator.
//!
//! A process is alive while its session holds an advisory lock named after it. The server ends the session
//! of one that dies, freezes or is cut off.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use secrecy::SecretString;
use sqlx::{
    Executor,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{
    sync::{Mutex, broadcast, watch},
    time::{Instant, MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Error, Result, Sql, postgres};
use crate::sql;

/// Selects the processes that are alive.
pub const ALIVE: &str = "SELECT objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND classid = 1936684149
    AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
const ARRIVE: &str = "SELECT pg_advisory_lock(1936684149, $1::int)";
const SESSION_SETUP: &str = "SET idle_session_timeout = '3s'; SET tcp_user_timeout = '3s'";
const CHANNEL: &str = "sotto";
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(500);
/// Just under the server's patience with the session.
const ROLL_CALL_TIMEOUT: Duration = Duration::from_millis(2_500);
const MAX_UNREAD_ANNOUNCEMENTS: usize = 256;

/// The latest roll call.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Roll {
    /// Every live process, or none while this one is cut off.
    pub alive: BTreeSet<i64>,
    /// How often this process has been cut off. Each time, the others may have taken its work.
    pub absences: u64,
    /// When its present session began.
    pub arrived_at: Option<Instant>,
}

/// This process's place among the others.
pub struct Liveness {
    attendance: Arc<Attendance>,
    task: AbortOnDropHandle<()>,
}

struct Attendance {
    url: SecretString,
    process: i64,
    session: Mutex<Option<PgListener>>,
    roll: watch::Sender<Roll>,
    heard: broadcast::Sender<String>,
}

impl Liveness {
    pub(super) async fn establish(url: &SecretString, process: i64) -> Result<Self> {
        let (session, roll) = Default::default();
        let heard = broadcast::Sender::new(MAX_UNREAD_ANNOUNCEMENTS);
        let attendance = Arc::new(Attendance { url: url.clone(), process, session, roll, heard });
        *attendance.session.lock().await = Some(attendance.arrive().await?);
        Ok(Self { task: AbortOnDropHandle::new(tokio::spawn(attendance.clone().keep())), attendance })
    }

    /// It changes when the roll does.
    pub fn roll(&self) -> watch::Receiver<Roll> {
        self.attendance.roll.subscribe()
    }

    /// Resolves the next time that this process is cut off.
    pub fn next_absence(&self) -> impl Future<Output = ()> + use<> {
        let mut roll = self.roll();
        let absences = roll.borrow().absences;
        async move { drop(roll.wait_for(|roll| roll.absences > absences).await) }
    }

    /// Tells every process, this one too, once the transaction commits.
    pub fn announce(news: String) -> Sql {
        sql!("SELECT 1 FROM pg_notify($1, $2)", CHANNEL, news)
    }

    /// What is announced from now on. Some may be missed, when this lags or the roll changes.
    pub fn announcements(&self) -> broadcast::Receiver<String> {
        self.attendance.heard.subscribe()
    }

    pub(super) async fn withdraw(&self) {
        self.task.abort();
        if let Some(mut session) = self.attendance.session.lock().await.take() {
            // If this fails the session is gone, and its lock with it.
            let _ = in_time(session.execute("SELECT pg_advisory_unlock_all()")).await;
        }
    }
}

impl Attendance {
    async fn keep(self: Arc<Self>) {
        let mut session = self.session.lock().await;
        loop {
            if let Some(current) = session.as_mut() {
                let Err(error) = self.attend(current).await;
                tracing::error!("this process has lost touch with its database: {error}");
                self.roll.send_modify(|roll| *roll = Roll { absences: roll.absences + 1, ..Roll::default() });
            }
            *session = None;
            sleep(ROLL_CALL_INTERVAL / 2).await;
            *session = self.arrive().await.inspect(|_| tracing::info!("the database answers again")).ok();
        }
    }

    async fn arrive(&self) -> Result<PgListener> {
        let mut session = in_time(async {
            // A listener can only be made from a pool.
            let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
            let mut session = PgListener::connect_with(&pool.connect_lazy_with(postgres::options(&self.url)?)).await?;
            // A silent reconnect would come back without the lock.
            session.eager_reconnect(false);
            session.execute(SESSION_SETUP).await?;
            session.listen(CHANNEL).await?;
            session.execute(sqlx::query(ARRIVE).bind(self.process)).await.map(|_| session)
        })
        .await?;
        self.call_the_roll(&mut session).await?;
        self.roll.send_modify(|roll| roll.arrived_at = Some(Instant::now()));
        Ok(session)
    }

    async fn attend(&self, session: &mut PgListener) -> Result<std::convert::Infallible> {
        let mut ticks = interval(ROLL_CALL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                heard = session.try_recv() => drop(self.heard.send(heard?.ok_or(Error::NoAnswer)?.payload().into())),
                _ = ticks.tick() => self.call_the_roll(session).await?,
            }
        }
    }

    async fn call_the_roll(&self, session: &mut PgListener) -> Result<()> {
        let alive = BTreeSet::from_iter(in_time(sqlx::query_scalar(ALIVE).fetch_all(session)).await?);
        self.roll.send_if_modified(|roll| std::mem::replace(&mut roll.alive, alive) != roll.alive);
        Ok(())
    }
}

async fn in_time<T>(call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(timeout(ROLL_CALL_TIMEOUT, call).await.map_err(|_| Error::NoAnswer)??)
}
