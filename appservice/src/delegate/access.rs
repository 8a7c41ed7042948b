//! Whether a ghost may speak in a room, and who its asker is there. Remembered, so that a prompt seldom costs a request.

use std::{
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use lru::LruCache;
use tokio::time::{Instant, timeout};

use crate::{
    homeserver::{self, Homeserver},
    model::{
        Private, RoomId, UserId,
        job::{JobEnd, Mention},
        room::RoomFacts,
    },
};

const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4_096).unwrap();
/// The backstop for a change whose push was lost.
const REMEMBERED_FOR: Duration = Duration::from_mins(5);
const READ_TIMEOUT: Duration = Duration::from_secs(2);

type Name = Option<Private<String>>;

/// Only those who may go on are remembered, each with the version of the room's members and their name.
type Allowed = LruCache<(RoomId, UserId), (String, Instant, Name)>;

pub struct Access(Mutex<Allowed>);

impl Default for Access {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_REMEMBERED)))
    }
}

impl Access {
    /// Returns the asker's display name. What cannot be read in time refuses nothing.
    pub async fn check(&self, mention: &Mention, facts: &RoomFacts, homeserver: &Homeserver) -> Result<Name, JobEnd> {
        let Mention { sender_mxid: asker, ghost_mxid: ghost, .. } = mention;
        let room = homeserver.room(&facts.id, ghost);
        let of_ghost = self.remembered(facts, ghost, async {
            let may_speak = room.power_levels().await?.may_speak(ghost, facts.encrypted_since.is_some());
            Ok(if may_speak { Ok(None) } else { Err(JobEnd::GhostMuted) })
        });
        let of_asker = self.remembered(facts, asker, async {
            let member = room.member(asker).await?;
            Ok(if member.was_removed { Err(JobEnd::AskerRemoved) } else { Ok(member.name) })
        });
        let (of_ghost, of_asker) = tokio::join!(of_ghost, of_asker);
        of_ghost.and(of_asker)
    }

    async fn remembered(
        &self,
        room: &RoomFacts,
        user: &UserId,
        read: impl Future<Output = homeserver::Result<Result<Name, JobEnd>>>,
    ) -> Result<Name, JobEnd> {
        let key = (room.id.clone(), user.clone());
        if let Some((version, read_at, name)) = self.allowed().get(&key)
            && *version == room.members_version
            && read_at.elapsed() < REMEMBERED_FOR
        {
            return Ok(name.clone());
        }
        let Ok(Ok(verdict)) = timeout(READ_TIMEOUT, read).await else { return Ok(None) };
        self.allowed().put(key, (room.members_version.clone(), Instant::now(), verdict.clone()?));
        verdict
    }

    fn allowed(&self) -> MutexGuard<'_, Allowed> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
