//! Suppresses repeated log events, and later logs how many were suppressed.
//!
//! Events are counted by `event`, fleet, and `device` or `principal`. So each of many devices that
//! connect is logged, while one that reconnects continuously cannot fill the disk.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::fleet_span::read_fleet;

const WINDOW: Duration = Duration::from_secs(60);
const MAX_EVENTS_PER_WINDOW: u32 = 10;
/// Above this number of keys in a window, events are counted by `event` alone.
const MAX_KEYS: usize = 4096;

/// The layer that applies the limit. Debug and trace events are exempt.
pub struct RateLimitLayer;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for RateLimitLayer {
    fn event_enabled(&self, event: &Event<'_>, context: Context<'_, S>) -> bool {
        if *event.metadata().level() > Level::INFO {
            return true;
        }
        let mut key =
            EventKey { fleet: read_fleet(context.lookup_current()), ..EventKey::default() };
        event.record(&mut key);
        if key.event == "logs_held_back" {
            return true;
        }
        let mut counts = lock_counts();
        let is_report_scheduled = !counts.suppressed_counts.is_empty();
        let is_allowed = counts.try_count(key, Instant::now());
        if !is_allowed && !is_report_scheduled {
            // A thread, because an event may be logged outside any runtime, and a layer cannot log.
            thread::spawn(|| {
                thread::sleep(WINDOW);
                report_suppressed();
            });
        }
        is_allowed
    }
}

/// Logs, for each event name, how many events were suppressed since the last report.
pub fn report_suppressed() {
    let suppressed_counts = mem::take(&mut lock_counts().suppressed_counts);
    for (repeated, count) in suppressed_counts {
        tracing::warn!(
            event = "logs_held_back",
            repeated,
            count,
            "suppressed {count} repeats of the log event {repeated}"
        );
    }
}

fn lock_counts() -> MutexGuard<'static, EventCounts> {
    static COUNTS: LazyLock<Mutex<EventCounts>> = LazyLock::new(Mutex::default);
    COUNTS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default, PartialEq, Eq, Hash)]
struct EventKey {
    event: String,
    fleet: Option<String>,
    device: String,
}

impl Visit for EventKey {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "event" => self.event = format!("{value:?}"),
            "device" | "principal" => self.device = format!("{value:?}"),
            _ => {}
        }
    }
}

#[derive(Default)]
struct EventCounts {
    window_end: Option<Instant>,
    logged_counts: HashMap<EventKey, u32>,
    suppressed_counts: BTreeMap<String, u64>,
}

impl EventCounts {
    fn try_count(&mut self, mut key: EventKey, now: Instant) -> bool {
        if self.window_end.is_none_or(|end| now >= end) {
            self.window_end = Some(now + WINDOW);
            self.logged_counts.clear();
        }
        if self.logged_counts.len() >= MAX_KEYS {
            key = EventKey { event: key.event, ..EventKey::default() };
        }
        if self.logged_counts.get(&key) == Some(&MAX_EVENTS_PER_WINDOW) {
            *self.suppressed_counts.entry(key.event).or_default() += 1;
            return false;
        }
        *self.logged_counts.entry(key).or_default() += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_key(device: impl ToString) -> EventKey {
        EventKey { event: "lost".into(), fleet: None, device: device.to_string() }
    }

    #[test]
    fn repeats_are_suppressed_until_next_window() {
        let (mut counts, now) = (EventCounts::default(), Instant::now());
        assert_eq!((0..25).filter(|_| counts.try_count(build_key("porch"), now)).count(), 10);
        assert_eq!(counts.suppressed_counts["lost"], 15);
        assert!(counts.try_count(build_key("attic"), now));
        assert!(counts.try_count(build_key("porch"), now + WINDOW));
    }

    #[test]
    fn key_count_is_bounded() {
        let (mut counts, now) = (EventCounts::default(), Instant::now());
        for device in 0..2 * MAX_KEYS {
            counts.try_count(build_key(device), now);
        }
        assert_eq!(counts.logged_counts.len(), MAX_KEYS + 1);
    }
}
