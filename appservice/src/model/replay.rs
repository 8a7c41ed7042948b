//! Which message indexes of one Megolm session have been opened.

use serde::{Deserialize, Serialize};

/// Past this the oldest gap closes, which refuses rather than replays. Real sessions have one range.
const MAX_RANGES: usize = 256;

/// Sorted, inclusive ranges that do not touch.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SeenIndexes(Vec<(u32, u32)>);

impl SeenIndexes {
    /// Returns whether `index` is new.
    pub fn record(&mut self, index: u32) -> bool {
        let place = self.0.partition_point(|(_, last)| *last < index);
        if self.0.get(place).is_some_and(|(first, _)| *first <= index) {
            return false;
        }
        self.0.insert(place, (index, index));
        let mut may_close_gap = self.0.len() > MAX_RANGES;
        self.0.dedup_by(|next, previous| {
            let merges = std::mem::take(&mut may_close_gap) || previous.1 + 1 == next.0;
            if merges {
                previous.1 = next.1;
            }
            merges
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_is_new_once_in_any_order_and_neighbours_compact() {
        let mut seen = SeenIndexes::default();
        let fresh = [2, 0, 2, u32::MAX, 1, 0, 3, u32::MAX].map(|index| seen.record(index));
        assert_eq!(fresh, [true, true, false, true, true, false, true, false]);
        assert_eq!(seen.0, [(0, 3), (u32::MAX, u32::MAX)]);
    }

    #[test]
    fn a_sparse_session_stays_small_and_forgets_nothing() {
        let mut seen = SeenIndexes::default();
        assert!((0..5_000).all(|n| seen.record(n * 2)));
        assert_eq!(seen.0.len(), MAX_RANGES);
        assert!((0..5_000).all(|n| !seen.record(n * 2)));
    }
}
