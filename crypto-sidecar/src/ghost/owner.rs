//! The one task that owns a ghost. Calls queue here, so a caller that goes away interrupts nothing.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use ruma::{OwnedDeviceId, OwnedUserId};
use sotto_proto::{Identity, SealResponse, VerifyResponse, verify_request::Move};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::{Audience, Ghost, OpenEvents, Opening, SealEvent, Surroundings};
use crate::fault::Fault;

const MAX_QUEUED_CALLS: usize = 1_024;
/// A stopped ghost looks again this often, in case the operator has mended the homeserver.
const RECHECK_STOPPED: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq)]
pub enum Condition {
    /// Not yet compared with the homeserver.
    Unchecked,
    Published,
    Stopped(String),
}

/// Runs on the ghost, or reports why there is none, and returns whether the ghost must be reopened.
type Call = Box<dyn for<'a> FnOnce(Result<&'a mut Ghost, Fault>) -> BoxFuture<'a, bool> + Send>;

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
        let owner = Owner { surroundings, user, report, ghost: None, checked_at: Instant::now() };
        (Self { calls, condition }, tokio::spawn(owner.run(queue)))
    }

    pub fn condition(&self) -> Condition {
        self.condition.borrow().clone()
    }

    pub async fn device(&self) -> Result<OwnedDeviceId, Fault> {
        let asked_at = Instant::now();
        self.call(move |ghost| {
            async move { ghost.check_standing(asked_at).await.map(|()| ghost.machine.device_id().to_owned()) }.boxed()
        })
        .await
    }

    pub async fn open(&self, events: OpenEvents) -> Result<Vec<Opening>, Fault> {
        self.call(|ghost| ghost.open(events).boxed()).await
    }

    pub async fn prepare(&self, audience: Audience) -> Result<(), Fault> {
        self.call(|ghost| async move { ghost.prepare(&audience).await.map(drop) }.boxed()).await
    }

    pub async fn seal(&self, event: SealEvent) -> Result<SealResponse, Fault> {
        self.call(|ghost| ghost.seal(event).boxed()).await
    }

    pub async fn identity(&self) -> Result<Identity, Fault> {
        self.call(|ghost| ghost.identity().boxed()).await
    }

    pub async fn verify(&self, user: OwnedUserId, next: Move) -> Result<VerifyResponse, Fault> {
        self.call(move |ghost| async move { ghost.verify(&user, next).await }.boxed()).await
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Ghost) -> BoxFuture<'a, Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Fault> {
        let (reply, result) = oneshot::channel();
        let call: Call = Box::new(move |ghost| {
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
        self.calls.try_send(call).map_err(|_| Fault::Busy)?;
        result.await.map_err(|_| Fault::Busy)?
    }
}

fn needs_reopening(fault: &Fault) -> bool {
    match fault {
        Fault::Store(_) | Fault::Stopped(_) => true,
        // Provisioning again finds out what became of the device, and names the remedy.
        Fault::Homeserver(error) => error.is("M_UNKNOWN_DEVICE"),
        Fault::NotInRoom | Fault::Refused(_) | Fault::Busy => false,
    }
}

struct Owner {
    surroundings: Arc<Surroundings>,
    user: OwnedUserId,
    report: watch::Sender<Condition>,
    ghost: Option<Ghost>,
    checked_at: Instant,
}

impl Owner {
    async fn run(mut self, mut queue: mpsc::Receiver<Call>) {
        let mut tick = self.next_tick();
        loop {
            let chores_at = self.ghost.as_ref().and_then(|ghost| ghost.chores.due_at());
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
                    Some(call) => call(self.ghost().await).await,
                    None => return,
                },
                () = sleep_until(chores_at.unwrap_or(tick)), if chores_at.is_some() => {
                    self.in_background(async |ghost| ghost.do_chores().await).await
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
            if reopen && self.ghost.take().is_some() {
                // At once, so that whatever is wrong gets its name.
                let _ = self.ghost().await;
            }
        }
    }

    async fn in_background(&mut self, work: impl AsyncFnOnce(&mut Ghost) -> Result<(), Fault>) -> bool {
        let result = async { work(self.ghost().await?).await }.await;
        result
            .inspect_err(|fault| tracing::warn!(ghost = %self.user, "upkeep failed: {fault}"))
            .is_err_and(|fault| needs_reopening(&fault))
    }

    /// The ghost, brought up first if need be.
    async fn ghost(&mut self) -> Result<&mut Ghost, Fault> {
        let ghost = match self.ghost.take() {
            Some(ghost) => ghost,
            None => self.provision().await?,
        };
        Ok(self.ghost.insert(ghost))
    }

    async fn provision(&mut self) -> Result<Ghost, Fault> {
        if let Condition::Stopped(reason) = &*self.report.borrow()
            && self.checked_at.elapsed() < RECHECK_STOPPED
        {
            return Err(Fault::Stopped(reason.clone()));
        }
        self.checked_at = Instant::now();
        let ghost = Ghost::provision(self.surroundings.clone(), &self.user).await;
        let condition = match &ghost {
            Ok(_) => Condition::Published,
            Err(Fault::Stopped(reason)) => {
                tracing::error!("{reason}");
                Condition::Stopped(reason.clone())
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
