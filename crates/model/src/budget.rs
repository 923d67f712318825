//! The token bucket behind every limit on the slices that are sent. One token pays for one slice.

/// A number of tokens. Its owner knows the rate and the capacity.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenBucket(pub f64);

impl TokenBucket {
    /// The rounds of refill that a budget saves. They bound a burst, and pay for late labels.
    const MAX_SAVED_ROUNDS: f64 = 5_000.0;

    /// Adds `count` tokens, up to `capacity`.
    pub fn refill(&mut self, count: f64, capacity: f64) {
        self.0 = (self.0 + count).min(capacity);
    }

    /// Adds the tokens that a budget of `rate` slices per round earns in `round_count` rounds.
    pub fn refill_budget(&mut self, rate: f32, round_count: u64) {
        let rate = f64::from(rate);
        self.refill(rate * round_count as f64, (rate * Self::MAX_SAVED_ROUNDS).max(1.0));
    }

    /// Consumes `count` tokens, if there are that many.
    pub fn try_consume(&mut self, count: f64) -> bool {
        let has_tokens = self.0 >= count;
        if has_tokens {
            self.0 -= count;
        }
        has_tokens
    }
}
