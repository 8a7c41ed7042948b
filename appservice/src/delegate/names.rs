//! The names that askers go by in their rooms, remembered so that a prompt need not cost a request for one.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use lru::LruCache;
use tokio::time::{Instant, timeout};

use crate::{
    homeserver::Homeserver,
    model::{Private, RoomId, UserId, job::Mention},
};

const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();
/// A change is usually pushed, but perhaps to another replica.
const REMEMBERED_FOR: Duration = Duration::from_mins(5);
const READ_TIMEOUT: Duration = Duration::from_secs(2);

type Names = LruCache<(RoomId, UserId), (Option<Private<String>>, Instant)>;

pub struct DisplayNames(Mutex<Names>);

impl Default for DisplayNames {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_REMEMBERED)))
    }
}

impl DisplayNames {
    /// `None` also if it cannot be read, since a name is not worth holding up a prompt.
    pub async fn of_asker(&self, mention: &Mention, homeserver: &Homeserver) -> Option<Private<String>> {
        let key = (mention.room_id.clone(), mention.sender_mxid.clone());
        if let Some((name, _)) = self.names().get(&key).filter(|(_, read_at)| read_at.elapsed() < REMEMBERED_FOR) {
            return name.clone();
        }
        let read = homeserver.room(&mention.room_id, &mention.ghost_mxid).display_name(&mention.sender_mxid);
        let name = timeout(READ_TIMEOUT, read).await.ok()?.ok()?;
        self.names().put(key, (name.clone(), Instant::now()));
        name
    }

    pub fn forget(&self, room: &RoomId, user: &UserId) {
        self.names().pop(&(room.clone(), user.clone()));
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
