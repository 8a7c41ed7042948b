//! The one task that owns a ghost. Calls queue here, so a caller that goes away interrupts nothing.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use matrix_sdk_crypto::{store::types::StoredRoomKeyBundleData, types::room_history::HistoricRoomKey};
use ruma::{OwnedDeviceId, OwnedRoomId, OwnedUserId};
use sotto_proto::{SealResponse, VerifyResponse, verify_request::Move};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::{
    Audience, Ghost, OpenOptions, Opening, SealEvent, Surroundings,
    remote::{Asked, Halt},
    shared_history::{Invite, Offer},
};
use crate::fault::Fault;

const MAX_QUEUED_CALLS: usize = 1_024;
/// For one call. It needs two, and more only while its users keep changing their devices.
const MAX_FETCHES: usize = 8;
/// A stopped ghost looks again this often, in case the operator has mended the homeserver.
const RECHECK_STOPPED: Duration = Duration::from_secs(30);

/// Loading a ghost again costs a few requests, and a new Megolm session in each room where it then speaks.
const KEPT_AFTER_USE: Duration = Duration::from_hours(1);

#[derive(Clone, PartialEq, Eq)]
pub enum Condition {
    /// Not yet compared with the homeserver, or another sidecar's.
    Unchecked,
    Published,
    Stopped(String),
}

/// Runs on the ghost, or reports why there is none, and returns whether the ghost must be reopened.
type Work = Box<dyn for<'a> FnOnce(Result<&'a mut Ghost, Fault>) -> BoxFuture<'a, bool> + Send>;

struct Call {
    work: Work,
    /// False for provisioning, which no more calls need follow, and which alone brings a retired ghost back.
    is_use: bool,
}

/// The way to a ghost's owner.
#[derive(Clone)]
pub struct Handle {
    calls: mpsc::Sender<Call>,
    condition: watch::Receiver<Condition>,
}

impl Handle {
    /// The task ends once every handle is dropped and its queue is empty.
    pub fn spawn(surroundings: Arc<Surroundings>, user: OwnedUserId) -> (Self, JoinHandle<()>) {
        let (calls, queue) = mpsc::channel(MAX_QUEUED_CALLS);
        let (report, condition) = watch::channel(Condition::Unchecked);
        let owner = Owner {
            surroundings,
            user,
            report,
            ghost: None,
            checked_at: Instant::now(),
            kept_until: Instant::now(),
            absences: 0,
        };
        (Self { calls, condition }, tokio::spawn(owner.run(queue)))
    }

    pub fn condition(&self) -> Condition {
        self.condition.borrow().clone()
    }

    pub async fn device(&self) -> Result<OwnedDeviceId, Fault> {
        let asked_at = Instant::now();
        self.call(false, move |ghost| {
            async move { ghost.check_standing(asked_at).await.map(|()| ghost.machine.device_id().to_owned()) }.boxed()
        })
        .await
    }

    pub async fn peek(&self, options: OpenOptions, events: Vec<String>) -> Result<Vec<Opening>, Fault> {
        self.call(true, |ghost| async move { ghost.peek(&options, &events).await }.boxed()).await
    }

    pub async fn authenticate(&self, options: OpenOptions, event: String) -> Result<Opening, Fault> {
        self.call_with_fetches((options, event), |ghost, (options, event), asked| {
            ghost.open_request(options, event, asked).boxed()
        })
        .await
    }

    pub async fn open_quotes(&self, options: OpenOptions, events: Vec<String>) -> Result<Vec<Opening>, Fault> {
        self.call_with_fetches((options, events), |ghost, (options, events), asked| {
            ghost.open_quotes(options, events, asked).boxed()
        })
        .await
    }

    pub async fn offered_history(&self, invite: Invite) -> Result<Option<Offer>, Fault> {
        self.call_with_fetches(invite, |ghost, invite, asked| ghost.offered_history(invite, asked).boxed()).await
    }

    pub async fn import_history(
        &self,
        offer: StoredRoomKeyBundleData,
        keys: Vec<HistoricRoomKey>,
    ) -> Result<(), Fault> {
        self.call(true, |ghost| async move { ghost.import_history(&offer, keys).await }.boxed()).await
    }

