//! How a commit wakes the workers that it made work for.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::Queue;
use crate::model::{RoomId, Timestamp};

/// An announcement to the other replicas must stay under 8,000 bytes.
const MAX_NAMED_JOBS: usize = 256;

/// The jobs that have a new control.
#[derive(Serialize, Deserialize)]
pub enum Nudged {
    These(HashSet<i64>),
    /// Any may have.
    All,
}

impl Default for Nudged {
    fn default() -> Self {
        Self::These(HashSet::new())
    }
}

impl Nudged {
    pub fn includes(&self, id: i64) -> bool {
        !matches!(self, Self::These(ids) if !ids.contains(&id))
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::These(ids) if ids.is_empty())
    }

    fn add(&mut self, more: Self) {
        match (&mut *self, more) {
            (Self::These(ids), Self::These(more)) if ids.len() + more.len() <= MAX_NAMED_JOBS => ids.extend(more),
            _ => *self = Self::All,
        }
    }
}

/// What one commit will wake.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wakes {
    /// Each with the moment from which it has work.
    queues: Vec<(Queue, Timestamp)>,
    /// Not told to other replicas: the one that took an envelope in has its ciphertext.
    #[serde(skip)]
    pub rooms: HashSet<RoomId>,
    pub audit: bool,
    pub scrub: bool,
    nudged: Nudged,
}

impl Wakes {
    pub fn everything(rooms: Vec<RoomId>) -> Self {
        Self {
            queues: Queue::ALL.map(|queue| (queue, Timestamp(0))).into(),
            rooms: HashSet::from_iter(rooms),
            audit: true,
            scrub: true,
            nudged: Nudged::All,
        }
    }

    pub fn rooms_and_audit(rooms: Vec<RoomId>) -> Self {
        Self { rooms: HashSet::from_iter(rooms), audit: true, ..Self::default() }
    }

    pub fn concerns_others(&self) -> bool {
        !self.queues.is_empty() || self.audit
    }

    pub fn nudge(&mut self, job: i64) {
        self.nudged.add(Nudged::These([job].into()));
        self.queue(Queue::Jobs);
    }

    pub fn queue(&mut self, queue: Queue) {
        self.queue_at(queue, Timestamp(0));
    }

    pub fn queue_at(&mut self, queue: Queue, due_at: Timestamp) {
        match self.queues.iter_mut().find(|(woken, _)| *woken == queue) {
            Some((_, earliest)) => *earliest = due_at.min(*earliest),
            None => self.queues.push((queue, due_at)),
        }
    }
}

/// Each has one listener, and keeps a wake that comes while it is busy.
#[derive(Default)]
pub struct Signals {
    queues: [(Notify, Mutex<Option<Timestamp>>); Queue::ALL.len()],
    rooms: Mutex<HashSet<RoomId>>,
    any_room: Notify,
    /// An audit record waits.
    pub audit: Notify,
    /// Content was cleared.
    pub scrub: Notify,
    nudged: Mutex<Nudged>,
}

impl Signals {
    /// Waits for new work in `queue`, and returns when it is due and which rows have been nudged.
    pub async fn queue(&self, queue: Queue) -> (Option<Timestamp>, Nudged) {
        let (signal, due_at) = &self.queues[queue as usize];
        signal.notified().await;
        let mut nudged = self.nudged.lock().unwrap_or_else(PoisonError::into_inner);
        let nudged = if queue == Queue::Jobs { std::mem::take(&mut *nudged) } else { Nudged::default() };
        (due_at.lock().unwrap_or_else(PoisonError::into_inner).take(), nudged)
    }

    /// Waits for the rooms in which an envelope has become due.
    pub async fn rooms(&self) -> HashSet<RoomId> {
        self.any_room.notified().await;
        std::mem::take(&mut self.rooms.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn raise(&self, wakes: Wakes) {
        self.nudged.lock().unwrap_or_else(PoisonError::into_inner).add(wakes.nudged);
        let others =
            [(!wakes.rooms.is_empty(), &self.any_room), (wakes.audit, &self.audit), (wakes.scrub, &self.scrub)];
        self.rooms.lock().unwrap_or_else(PoisonError::into_inner).extend(wakes.rooms);
        others.into_iter().filter(|(is_woken, _)| *is_woken).for_each(|(_, signal)| signal.notify_one());
        for (queue, due_at) in wakes.queues {
            let (signal, earliest) = &self.queues[queue as usize];
            let mut earliest = earliest.lock().unwrap_or_else(PoisonError::into_inner);
            *earliest = Some(earliest.map_or(due_at, |earliest| earliest.min(due_at)));
            signal.notify_one();
        }
    }
}
