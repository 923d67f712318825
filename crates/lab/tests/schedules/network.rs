//! Messages in flight, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, PartialEq)]
pub enum NetworkMode {
    /// Every message arrives immediately.
    Reliable,
    /// Every message arrives well within the grace period, in any order.
    Jitter,
    /// Messages are dropped, duplicated and delayed, and nodes restart.
    Faulty,
}

/// The direction of a message, and the index of its device.
#[derive(Clone, Copy)]
pub enum Route {
    Uplink(usize),
    Downlink(usize),
}

pub struct Network {
    pub mode: NetworkMode,
    /// Ordered by arrival time, and then by send order.
    in_flight: BTreeMap<(Duration, u64), (Route, Bytes)>,
    sent_count: u64,
    rng: Xoshiro256PlusPlus,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let rng = Xoshiro256PlusPlus::seed_from_u64(!seed);
        Network { mode: NetworkMode::Reliable, in_flight: BTreeMap::new(), sent_count: 0, rng }
    }

    pub fn send_message(&mut self, now: Duration, route: Route, message: Bytes) {
        let (copy_count, max_delay_ms) = match (self.mode, self.rng.random_range(0..100)) {
            (NetworkMode::Reliable, _) => (1, 0),
            (NetworkMode::Faulty, 0..10) => (0, 0),
            (NetworkMode::Faulty, 10..20) => (2, 400),
            (NetworkMode::Faulty, 20..25) => (2, 20_000),
            _ => (1, 100),
        };
        for _ in 0..copy_count {
            let arrival = now + Duration::from_millis(self.rng.random_range(0..=max_delay_ms));
            self.in_flight.insert((arrival, self.sent_count), (route, message.clone()));
            self.sent_count += 1;
        }
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|(&(arrival, _), _)| arrival)
    }

    pub fn receive_message(&mut self, now: Duration) -> Option<(Route, Bytes)> {
        Some(self.in_flight.first_entry().filter(|next| next.key().0 <= now)?.remove())
    }
}
