//! How a commit wakes the workers that it made work for. Nothing polls.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::Queue;
use crate::model::{RoomId, Timestamp};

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
    pub controls: bool,
}

impl Wakes {
    pub fn everything(rooms: Vec<RoomId>) -> Self {
        Self {
            queues: Queue::ALL.map(|queue| (queue, Timestamp(0))).into(),
            rooms: HashSet::from_iter(rooms),
            audit: true,
            scrub: true,
            controls: true,
        }
    }

    pub fn concerns_others(&self) -> bool {
        !self.queues.is_empty() || self.audit || self.controls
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
    /// Some job has a new control. Every worker that waits on an agent listens.
    pub controls: watch::Sender<()>,
}

impl Signals {
    /// Waits for new work in `queue`, and returns when it is due.
    pub async fn queue(&self, queue: Queue) -> Option<Timestamp> {
        let (signal, due_at) = &self.queues[queue as usize];
        signal.notified().await;
        due_at.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Waits for the rooms in which an envelope has become due.
    pub async fn rooms(&self) -> HashSet<RoomId> {
        self.any_room.notified().await;
        std::mem::take(&mut self.rooms.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn raise(&self, wakes: Wakes) {
        if wakes.controls {
            self.controls.send_replace(());
        }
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
