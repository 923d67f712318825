//! Logs dropped items as periodic totals.

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::{info, warn};

const REPORT_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct DropReporter {
    reported_totals: BTreeMap<&'static str, u64>,
    next_report_at: Duration,
}

impl DropReporter {
    pub fn is_due(&self, now: Duration) -> bool {
        self.next_report_at <= now
    }

    /// Logs the increase of each of `totals` since the last call, if any has increased.
    pub fn log_totals(&mut self, now: Duration, totals: BTreeMap<&'static str, u64>) {
        let compute_increase = |reason: &str| {
            let get_count = |counts: &BTreeMap<_, u64>| counts.get(reason).copied().unwrap_or(0);
            get_count(&totals) - get_count(&self.reported_totals)
        };
        let increased = totals.keys().filter(|reason| compute_increase(reason) > 0);
        let entries = increased.map(|reason| format!("{reason}={}", compute_increase(reason)));
        let counts = Vec::from_iter(entries).join(" ");
        if !counts.is_empty() {
            info!(event = "tally", counts, "dropped since the last report: {counts}");
        }
        if let frames @ 1.. = compute_increase("evicted_frames") {
            warn!(
                event = "outbox_full",
                frames,
                "dropped {frames} unacknowledged frames; restore the link, or raise \
                 `storage.megabytes`"
            );
        }
        (self.reported_totals, self.next_report_at) = (totals, now + REPORT_INTERVAL);
    }
}
