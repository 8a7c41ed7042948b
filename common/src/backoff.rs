//! Capped exponential delays.

use std::time::Duration;

/// Delays that double from `first` up to `longest`.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

impl Backoff {
    /// For a service that is usually back at once: the homeserver, the sidecar, the database.
    pub const RECONNECT: Self = Self::millis(100, 5_000);

    /// Both bounds are in milliseconds.
    pub const fn millis(first: u64, longest: u64) -> Self {
        Self { first: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    /// The delay when `earlier_tries` have already been followed by one.
    pub fn delay(self, earlier_tries: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(earlier_tries)).min(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_never_overflow() {
        let delays = [0, 1, 2, 3, u32::MAX].map(|tries| Backoff::millis(100, 500).delay(tries).as_millis());
        assert_eq!(delays, [100, 200, 400, 500, 500]);
    }
}
