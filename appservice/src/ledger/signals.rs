//! How a commit wakes the workers that it made work for. Nothing polls.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use tokio::sync::{Notify, watch};

use super::Queue;
use crate::model::RoomId;

/// What one commit will wake.
#[derive(Default)]
pub struct Wakes {
    queues: Vec<Queue>,
    pub rooms: HashSet<RoomId>,
    pub audit: bool,
    pub scrub: bool,
    pub controls: bool,
}

impl Wakes {
    pub fn queue(&mut self, queue: Queue) {
        if !self.queues.contains(&queue) {
            self.queues.push(queue);
        }
    }
}

/// Each has one listener, and keeps a wake that comes while it is busy.
#[derive(Default)]
pub struct Signals {
    queues: [Notify; Queue::ALL.len()],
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
    pub fn queue(&self, queue: Queue) -> &Notify {
        &self.queues[queue as usize]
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
        let others = others.into_iter().filter_map(|(is_woken, signal)| is_woken.then_some(signal));
        wakes.queues.into_iter().map(|queue| self.queue(queue)).chain(others).for_each(Notify::notify_one);
    }
}
