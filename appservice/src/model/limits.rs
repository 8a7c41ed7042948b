//! The bounds that an operator can set.

use std::{collections::BTreeMap, time::Duration};

use super::Timestamp;

#[derive(Clone, Debug)]
pub struct Limits {
    pub key_wait: Duration,
    pub max_prompt_age: Duration,
    pub retention: Duration,
    pub room_capacity: u32,
    pub global_capacity: u32,
    pub sender_rate: Rate,
    pub room_rate: Rate,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            key_wait: Duration::from_mins(30),
            max_prompt_age: Duration::from_hours(1),
            retention: Duration::from_hours(48),
            room_capacity: 1_024,
            global_capacity: 65_536,
            sender_rate: Rate { per_minute: 20, burst: 10 },
            room_rate: Rate { per_minute: 60, burst: 30 },
        }
    }
}

impl Limits {
    /// How many keyless envelopes one sender may have waiting in one room.
    pub fn keyless_share(&self) -> u32 {
        (self.room_capacity / 4).max(1)
    }
}

/// How a long task shows itself in the room.
#[derive(Clone, Debug)]
pub struct Conduct {
    pub notify_after: Duration,
    pub pin_placeholders: bool,
    pub outage_notice_after: Option<Duration>,
}

impl Default for Conduct {
    fn default() -> Self {
        Self { notify_after: Duration::from_mins(1), pin_placeholders: false, outage_notice_after: None }
    }
}

/// The least time between two edits of a placeholder, which grows as the task runs.
pub fn edit_interval(running_for: Duration) -> Duration {
    (running_for / 10).clamp(Duration::from_secs(1), Duration::from_mins(5))
}

/// A token bucket, whose whole state is the microsecond at which it will be full again.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub per_minute: u32,
    pub burst: u32,
}

impl Rate {
    /// The bucket's state after one more use, or `None` if it is empty at `now`.
    ///
    /// The use is charged at `happened`, so that a backlog of well-paced mentions is no burst.
    pub fn spend(self, full_at: i64, happened: Timestamp, now: Timestamp) -> Option<i64> {
        let micros = |moment: Timestamp| moment.0.saturating_mul(1_000);
        let cost = self.cost();
        let has_room = full_at.saturating_sub(micros(now)) <= cost * i64::from(self.burst - 1);
        has_room.then(|| full_at.max(micros(happened.min(now))).saturating_add(cost))
    }

    /// The microseconds that one use takes to come back.
    fn cost(self) -> i64 {
        60_000_000 / i64::from(self.per_minute)
    }
}

pub struct Bucket {
    pub name: String,
    pub rate: Rate,
}

/// The buckets that one transaction has read, and what it has taken from each. One that was never stored is full.
#[derive(Default)]
pub struct Buckets(BTreeMap<String, Level>);

#[derive(Clone, Copy, Default)]
pub struct Level {
    pub full_at: i64,
    pub spent: i64,
}

impl Buckets {
    /// What this transaction has spent is not stored yet, so its own levels win.
    pub fn learn(&mut self, stored: Vec<(String, i64)>) {
        for (name, full_at) in stored {
            self.0.entry(name).or_insert(Level { full_at, spent: 0 });
        }
    }

    /// Takes one use from every bucket, or from none. The error is the place of the first that is empty.
    pub fn spend(&mut self, buckets: &[Bucket], happened: Timestamp, now: Timestamp) -> Result<(), usize> {
        let mut levels = Vec::new();
        for (place, Bucket { name, rate }) in buckets.iter().enumerate() {
            let level = self.0.get(name).copied().unwrap_or_default();
            let full_at = rate.spend(level.full_at, happened, now).ok_or(place)?;
            levels.push((name.clone(), Level { full_at, spent: level.spent + rate.cost() }));
        }
        self.0.extend(levels);
        Ok(())
    }

    /// In order of their names.
    pub fn into_spent(self) -> impl Iterator<Item = (String, Level)> {
        self.0.into_iter().filter(|(_, level)| level.spent > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(uses: impl IntoIterator<Item = (i64, i64)>) -> usize {
        let (rate, mut full_at) = (Rate { per_minute: 20, burst: 10 }, 0);
        let spend = |&(happened, now): &(i64, i64)| {
            rate.spend(full_at, Timestamp(happened), Timestamp(now)).map(|after| full_at = after).is_some()
        };
        uses.into_iter().filter(spend).count()
    }

    #[test]
    fn a_burst_is_cut_off_and_the_bucket_refills_at_its_rate() {
        assert_eq!(admitted([(1_000_000, 1_000_000); 50]), 10);
        assert_eq!(admitted([(1_000_000, 1_000_000); 50].into_iter().chain([(1_006_000, 1_006_000); 50])), 12);
    }

    #[test]
    fn a_backlog_of_well_paced_mentions_is_no_burst() {
        assert_eq!(admitted((0..50).map(|n| (n * 10_000, 1_000_000))), 50);
    }
}
