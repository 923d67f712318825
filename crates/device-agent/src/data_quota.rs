//! Keeps a metered link within `link.budget`.
//!
//! It is a token bucket that refills at a constant rate and holds 5% of the limit. No window of the
//! limit's length therefore exceeds the limit, wherever the carrier's billing period starts.

use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use reticent_edge::ThrottleLevel;
use reticent_protocol::{MAX_PING_INTERVAL, MIN_PING_INTERVAL};
use reticent_service::mqtt::Meter;
use serde::{Deserialize, Serialize};
use tracing::info;

/// The bucket's capacity and its refill per period, as fractions of the limit. The remaining 1%
/// covers the bytes in flight when the agent disconnects.
const CAPACITY_FRACTION: f64 = 0.05;
const REFILL_FRACTION: f64 = 0.94;
/// The fill levels of the bucket that slices and reports require. Alarms may use the rest.
const MIN_FILL_FOR_SLICES: f64 = 0.6;
const MIN_FILL_FOR_REPORTS: f64 = 0.25;
/// Hysteresis, so that the device does not alternate between present and absent.
const MIN_FILL_TO_RESUME_REPORTS: f64 = 0.45;
/// With a smaller limit, the bucket cannot hold a TLS handshake and the first weights.
const MIN_LIMIT_BYTES: f64 = 200e3;
/// The size of one keep-alive exchange, and the fraction of the limit that keep-alives may use.
const PING_BYTES: f64 = 250.0;
const PING_FRACTION: f64 = 0.1;

/// A number of bytes per period, such as `20 MB/month`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct QuotaLimit {
    bytes: f64,
    period: Duration,
    text: String,
}

impl FromStr for QuotaLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let text = text.to_lowercase().replace(" per ", "/");
            let (size, period) = text.split_once('/')?;
            let hours = match period.trim() {
                "hour" => 1,
                "day" => 24,
                "month" => 31 * 24,
                _ => return None,
            };
            Some((size.trim().parse::<ByteSize>().ok()?.0 as f64, Duration::from_hours(hours)))
        };
        let Some((bytes, period)) = parse() else {
            return Err(format!(
                r#"expected kB, MB or GB per hour, day or month, such as "20 MB/month", got {text:?}"#
            ));
        };
        let keep_alive_bytes = PING_BYTES * period.div_duration_f64(MAX_PING_INTERVAL);
        if bytes < MIN_LIMIT_BYTES.max(2.0 * keep_alive_bytes) {
            return Err(format!(
                "expected at least 200 kB per hour or day, or 1.2 MB per month, got {text:?}; less \
                 cannot keep a connection open"
            ));
        }
        Ok(QuotaLimit { bytes, period, text: text.to_owned() })
    }
}

impl TryFrom<String> for QuotaLimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<QuotaLimit> for String {
    fn from(limit: QuotaLimit) -> String {
        limit.text
    }
}

impl QuotaLimit {
    /// Returns the interval at which pings use [`PING_FRACTION`] of the limit.
    pub fn compute_ping_interval(&self) -> Duration {
        let interval = self.period.mul_f64(PING_BYTES / (PING_FRACTION * self.bytes));
        Duration::from_secs(interval.as_secs()).clamp(MIN_PING_INTERVAL, MAX_PING_INTERVAL)
    }
}

/// The stored state of the bucket.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaUsage {
    /// The bucket's capacity minus its content, at `updated_at`.
    #[serde(rename = "owed")]
    deficit_bytes: f64,
    #[serde(rename = "at")]
    updated_at: Option<Duration>,
    #[serde(rename = "thrift")]
    throttle_level: ThrottleLevel,
    #[serde(rename = "used")]
    total_bytes: u64,
}

impl QuotaUsage {
    /// Prevents a refill for the time since the last update, which is unknown after a reboot.
    pub fn clear_update_time(&mut self) {
        self.updated_at = None;
    }

    fn record_bytes(&mut self, limit: &QuotaLimit, now: Duration, bytes: u64) {
        let elapsed = now.saturating_sub(self.updated_at.replace(now).unwrap_or(now));
        let refill = REFILL_FRACTION * limit.bytes * elapsed.div_duration_f64(limit.period);
        self.deficit_bytes = (self.deficit_bytes - refill).max(0.0) + bytes as f64;
        self.total_bytes += bytes;
        let min_fill_for_reports = match self.throttle_level {
            ThrottleLevel::Reports => MIN_FILL_TO_RESUME_REPORTS,
            _ => MIN_FILL_FOR_REPORTS,
        };
        self.throttle_level = match self.available_bytes(limit) / (CAPACITY_FRACTION * limit.bytes)
        {
            MIN_FILL_FOR_SLICES.. => ThrottleLevel::None,
            fill if fill >= min_fill_for_reports => ThrottleLevel::Slices,
            _ => ThrottleLevel::Reports,
        };
    }

