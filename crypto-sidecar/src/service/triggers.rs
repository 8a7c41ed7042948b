//! When each triggering event happened, by this process's clock.
//!
//! An age that has crossed the link dates its event a little late, and differently each time. A sync made for one
//! call would then look too early to the next, and be repeated.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use lru::LruCache;
use tokio::time::Instant;

use crate::ghost::ago;

/// Forgetting one costs at most a sync.
const MAX_TRIGGERS: NonZeroUsize = NonZeroUsize::new(1_024).unwrap();
const MAX_NAME_BYTES: usize = 512;

pub struct Triggers(Mutex<LruCache<String, Instant>>);

impl Triggers {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_TRIGGERS)))
    }

    pub fn date(&self, name: String, age_ms: u64) -> Instant {
        let moment = ago(Duration::from_millis(age_ms));
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return moment;
        }
        moment.min(*self.0.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(name, || moment))
    }
}
