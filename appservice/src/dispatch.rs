//! Runs a worker for each row that one of the ledger's queues hands out, sharing the workers fairly.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    panic::AssertUnwindSafe,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use sotto_common::fail_point;
use tokio::{
    sync::watch,
    task::{self, JoinSet},
    time::{Instant, MissedTickBehavior, interval_at, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    ledger::{self, Lease, Leased, Ledger, Nudged, Waiting, Work},
    model::{Timestamp, retries::Cause},
    policy::fairness::{Share, Workers},
    retry::RetryReason,
};

const AFTER_LEDGER_FAILURE: Duration = Duration::from_secs(1);
/// Another replica was at the row, and may have left it waiting.
const AFTER_A_MISSED_ROW: Duration = Duration::from_millis(10);
const AFTER_A_DAMAGED_ROW: Duration = Duration::from_hours(1);
/// A commit whose connection broke may land later, after its wake or with a lease that nobody holds. This finds it.
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);
/// Past this, work waits in the ledger, which costs two writes for each turn that it gets.
const MAX_PARKED_BYTES: usize = 32 << 20;

/// Changes when the row has a new control.
pub type Nudges = watch::Receiver<()>;

pub trait Stage: Send + Sync + 'static {
    type Work: Work;

    /// It ends its lease, or parks the work, or says why the row is to be postponed.
    fn work(
        self: Arc<Self>,
        leased: Leased<Self::Work>,
        nudges: Nudges,
    ) -> impl Future<Output = Result<Option<Parked<Self::Work>>, RetryReason>> + Send;
}

/// Work that keeps its lease but no worker, so that waiting writes nothing.
pub struct Parked<W> {
    pub leased: Leased<W>,
    pub pause: Duration,
    /// About how much memory it takes.
    pub bytes: usize,
}

/// After an error, the worker may still hold its lease.
type Ended<W> = ledger::Result<Option<Parked<W>>>;

/// When a row goes on, and its number.
type ParkedUntil = (Instant, i64);

struct Running {
    row: i64,
    share: Share,
    nudge: watch::Sender<()>,
    was_nudged: bool,
}

struct Dispatcher<S: Stage> {
    stage: Arc<S>,
    ledger: Arc<Ledger>,
    workers: Workers,
    tasks: JoinSet<Ended<S::Work>>,
    running: HashMap<task::Id, Running>,
    parked: BTreeMap<ParkedUntil, (Parked<S::Work>, Share)>,
    parked_bytes: usize,
    /// Parked work and the ledger's take turns at a freed worker, so that neither starves the other.
    parked_go_first: bool,
    /// Rows to give back and make due, before the next claim.
    to_release: Vec<i64>,
    next_due: Option<Timestamp>,
    /// Due rows may be waiting for a worker.
    is_held_back: bool,
    /// A lease may be held with no worker behind it.
    is_in_doubt: bool,
}

/// Until `stop`, and then until its workers are done.
pub async fn run<S: Stage>(stage: S, ledger: Arc<Ledger>, workers: usize, stop: CancellationToken) {
    let mut dispatcher = Dispatcher {
        stage: Arc::new(stage),
        ledger: ledger.clone(),
        workers: Workers::new(workers),
        tasks: JoinSet::new(),
        running: HashMap::new(),
        parked: BTreeMap::new(),
        parked_bytes: 0,
        parked_go_first: false,
        to_release: Vec::new(),
        next_due: Some(Timestamp(0)),
        is_held_back: false,
        is_in_doubt: false,
    };
    let mut sweeps = interval_at(Instant::now() + SWEEP_INTERVAL, SWEEP_INTERVAL);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while !stop.is_cancelled() {
        if dispatcher.parked_go_first {
            dispatcher.resume_parked();
        }
        if dispatcher.next_due.is_some_and(|due_at| due_at <= clock::now())
            && let Err(error) = dispatcher.claim().await
        {
            tracing::error!(queue = ?S::Work::QUEUE, "{error}");
            dispatcher.next_due = None;
            dispatcher.doubt(clock::now() + AFTER_LEDGER_FAILURE);
        }
        let next_parked = dispatcher.resume_parked();
        tokio::select! {
            (due_at, nudged) = ledger.signals.queue(S::Work::QUEUE) => dispatcher.wake(due_at, &nudged),
            () = clock::sleep_until(dispatcher.next_due) => {}
            () = sleep_until(next_parked.unwrap_or_else(Instant::now)), if next_parked.is_some() => {}
            _ = sweeps.tick() => dispatcher.doubt(Timestamp(0)),
            () = stop.cancelled() => {}
            Some(ended) = dispatcher.tasks.join_next_with_id() => dispatcher.finish(ended),
        }
    }
    while dispatcher.tasks.join_next().await.is_some() {}
}

