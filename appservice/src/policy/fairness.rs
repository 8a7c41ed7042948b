//! Shares a stage's workers, so that nothing which hangs can take them all.
//!
//! A group of work may take one more worker only while it has fewer than some multiple of those that are free. So a
//! group that hangs stops with workers to spare, and a group that has none always gets one that is free.

use std::collections::HashMap;

use serde::Deserialize;

/// The multiples. Of 64 workers, one agent gets 48 at most, and 43 of those for one room.
const AGENT_IN_ROOM: usize = 2;
const AGENT: usize = 3;
const ROOM: usize = 4;
const SEALED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Ordinary,
    /// It needs the sidecar.
    Sealed,
    /// It has workers of its own, beyond the others.
    Cancel,
}

/// Whose work a row is.
#[derive(Clone, Debug)]
pub struct Share {
    pub ghost: String,
    pub room: String,
    pub class: Class,
}

impl Share {
    /// For the same row once its cancel has been dealt with.
    pub fn without_priority(self) -> Self {
        Self { class: if self.class == Class::Cancel { Class::Ordinary } else { self.class }, ..self }
    }

    /// Named as the ledger's claim names them.
    fn groups(&self) -> Vec<(String, usize)> {
        let Self { ghost, room, class } = self;
        let mut groups = vec![(format!("{ghost} {room}"), AGENT_IN_ROOM), (ghost.clone(), AGENT), (room.clone(), ROOM)];
        groups.extend((*class == Class::Sealed).then(|| ("sealed".into(), SEALED)));
        groups
    }
}

#[derive(Clone)]
pub struct Workers {
    free: usize,
    free_for_cancels: usize,
    /// How many each group has, and its multiple.
    busy: HashMap<String, (usize, usize)>,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self { free: count, free_for_cancels: count.div_ceil(4), busy: HashMap::new() }
    }

    /// Returns whether the work may start.
    pub fn take(&mut self, share: &Share) -> bool {
        if share.class == Class::Cancel {
            return self.free_for_cancels.checked_sub(1).map(|left| self.free_for_cancels = left).is_some();
        }
        let groups = share.groups();
        let may_start = groups
            .iter()
            .all(|(group, multiple)| self.busy.get(group).map_or(0, |(count, _)| *count) < multiple * self.free);
        if may_start {
            self.free -= 1;
            groups.into_iter().for_each(|(group, multiple)| self.busy.entry(group).or_insert((0, multiple)).0 += 1);
        }
        may_start
    }

    pub fn give_back(&mut self, share: &Share) {
        if share.class == Class::Cancel {
            self.free_for_cancels += 1;
            return;
        }
        self.free += 1;
        for (group, _) in share.groups() {
            self.busy.entry(group).and_modify(|(count, _)| *count -= 1);
        }
        self.busy.retain(|_, (count, _)| *count > 0);
    }

    pub fn free(&self) -> usize {
        self.free + self.free_for_cancels
    }

    /// The classes and groups that may start nothing now.
    pub fn saturated(&self) -> Vec<&str> {
        let mut saturated = match self.free {
            0 => vec!["ordinary", "sealed"],
            free => {
                let full = self.busy.iter().filter(|(_, (count, multiple))| *count >= multiple * free);
                full.map(|(group, _)| &**group).collect()
            }
        };
        saturated.extend((self.free_for_cancels == 0).then_some("cancel"));
        saturated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(ghost: usize, room: usize, class: Class) -> Share {
        Share { ghost: format!("@{ghost}"), room: format!("!{room}"), class }
    }

    #[test]
    fn whatever_hangs_leaves_a_worker_for_other_work() {
        type Hanging = fn(usize) -> Share;
        let cases: [(Hanging, usize, Share); 5] = [
            (|_| share(0, 0, Class::Ordinary), 43, share(0, 1, Class::Ordinary)),
            (|_| share(0, 0, Class::Ordinary), 43, share(1, 0, Class::Ordinary)),
            (|n| share(0, n, Class::Ordinary), 48, share(1, 0, Class::Ordinary)),
            (|n| share(n, 0, Class::Ordinary), 52, share(0, 1, Class::Ordinary)),
            (|n| share(n, n, Class::Sealed), 55, share(0, 1, Class::Ordinary)),
        ];
        for (hanging, most, other) in cases {
            let mut workers = Workers::new(64);
            assert_eq!((0..1_000).filter(|n| workers.take(&hanging(*n))).count(), most);
            assert!(!workers.saturated().is_empty() && workers.take(&other));
        }
    }

    #[test]
    fn one_worker_is_used_and_a_cancel_needs_none_of_the_others() {
        let (mut workers, call) = (Workers::new(1), share(0, 0, Class::Ordinary));
        assert!(workers.take(&call) && !workers.take(&share(1, 1, Class::Ordinary)));
        assert!(workers.take(&share(0, 0, Class::Cancel)));
        workers.give_back(&call);
        assert!(workers.take(&call));
    }
}
