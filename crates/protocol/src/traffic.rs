//! A model of the bytes between one device and the broker, from the sizes of their messages.
//!
//! *MQTT bytes* are those of PUBLISH packets at QoS 0. *Wire bytes* are those of IP packets: MQTT
//! bytes and pings, in TLS 1.3 records, in TCP segments with timestamps, and the acknowledgements
//! of those segments. They exclude the handshakes that open a connection, and retransmissions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::round::RoundTiming;

/// The bounds of an agent's ping interval. A carrier's NAT may drop a connection that is idle for
/// longer than the maximum.
pub const MIN_PING_INTERVAL: Duration = Duration::from_secs(30);
/// See [`MIN_PING_INTERVAL`].
pub const MAX_PING_INTERVAL: Duration = Duration::from_mins(20);

const MTU_BYTES: u64 = 1_500;
/// IPv4, TCP and the timestamp option. It is also the size of a TCP acknowledgement.
const SEGMENT_HEADER_BYTES: u64 = 20 + 20 + 12;
/// A receiver acknowledges every second segment, and the last one.
const SEGMENTS_PER_ACK: u64 = 2;
/// The header, content type and authentication tag of a record.
const RECORD_OVERHEAD_BYTES: u64 = 5 + 1 + 16;
const MAX_RECORD_BYTES: u64 = 16 << 10;
/// The size of a PINGREQ or PINGRESP in its record and segment.
const PING_WIRE_BYTES: u64 = 2 + RECORD_OVERHEAD_BYTES + SEGMENT_HEADER_BYTES;

impl RoundTiming {
    /// The time without an uplink after which an agent pings the broker. It exceeds the heartbeat
    /// up to [`MAX_PING_INTERVAL`], so heartbeats replace pings.
    pub fn ping_interval(&self) -> Duration {
        let round_count = self.heartbeat_rounds.saturating_add(self.frame_rounds);
        let interval = self.period.saturating_mul(round_count.saturating_add(round_count / 2));
        interval.clamp(MIN_PING_INTERVAL, MAX_PING_INTERVAL)
    }
}

/// The cumulative traffic of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    /// The MQTT bytes sent by the device.
    #[serde(rename = "uplink")]
    pub uplink: u64,
    /// The MQTT bytes received by the device.
    #[serde(rename = "downlink")]
    pub downlink: u64,
    /// The same traffic on the wire.
    #[serde(default)]
    pub wire: WireTraffic,
    #[serde(skip)]
    last_uplink_at: Option<Duration>,
}

/// The wire bytes and messages of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WireTraffic {
    /// The wire bytes sent by the device.
    pub uplink: u64,
    /// The wire bytes received by the device.
    pub downlink: u64,
    /// The messages, pings and ping responses in both directions.
    pub messages: u64,
    /// The rounds that these counts cover, in which the device was present.
    pub rounds: u64,
}

impl WireTraffic {
    /// The wire bytes in both directions.
    pub fn total_bytes(&self) -> u64 {
        self.uplink + self.downlink
    }

    /// Returns the traffic since the counts were `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            uplink: self.uplink - earlier.uplink,
            downlink: self.downlink - earlier.downlink,
            messages: self.messages - earlier.messages,
            rounds: self.rounds - earlier.rounds,
        }
    }
}

impl Traffic {
    /// Returns the traffic of MQTT bytes that were measured.
    pub fn from_mqtt_bytes(uplink: u64, downlink: u64) -> Self {
        Self { uplink, downlink, ..Self::default() }
    }

    /// The MQTT bytes of connecting without credentials, and subscribing to `topic`.
    pub fn from_handshake(client_id: &str, topic: &str) -> Self {
        let uplink = compute_packet_size(10 + 2 + client_id.len())
            + compute_packet_size(2 + 2 + topic.len() + 1);
        Self::from_mqtt_bytes(uplink, compute_packet_size(2) + compute_packet_size(3))
    }

    /// Adds a message from the device.
    pub fn record_uplink(&mut self, topic: &str, payload_bytes: usize) {
        let size = MessageSize::new(topic, payload_bytes);
        self.uplink += size.mqtt_bytes;
        self.wire.uplink += size.segment_bytes;
        self.wire.downlink += size.ack_bytes;
        self.wire.messages += 1;
    }

