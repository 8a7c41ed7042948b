//! Pushed ciphertext, held in bounded memory for an envelope's first attempt and never stored.

use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use crate::model::{EventId, Private};

/// Past this the oldest is forgotten, and fetched again from the homeserver.
const MAX_BYTES: usize = 32 << 20;

pub struct Ciphertexts(Mutex<(LruCache<EventId, Private<String>>, usize)>);

impl Default for Ciphertexts {
    fn default() -> Self {
        Self(Mutex::new((LruCache::unbounded(), 0)))
    }
}

impl Ciphertexts {
    pub fn hold(&self, event: &EventId, json: &Private<String>) {
        self.forget(event);
        let (held, bytes) = &mut *self.lock();
        *bytes += json.0.len();
        held.put(event.clone(), json.clone());
        while *bytes > MAX_BYTES
            && let Some((_, oldest)) = held.pop_lru()
        {
            *bytes -= oldest.0.len();
        }
    }

    pub fn get(&self, event: &EventId) -> Option<Private<String>> {
        self.lock().0.peek(event).cloned()
    }

    pub fn forget(&self, event: &EventId) {
        let (held, bytes) = &mut *self.lock();
        *bytes -= held.pop(event).map_or(0, |json| json.0.len());
    }

    fn lock(&self) -> MutexGuard<'_, (LruCache<EventId, Private<String>>, usize)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
