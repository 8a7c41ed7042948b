//! The owner task of each ghost, started on first use and again after a panic.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::future::join_all;
use ruma::{OwnedUserId, UserId};
use sotto_proto::StatusResponse;
use tokio::{task::JoinHandle, time::timeout};
use tonic::Status;

use crate::ghost::{Condition, Handle, Surroundings};

const MAX_GHOSTS: usize = 10_000;
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

type Owners = HashMap<OwnedUserId, (Handle, JoinHandle<()>)>;

pub struct Registry {
    pub surroundings: Arc<Surroundings>,
    /// `None` once closed, so that no second owner starts beside one that is finishing.
    owners: Mutex<Option<Owners>>,
}

impl Registry {
    pub fn new(surroundings: Arc<Surroundings>) -> Self {
        Self { surroundings, owners: Mutex::new(Some(Owners::new())) }
    }

    /// Ends the ghost's owner, once that has finished what it is doing.
    pub async fn unload(&self, user: &str) -> Result<OwnedUserId, Status> {
        let user = self.parse(user)?;
        let task = self.owners().as_mut().and_then(|owners| owners.remove(&user)).map(|(_, task)| task);
        if let Some(task) = task {
            let _ = task.await;
        }
        Ok(user)
    }

    fn parse(&self, user: &str) -> Result<OwnedUserId, Status> {
        UserId::parse(user).ok().filter(|_| self.surroundings.config.shared.namespace.contains(user)).ok_or_else(|| {
            Status::failed_precondition(format!(
                "{user} is no ghost here; give both settings files the same `server_name` and `ghost_prefix`"
            ))
        })
    }

    pub fn ghost(&self, user: &str) -> Result<Handle, Status> {
        let user = self.parse(user)?;
        let mut owners = self.owners();
        let owners = owners.as_mut().ok_or_else(|| Status::unavailable("the sidecar is stopping"))?;
        match owners.get(&user) {
            Some((handle, task)) if !task.is_finished() => return Ok(handle.clone()),
            None if owners.len() >= MAX_GHOSTS => {
                return Err(Status::failed_precondition(format!("a sidecar serves at most {MAX_GHOSTS} ghosts")));
            }
            _ => {}
        }
        let (handle, task) = Handle::spawn(self.surroundings.clone(), user.clone());
        owners.insert(user, (handle.clone(), task));
        Ok(handle)
    }

    /// A sidecar that is cut off from its key store steps aside at once. The ghost's task is not interrupted.
    pub async fn while_present<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        tokio::select! {
            biased;
            () = self.absence() => Err(Status::aborted("it is cut off from its key store")),
            result = call => result,
        }
    }

    /// Resolves when the sidecar is cut off from its key store.
    pub fn absence(&self) -> impl Future<Output = ()> + use<> {
        let liveness = self.surroundings.store.liveness();
        let watched = liveness.map(|liveness| (liveness.roll().borrow().alive.is_empty(), liveness.next_absence()));
        async {
            match watched {
                Some((true, _)) => {}
                Some((false, next)) => next.await,
                None => std::future::pending().await,
            }
        }
    }

    pub fn status(&self) -> StatusResponse {
        let mut status = StatusResponse { findings: self.surroundings.findings.counts(), ..Default::default() };

        for (ghost, (handle, _)) in self.owners().iter().flatten() {
            match handle.condition() {
                Condition::Unchecked => {}
                Condition::Published => status.published.push(ghost.to_string()),
                Condition::Stopped(reason) => status.stopped.extend([(ghost.to_string(), reason)]),
            }
        }
        status
    }

    pub async fn close(&self) {
        let owners = self.owners().take().unwrap_or_default();
        let tasks: Vec<_> = owners.into_values().map(|(_, task)| task).collect();
        if timeout(STOP_TIMEOUT, join_all(tasks)).await.is_err() {
            tracing::warn!("stopping while a ghost is still waiting for the homeserver");
        }
        self.surroundings.store.close().await;
    }

    fn owners(&self) -> MutexGuard<'_, Option<Owners>> {
        self.owners.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