impl<S: Stage> Dispatcher<S> {
    async fn claim(&mut self) -> ledger::Result<()> {
        let queue = S::Work::QUEUE;
        fail_point(queue.table()).await;
        self.release_unheld().await?;
        let saturated = self.workers.saturated();
        let most = self.workers.free() + 1;
        let waiting = self.ledger.waiting(queue, &saturated, most).await?;
        self.is_held_back = !saturated.is_empty();

        let now = clock::now();
        let (due, later): (Vec<_>, Vec<_>) = waiting.into_iter().partition(|row| row.due_at <= now);
        self.next_due = later.first().map(|row| row.due_at);
        let mut planned = self.workers.clone();
        let (chosen, passed_over): (Vec<_>, Vec<_>) = due.into_iter().partition(|row| planned.take(&row.share));
        if !passed_over.is_empty() {
            // Their groups are saturated now, so the next look sees past them.
            self.wake_at(if chosen.is_empty() { now + AFTER_A_MISSED_ROW } else { now });
        }
        if chosen.is_empty() {
            return Ok(());
        }
        let claimed = self.ledger.claim::<S::Work>(&Vec::from_iter(chosen.iter().map(|row| row.id)), now).await?;
        if claimed.len() < chosen.len() {
            self.wake_at(now + AFTER_A_MISSED_ROW);
        }
        for Leased { lease, work } in claimed {
            let Some(Waiting { share, .. }) = chosen.iter().find(|row| row.id == lease.id) else { continue };
            match work {
                Some(work) if self.workers.take(share) => self.start(Leased { lease, work }, share.clone(), true),
                Some(_) => self.release(lease.id),
                None => {
                    tracing::error!(?queue, row = lease.id, "a row cannot be read, and is passed over");
                    let lease = lease.after(Cause::Bug);
                    self.ledger.postpone(&lease, now + AFTER_A_DAMAGED_ROW, false, "its row is damaged").await?;
                }
            }
        }
        Ok(())
    }

    async fn release_unheld(&mut self) -> ledger::Result<()> {
        let queue = S::Work::QUEUE;
        if self.is_in_doubt {
            let parked = HashSet::<_>::from_iter(self.parked.keys().map(|(_, row)| *row));
            self.to_release.extend(self.ledger.leased(queue).await?.into_iter().filter(|row| !parked.contains(row)));
        }
        self.to_release.retain(|row| self.running.values().all(|running| running.row != *row));
        if !self.to_release.is_empty() {
            self.ledger.release(queue, &self.to_release, clock::now()).await?;
        }
        self.to_release.clear();
        self.is_in_doubt = false;
        Ok(())
    }

    /// Starts what is due and has a worker, and returns when the next is due. The rest waits for a worker to end.
    fn resume_parked(&mut self) -> Option<Instant> {
        let now = (Instant::now(), i64::MAX);
        let workers = &mut self.workers;
        for (_, (parked, share)) in Vec::from_iter(self.parked.extract_if(..=now, |_, (_, share)| workers.take(share)))
        {
            self.parked_bytes -= parked.bytes;
            self.start(parked.leased, share, false);
        }
        self.parked.range(now..).next().map(|((at, _), _)| *at)
    }

