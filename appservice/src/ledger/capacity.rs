//! The two capacity bounds, the budgets and the rate limits, decided inside the commit that they govern.

use std::collections::HashMap;

use super::{Result, commit::Commit};
use crate::model::{RoomId, Timestamp, UserId, limits::Rate};

/// Live envelopes and jobs: counted once in a commit, then kept up to date through it.
#[derive(Default)]
pub struct Usage {
    /// As the commit found it.
    global: Option<i64>,
    pub(super) change: i64,
    rooms: HashMap<RoomId, i64>,
}

impl Usage {
    pub fn change(&mut self, room: &RoomId, slots: i64) {
        self.change += slots;
        self.rooms.get_mut(room).into_iter().for_each(|counted| *counted += slots);
    }
}

#[derive(Clone, Copy)]
pub enum Full {
    Room,
    Global,
}

pub struct Bucket {
    pub name: String,
    pub rate: Rate,
}

impl Commit<'_> {
    /// Which bound leaves no slot for one more envelope or job in `room`.
    pub async fn full(&mut self, room: &RoomId) -> Result<Option<Full>> {
        Ok(match self.free_slots(room).await? {
            (0, _) => Some(Full::Room),
            (_, 0) => Some(Full::Global),
            _ => None,
        })
    }

    /// Under the room's bound, and under the global one.
    pub async fn free_slots(&mut self, room: &RoomId) -> Result<(usize, usize)> {
        let (in_room, global) = match (self.usage.rooms.get(room), self.usage.global) {
            (Some(in_room), Some(global)) => (*in_room, global),
            _ => {
                self.one(sql!(
                    "SELECT (SELECT COUNT(*) FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1)
                          + (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND room_id = $1),
                            used_slots FROM bridge_ledger",
                    room,
                ))
                .await?
            }
        };
        self.usage.rooms.insert(room.clone(), in_room);
        self.usage.global = Some(global);
        let limits = &self.rules.limits;
        let free = |capacity, used| usize::try_from(i64::from(capacity) - used).unwrap_or_default();
        Ok((free(limits.room_capacity, in_room), free(limits.global_capacity, global + self.usage.change)))
    }

    pub async fn used_today(&mut self, room: &RoomId, ghost: &UserId) -> Result<i64> {
        let used = "SELECT used FROM bridge_budgets WHERE room_id = $1 AND ghost_mxid = $2 AND day = $3";
        Ok(self.optional(sql!(used, room, ghost, self.now.day())).await?.map_or(0, |(used,)| used))
    }

    pub async fn use_today(&mut self, room: &RoomId, ghost: &UserId) -> Result<()> {
        let count = "INSERT INTO bridge_budgets VALUES ($1, $2, $3, 1) ON CONFLICT (room_id, ghost_mxid, day)
            DO UPDATE SET used = bridge_budgets.used + 1";
        self.run(sql!(count, room, ghost, self.now.day())).await.map(drop)
    }

    /// Takes one use from every bucket, or from none. Returns the place of the first that is empty.
    pub async fn spend(&mut self, buckets: &[Bucket], happened: Timestamp) -> Result<Option<usize>> {
        let mut spent = Vec::new();
        for (place, Bucket { name, rate }) in buckets.iter().enumerate() {
            let stored = self.optional(sql!("SELECT full_at FROM bridge_rate_limits WHERE bucket = $1", name)).await?;
            let (full_at,) = stored.unwrap_or((0,));
            let Some(full_at) = rate.spend(full_at, happened, self.now) else { return Ok(Some(place)) };
            spent.push((name, full_at));
        }
        for (name, full_at) in spent {
            self.run(sql!(
                "INSERT INTO bridge_rate_limits VALUES ($1, $2) ON CONFLICT (bucket) DO UPDATE SET full_at = $2",
                name,
                full_at,
            ))
            .await?;
        }
        Ok(None)
    }
}