    fn available_bytes(&self, limit: &QuotaLimit) -> f64 {
        CAPACITY_FRACTION * limit.bytes - self.deficit_bytes
    }
}

/// Applies a [`QuotaLimit`] to the bytes that a [`Meter`] counts.
pub struct DataQuota {
    limit: QuotaLimit,
    meter: Meter,
    usage: QuotaUsage,
    /// The meter's reading at the last update.
    metered_bytes: u64,
    /// The value of `usage.total_bytes` when a commit was last requested.
    committed_bytes: u64,
}

impl DataQuota {
    pub fn new(limit: QuotaLimit, usage: QuotaUsage) -> std::io::Result<Self> {
        let committed_bytes = usage.total_bytes;
        Ok(DataQuota { limit, meter: Meter::new()?, usage, metered_bytes: 0, committed_bytes })
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn usage(&self) -> &QuotaUsage {
        &self.usage
    }

    /// Updates the bucket and the meter's limit, and returns the throttle level to apply.
    pub fn update_usage(&mut self, now: Duration) -> ThrottleLevel {
        let reading = self.meter.used_bytes();
        let new_bytes = reading - std::mem::replace(&mut self.metered_bytes, reading);
        self.usage.record_bytes(&self.limit, now, new_bytes);
        self.meter.set_limit((reading as f64 + self.usage.available_bytes(&self.limit)) as u64);
        self.usage.throttle_level
    }

    pub fn log_usage(&self) {
        let (bytes, saved) =
            (self.usage.total_bytes, self.usage.available_bytes(&self.limit) as i64);
        let limit = &self.limit.text;
        info!(
            event = "metered",
            bytes,
            saved,
            "the link has used {bytes} bytes, and {saved} are available under {limit}"
        );
    }

    /// The latest time for the next update.
    pub fn poll_timeout(&self) -> Option<Duration> {
        Some(self.usage.updated_at? + self.limit.period / 500)
    }

    /// Returns whether more than 0.05% of the limit has been used since this last returned `true`.
    /// That bounds the usage that a crash can leave unrecorded.
    pub fn poll_commit(&mut self) -> bool {
        let uncommitted_bytes = self.usage.total_bytes - self.committed_bytes;
        let needs_commit = uncommitted_bytes as f64 > self.limit.bytes / 2_000.0;
        if needs_commit {
            self.committed_bytes = self.usage.total_bytes;
        }
        needs_commit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_accepts_common_spellings() {
        for text in ["5MB/day", "5 mb / Day", "5000 kB per day", "0.005 GB/day"] {
            let limit: QuotaLimit = text.parse().unwrap();
            assert_eq!((limit.bytes, limit.period), (5e6, Duration::from_hours(24)), "{text}");
        }
        assert_eq!("2 MiB/day".parse::<QuotaLimit>().unwrap().bytes, 2_097_152.0);
    }

    #[test]
    fn limit_rejects_malformed_and_small_values() {
        let malformed = ["5", "5 MB", "5 MB/week", "1,5 MB/day", "-5 MB/day", "inf MB/day"];
        for text in malformed.into_iter().chain(["10 kB/hour", "1 MB/month"]) {
            assert!(text.parse::<QuotaLimit>().unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn no_window_exceeds_limit_after_idle_period() {
        let limit: QuotaLimit = "1 MB/hour".parse().unwrap();
        let (mut usage, mut totals) = (QuotaUsage::default(), Vec::new());
        for second in 0..30_000 {
            let is_idle = (10_000..20_000).contains(&second);
            let is_sending = !is_idle && usage.throttle_level == ThrottleLevel::None;
            let bytes = if is_sending { 3_000 } else { 0 };
            usage.record_bytes(&limit, Duration::from_secs(second), bytes);
            totals.push(usage.total_bytes);
        }
        let windows = totals.iter().zip(&totals[3_600..]).map(|(start, end)| end - start);
        let max_bytes = windows.max().unwrap();
        assert!((950_000..=1_000_000).contains(&max_bytes), "{max_bytes}");
    }
}