    pub async fn forget_offers(&self, room: OwnedRoomId) -> Result<(), Fault> {
        self.call(true, |ghost| async move { Ok(ghost.store.forget_history_offers(&room).await?) }.boxed()).await
    }

    pub async fn prepare(&self, audience: Audience) -> Result<(), Fault> {
        self.call_with_fetches(audience, |ghost, audience, asked| ghost.prepare(audience, asked).boxed()).await
    }

    pub async fn seal(&self, event: SealEvent) -> Result<SealResponse, Fault> {
        self.call_with_fetches(event, |ghost, event, asked| ghost.seal(event, asked).boxed()).await
    }

    pub async fn verify(&self, user: OwnedUserId, next: Move) -> Result<VerifyResponse, Fault> {
        self.call_with_fetches((user, next), |ghost, (user, next), asked| ghost.verify(user, *next, asked).boxed())
            .await
    }

    /// Makes the fetches that `work` needs here, in the caller's task, while the owner serves others.
    async fn call_with_fetches<R: Send + Sync + 'static, T: Send + 'static>(
        &self,
        request: R,
        work: for<'a> fn(&'a mut Ghost, &'a R, &'a mut Asked) -> BoxFuture<'a, Result<T, Halt>>,
    ) -> Result<T, Fault> {
        let request = Arc::new(request);
        let (mut asked, mut fetched) = (Asked::default(), None);
        for _ in 0..MAX_FETCHES {
            let request = request.clone();
            let round = self.call(true, move |ghost| {
                Box::pin(async move {
                    if let Some(fetched) = fetched {
                        ghost.take_in_fetched(fetched, &mut asked).await?;
                    }
                    match work(ghost, &request, &mut asked).await {
                        Ok(done) => Ok(ControlFlow::Break(done)),
                        Err(Halt::Needs(fetch)) => Ok(ControlFlow::Continue((fetch, ghost.homeserver.clone(), asked))),
                        Err(Halt::Fault(fault)) => Err(fault),
                    }
                })
            });
            (fetched, asked) = match round.await? {
                ControlFlow::Break(done) => return Ok(done),
                ControlFlow::Continue((fetch, homeserver, asked)) => (Some(fetch.run(&homeserver).await?), asked),
            };
        }
        Err(Fault::Busy)
    }

    async fn call<T: Send + 'static>(
        &self,
        is_use: bool,
        work: impl for<'a> FnOnce(&'a mut Ghost) -> BoxFuture<'a, Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Fault> {
        let (reply, result) = oneshot::channel();
        let work: Work = Box::new(move |ghost| {
            async move {
                if reply.is_closed() {
                    return false;
                }
                let result = match ghost {
                    Ok(ghost) => work(ghost).await,
                    Err(fault) => Err(fault),
                };
                let reopen = result.as_ref().is_err_and(needs_reopening);
                let _ = reply.send(result);
                reopen
            }
            .boxed()
        });
        self.calls.try_send(Call { work, is_use }).map_err(|_| Fault::Busy)?;
        result.await.map_err(|_| Fault::Busy)?
    }
}

fn needs_reopening(fault: &Fault) -> bool {
    match fault {
        Fault::Store(_) | Fault::Interrupted(_) | Fault::Outdated(_) | Fault::Stopped(_) => true,
        // Provisioning again finds out what became of the device, and names the remedy.
        Fault::Homeserver(error) => error.is("M_UNKNOWN_DEVICE"),
        Fault::Elsewhere | Fault::Retired | Fault::NotInRoom | Fault::Refused(_) | Fault::Busy => false,
    }
}

struct Owner {
    surroundings: Arc<Surroundings>,
    user: OwnedUserId,
    report: watch::Sender<Condition>,
    /// Loaded on demand, and let go when idle.
    ghost: Option<Box<Ghost>>,
    checked_at: Instant,
    kept_until: Instant,
    /// How often the process had been cut off from the key store when the ghost was loaded.
    absences: u64,
}

