//! The budget of large payloads in flight: files on their way in or out, and agents' large responses.
//!
//! Work reserves once and never waits while it holds a reservation, so it cannot deadlock. Each payload is copied a
//! few times on its way, so the memory in use is a small multiple of the budget.

use std::{
    collections::HashMap,
    panic::resume_unwind,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
};

use crate::model::UserId;

/// Anything up to this size needs no reservation, and is handled on the async thread.
pub const SMALL_BYTES: usize = 1 << 20;
const TOTAL_BYTES: usize = 48 << 20;
/// An agent that stalls leaves the rest to the others. It fits the largest response, or all of a prompt's files.
const BYTES_PER_AGENT: usize = 32 << 20;
/// What is reserved for a response that does not say how large it is.
const UNKNOWN_BYTES: usize = 16 << 20;

pub struct Budget {
    total: Arc<Semaphore>,
    by_ghost: Mutex<HashMap<UserId, Arc<Semaphore>>>,
}

/// Dropping it gives the bytes back.
pub struct Reservation {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Default for Budget {
    fn default() -> Self {
        Self { total: Arc::new(Semaphore::new(TOTAL_BYTES)), by_ghost: Mutex::default() }
    }
}

impl Budget {
    /// Waits its turn. `None` if that much needs no reservation.
    pub async fn reserve(&self, ghost: &UserId, bytes: usize) -> Option<Reservation> {
        let permits = u32::try_from(bytes.min(BYTES_PER_AGENT)).ok().filter(|_| bytes > SMALL_BYTES)?;
        let new_share = || Arc::new(Semaphore::new(BYTES_PER_AGENT));
        let share = lock(&self.by_ghost).entry(ghost.clone()).or_insert_with(new_share).clone();
        let of_share = share.acquire_many_owned(permits).await.ok();
        Some(Reservation { _permits: [of_share, self.total.clone().acquire_many_owned(permits).await.ok()] })
    }
}

/// One turn's hold on the budget, for what its agent sends. It is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Allowance {
    budget: Arc<Budget>,
    ghost: UserId,
    held: Arc<Mutex<Option<Reservation>>>,
}

impl Allowance {
    pub fn new(budget: Arc<Budget>, ghost: UserId) -> Self {
        Self { budget, ghost, held: Arc::default() }
    }

    /// For a call that is alone in its process.
    pub fn unshared(ghost: UserId) -> Self {
        Self::new(Arc::default(), ghost)
    }

    /// Waits until the turn may hold a large payload, of `bytes` if that is known.
    pub async fn cover(&self, bytes: Option<usize>) {
        if lock(&self.held).is_none() {
            let reserved = self.budget.reserve(&self.ghost, bytes.unwrap_or(UNKNOWN_BYTES)).await;
            *lock(&self.held) = reserved;
        }
    }

    pub fn release(&self) {
        *lock(&self.held) = None;
    }
}

/// Runs `work` on another thread if its input is large, so that pushes and other jobs do not wait for it.
pub async fn off_thread_if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= SMALL_BYTES {
        return work();
    }
    spawn_blocking(work).await.unwrap_or_else(|failed| resume_unwind(Box::new(failed)))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_agent_that_holds_its_share_stops_neither_others_nor_what_is_small() {
        let (budget, [stalled, other]) = (Budget::default(), ["@a:x", "@b:x"].map(|ghost| ghost.parse().unwrap()));
        let held = budget.reserve(&stalled, usize::MAX).await;
        assert!(budget.reserve(&stalled, SMALL_BYTES + 1).now_or_never().is_none());
        assert!(budget.reserve(&stalled, SMALL_BYTES).now_or_never().is_some());
        assert!(budget.reserve(&other, 16 << 20).now_or_never().is_some());
        drop(held);
        assert!(budget.reserve(&stalled, BYTES_PER_AGENT).now_or_never().is_some());
    }
}
