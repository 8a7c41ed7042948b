//! The two capacity bounds and the rate limits, decided inside the commit that they govern.

use std::collections::HashMap;

use super::{Result, commit::Commit};
use crate::model::{RoomId, Timestamp, limits::Rate};

/// Live envelopes and jobs: counted once in a commit, then kept up to date through it.
#[derive(Default)]
pub struct Usage {
    global: Option<i64>,
    rooms: HashMap<RoomId, i64>,
}

impl Usage {
    pub fn change(&mut self, room: &RoomId, slots: i64) {
        for counted in self.global.iter_mut().chain(self.rooms.get_mut(room)) {
            *counted += slots;
        }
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
        let (in_room, global) = match (self.usage.rooms.get(room), self.usage.global) {
            (Some(in_room), Some(global)) => (*in_room, global),
            _ => {
                self.one(sql!(
                    "SELECT (SELECT COUNT(*) FROM bridge_encrypted_intake WHERE terminal_reason IS NULL AND room_id = $1)
                          + (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL AND room_id = $1),
                            CASE WHEN $2 >= 0 THEN $2 ELSE
                            (SELECT COUNT(*) FROM bridge_encrypted_intake WHERE terminal_reason IS NULL)
                          + (SELECT COUNT(*) FROM bridge_delegations WHERE ended_at IS NULL) END",
                    room,
                    self.usage.global.unwrap_or(-1),
                ))
                .await?
            }
        };
        self.usage.rooms.insert(room.clone(), in_room);
        self.usage.global = Some(global);
        let limits = &self.rules.limits;
        let room_is_full = (in_room >= limits.room_capacity.into()).then_some(Full::Room);
        Ok(room_is_full.or((global >= limits.global_capacity.into()).then_some(Full::Global)))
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