impl Owner {
    async fn run(mut self, mut queue: mpsc::Receiver<Call>) {
        let mut tick = self.next_tick();
        loop {
            let chores_at = self.ghost.as_ref().and_then(|ghost| ghost.chores.due_at());
            let is_idle =
                self.ghost.as_mut().is_some_and(|ghost| chores_at.is_none() && !ghost.awaited.any(Instant::now()));
            let polled = async {
                let ghost = self.ghost.as_mut()?;
                ghost.poll_while_waiting();
                ghost.inbox.polled().await
            };
            // Only the waiting is raced. Each arm's work then runs to its end.
            let reopen = tokio::select! {
                biased;
                Some(polled) = polled => self.in_background(async |ghost| ghost.finish_poll(polled).await).await,
                call = queue.recv() => match call {
                    Some(Call { work, is_use }) => {
                        if is_use {
                            self.kept_until = Instant::now() + KEPT_AFTER_USE;
                        }
                        work(self.ghost(!is_use).await).await
                    }
                    None => break,
                },
                () = sleep_until(chores_at.unwrap_or(tick)), if chores_at.is_some() => {
                    self.in_background(async |ghost| ghost.do_chores().await).await
                }
                () = sleep_until(self.kept_until), if is_idle => {
                    self.ghost = None;
                    // If this fails the lease stays here, which is no harm.
                    let _ = self.surroundings.store.release(&self.user).await;
                    false
                }
                () = sleep_until(tick) => {
                    tick = self.next_tick();
                    self.in_background(async |ghost| {
                        ghost.inbox.upkeep_is_due = true;
                        ghost.chores.check_standing_soon();
                        ghost.drain_inbox().await
                    }).await
                }
            };
            if reopen && self.unload() {
                // At once, so that whatever is wrong gets its name.
                let _ = self.ghost(false).await;
            }
        }
        if let Some(ghost) = &mut self.ghost {
            let _ = ghost.finish_urgent_chores().await;
        }
    }

    async fn in_background(&mut self, work: impl AsyncFnOnce(&mut Ghost) -> Result<(), Fault>) -> bool {
        match Box::pin(async { work(self.ghost(false).await?).await }).await {
            Ok(()) | Err(Fault::Elsewhere | Fault::Retired) => false,
            Err(fault) => {
                tracing::warn!(ghost = %self.user, "upkeep failed: {fault}");
                needs_reopening(&fault)
            }
        }
    }

    /// Returns whether the ghost was loaded.
    fn unload(&mut self) -> bool {
        let Some(mut ghost) = self.ghost.take() else { return false };
        if ghost.awaited.any(Instant::now()) {
            let _ = self.surroundings.landed.send(None);
        }
        true
    }

    /// The ghost, brought up first if need be.
    async fn ghost(&mut self, may_revive: bool) -> Result<&mut Ghost, Fault> {
        let absences = self.surroundings.store.liveness().map_or(0, |liveness| liveness.roll().borrow().absences);
        // Another sidecar may have had it meanwhile.
        if std::mem::replace(&mut self.absences, absences) != absences {
            self.unload();
        }
        let ghost = match self.ghost.take() {
            Some(ghost) => ghost,
            None => Box::new(Box::pin(self.provision(may_revive)).await?),
        };
        Ok(self.ghost.insert(ghost))
    }

    async fn provision(&mut self, may_revive: bool) -> Result<Ghost, Fault> {
        if let Condition::Stopped(reason) = &*self.report.borrow()
            && self.checked_at.elapsed() < RECHECK_STOPPED
        {
            return Err(Fault::Stopped(reason.clone()));
        }
        self.checked_at = Instant::now();
        let ghost = Ghost::provision(self.surroundings.clone(), &self.user, may_revive).await;
        let condition = match &ghost {
            Ok(_) => Condition::Published,
            Err(Fault::Stopped(reason)) => {
                tracing::error!("{reason}");
                Condition::Stopped(reason.clone())
            }
            // An idle ghost's tick says nothing about its keys while the homeserver is away.
            Err(Fault::Homeserver(error)) if !error.is_final() && *self.report.borrow() == Condition::Published => {
                return ghost;
            }
            Err(_) => Condition::Unchecked,
        };
        self.report.send_replace(condition);
        ghost
    }

    /// Jittered, so that ghosts which started together do not sync together.
    fn next_tick(&self) -> Instant {
        Instant::now() + self.surroundings.config.idle_sync_interval.mul_f64(rand::random_range(0.5..1.5))
    }
}