    /// Adds a message to the device.
    pub fn record_downlink(&mut self, topic: &str, payload_bytes: usize) {
        let size = MessageSize::new(topic, payload_bytes);
        self.downlink += size.mqtt_bytes;
        self.wire.downlink += size.segment_bytes;
        self.wire.uplink += size.ack_bytes;
        self.wire.messages += 1;
    }

    /// Adds the pings between the previous uplink and the one at `now`. After two heartbeats, the
    /// device is assumed to have been offline.
    pub fn record_pings(&mut self, timing: &RoundTiming, now: Duration) {
        let idle_time = now.saturating_sub(self.last_uplink_at.replace(now).unwrap_or(now));
        let max_idle_time = timing.period.saturating_mul(timing.heartbeat_rounds).saturating_mul(2);
        let ping_count =
            idle_time.min(max_idle_time).div_duration_f64(timing.ping_interval()) as u64;
        // The PINGRESP acknowledges the segment of the PINGREQ.
        self.wire.uplink += ping_count * (PING_WIRE_BYTES + SEGMENT_HEADER_BYTES);
        self.wire.downlink += ping_count * PING_WIRE_BYTES;
        self.wire.messages += 2 * ping_count;
    }
}

/// The size of one message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MessageSize {
    /// Its PUBLISH packet.
    pub mqtt_bytes: u64,
    /// The IP packets that carry it.
    segment_bytes: u64,
    /// The IP packets that acknowledge those, in the opposite direction.
    ack_bytes: u64,
}

impl MessageSize {
    /// Computes the size of a message with `payload_bytes` on `topic`.
    pub fn new(topic: &str, payload_bytes: usize) -> Self {
        let mqtt_bytes = compute_packet_size(2 + topic.len() + payload_bytes);
        let tls_bytes = mqtt_bytes + mqtt_bytes.div_ceil(MAX_RECORD_BYTES) * RECORD_OVERHEAD_BYTES;
        let segment_count = tls_bytes.div_ceil(MTU_BYTES - SEGMENT_HEADER_BYTES);
        Self {
            mqtt_bytes,
            segment_bytes: tls_bytes + segment_count * SEGMENT_HEADER_BYTES,
            ack_bytes: segment_count.div_ceil(SEGMENTS_PER_ACK) * SEGMENT_HEADER_BYTES,
        }
    }

    /// The wire bytes in both directions.
    pub fn wire_bytes(&self) -> u64 {
        self.segment_bytes + self.ack_bytes
    }
}

/// The size of an MQTT packet with `remaining` bytes after its fixed header.
fn compute_packet_size(remaining: usize) -> u64 {
    let length_bytes = remaining.max(1).ilog2() / 7 + 1;
    1 + u64::from(length_bytes) + remaining as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_size_includes_segments_records_and_acks() {
        let small = MessageSize::new("fleet/up/desk", 20);
        assert_eq!(small, MessageSize { mqtt_bytes: 37, segment_bytes: 111, ack_bytes: 52 });
        // Two records, in 12 segments.
        let large = MessageSize::new("t", 16_400);
        let segment_bytes = 16_407 + 2 * 22 + 12 * 52;
        assert_eq!(large, MessageSize { mqtt_bytes: 16_407, segment_bytes, ack_bytes: 6 * 52 });
    }

    #[test]
    fn pings_are_counted_only_if_heartbeat_exceeds_max_interval() {
        for (period_seconds, expected_ping_count) in [(1, 0), (15, 0), (50, 2)] {
            let period = Duration::from_secs(period_seconds);
            let timing = RoundTiming { period, frame_rounds: 4, heartbeat_rounds: 60 };
            let mut traffic = Traffic::default();
            traffic.record_pings(&timing, period * 1_000);
            traffic.record_pings(&timing, period * 1_064);
            assert_eq!(traffic.wire.messages, 2 * expected_ping_count, "{period:?}");
            assert_eq!(traffic.wire.total_bytes(), 204 * expected_ping_count, "{period:?}");
        }
    }
}