    fn start(&mut self, leased: Leased<S::Work>, share: Share, is_newly_claimed: bool) {
        let (nudge, mut nudges) = watch::channel(());
        if is_newly_claimed {
            // It may have had a control all along.
            nudges.mark_changed();
        }
        let (stage, ledger, lease) = (self.stage.clone(), self.ledger.clone(), leased.lease.clone());
        let row = lease.id;
        let task = self.tasks.spawn(async move {
            let worked = AssertUnwindSafe(stage.work(leased, nudges)).catch_unwind().await;
            match worked.unwrap_or_else(|_| Err(RetryReason::panicked())) {
                Ok(parked) => Ok(parked),
                Err(reason) => postpone::<S::Work>(&ledger, &lease, &reason).await.map(|()| None),
            }
        });
        self.running.insert(task.id(), Running { row, share, nudge, was_nudged: false });
    }

    fn finish(&mut self, ended: Result<(task::Id, Ended<S::Work>), task::JoinError>) {
        let task = ended.as_ref().map_or_else(task::JoinError::id, |(task, _)| *task);
        if !matches!(ended, Ok((_, Ok(_)))) {
            self.doubt(clock::now() + AFTER_LEDGER_FAILURE);
        }
        let Some(Running { row, share, was_nudged, .. }) = self.running.remove(&task) else { return };
        self.workers.give_back(&share);
        self.parked_go_first = !self.parked_go_first;
        if self.is_held_back {
            self.wake_at(Timestamp(0));
        }
        match ended {
            // A control must not wait out a pause or a backoff that was chosen before it came.
            Ok((_, Ok(_))) if was_nudged => self.release(row),
            Ok((_, Ok(Some(parked)))) if self.parked_bytes + parked.bytes <= MAX_PARKED_BYTES => {
                self.parked_bytes += parked.bytes;
                self.parked.insert((Instant::now() + parked.pause, row), (parked, share.without_priority()));
            }
            Ok((_, Ok(Some(parked)))) => self.rest_in_the_ledger(parked),
            _ => {}
        }
    }

    fn rest_in_the_ledger(&mut self, Parked { leased: Leased { lease, .. }, pause, .. }: Parked<S::Work>) {
        let ledger = self.ledger.clone();
        self.tasks.spawn(async move { ledger.postpone(&lease, clock::now() + pause, false, "").await.map(|()| None) });
    }

    fn wake(&mut self, due_at: Option<Timestamp>, nudged: &Nudged) {
        due_at.into_iter().for_each(|due_at| self.wake_at(due_at));
        if nudged.is_empty() {
            return;
        }
        for running in self.running.values_mut().filter(|running| nudged.includes(running.row)) {
            running.was_nudged = true;
            running.nudge.send_replace(());
        }
        for ((_, row), (parked, _)) in Vec::from_iter(self.parked.extract_if(.., |(_, row), _| nudged.includes(*row))) {
            self.parked_bytes -= parked.bytes;
            self.release(row);
        }
        if let Nudged::These(rows) = nudged {
            // One may have been postponed since its control was committed.
            rows.iter().for_each(|row| self.release(*row));
        }
    }

    fn doubt(&mut self, look_at: Timestamp) {
        self.is_in_doubt = true;
        self.wake_at(look_at);
    }

    fn release(&mut self, row: i64) {
        self.to_release.push(row);
        self.wake_at(Timestamp(0));
    }

    fn wake_at(&mut self, due_at: Timestamp) {
        self.next_due = Some(self.next_due.map_or(due_at, |next| next.min(due_at)));
    }
}

async fn postpone<W: Work>(ledger: &Ledger, lease: &Lease, reason: &RetryReason) -> ledger::Result<()> {
    let failures = lease.retries.count(reason.cause());
    tracing::warn!(queue = ?W::QUEUE, row = lease.id, failures, "postponed: {reason}");
    let (until, may_be_hurried) = (clock::now() + reason.delay(failures), reason.retry_after().is_none());
    ledger.postpone(&lease.after(reason.cause()), until, may_be_hurried, &reason.to_string()).await
}
