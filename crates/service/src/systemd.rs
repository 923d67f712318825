//! Notifications to systemd, for units with `Type=notify`. Outside such a unit they do nothing.

use std::future::pending;

use sd_notify::NotifyState;
use tokio::time::{Interval, MissedTickBehavior, interval};

/// Reports that start-up is complete.
pub fn notify_ready() {
    notify(NotifyState::Ready);
}

/// Sets the line that `systemctl status` shows.
pub fn notify_status(line: &str) {
    notify(NotifyState::Status(&line.replace('\n', " ")));
}

/// Reports that a graceful shutdown has begun.
pub fn notify_stopping() {
    notify(NotifyState::Stopping);
}

/// Resets the watchdog timer, for code that blocks the main loop deliberately.
pub(crate) fn notify_watchdog() {
    notify(NotifyState::Watchdog);
}

/// The keep-alive timer for a unit with `WatchdogSec`.
#[derive(Debug)]
pub struct Watchdog(Option<Interval>);

impl Watchdog {
    /// Returns a timer whose period is half of the unit's watchdog timeout.
    pub fn from_environment() -> Self {
        let period = sd_notify::watchdog_enabled().map(|timeout| timeout / 2);
        Self(period.filter(|period| !period.is_zero()).map(|period| {
            let mut timer = interval(period);
            timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
            timer
        }))
    }

    /// Waits until a keep-alive is due and sends it. Never completes if the unit has no watchdog.
    /// Cancel-safe.
    ///
    /// Call this in an arm of the main loop's `select!`, so that systemd detects a stalled loop.
    pub async fn send_keepalive(&mut self) {
        let Some(timer) = &mut self.0 else { return pending().await };
        timer.tick().await;
        notify_watchdog();
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(
            event = "systemd_unreachable",
            %error,
            "cannot notify systemd: {error}; check that the unit allows AF_UNIX sockets"
        );
    }
}
