//! The QoS 1 messages that a subscriber has been sent and has not yet acknowledged.

use std::collections::HashMap;

/// A PINGRESP is queued behind the in-flight messages. At 200 kbps, these take about five seconds.
pub const MAX_INFLIGHT_BYTES: usize = 128 << 10;

pub struct InflightWindow {
    /// Keyed by packet id.
    sizes: HashMap<u16, usize>,
    total_bytes: usize,
    /// The client's Receive Maximum. It also guarantees that a packet id is free.
    max_messages: u16,
    next_packet_id: u16,
}

impl InflightWindow {
    pub fn new(max_messages: u16) -> Self {
        Self { sizes: HashMap::new(), total_bytes: 0, max_messages, next_packet_id: 1 }
    }

    pub fn is_open(&self) -> bool {
        self.total_bytes < MAX_INFLIGHT_BYTES && self.len() < self.max_messages.into()
    }

    /// Adds a message of `size` bytes, and returns an unused packet id for it.
    pub fn insert(&mut self, size: usize) -> u16 {
        while self.next_packet_id == 0 || self.sizes.contains_key(&self.next_packet_id) {
            self.next_packet_id = self.next_packet_id.wrapping_add(1);
        }
        let packet_id = self.next_packet_id;
        self.next_packet_id = packet_id.wrapping_add(1);
        self.sizes.insert(packet_id, size);
        self.total_bytes += size;
        packet_id
    }

    /// Returns whether `packet_id` was in flight. Messages may be removed in any order.
    pub fn remove(&mut self, packet_id: u16) -> bool {
        self.sizes.remove(&packet_id).map(|size| self.total_bytes -= size).is_some()
    }

    pub fn len(&self) -> usize {
        self.sizes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packet_ids_skip_zero_and_inflight_ids() {
        let mut window = InflightWindow::new(u16::MAX);
        let unacknowledged_id = window.insert(10);
        for _ in 0..70_000 {
            let packet_id = window.insert(10);
            assert!(packet_id != 0 && packet_id != unacknowledged_id && window.remove(packet_id));
        }
        assert_eq!((window.len(), window.total_bytes), (1, 10));
    }
}
