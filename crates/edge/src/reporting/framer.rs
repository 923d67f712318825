//! Accumulates rounds into fixed frames, and determines when the report of one is redundant.

use reticent_model::{OutputSpec, verdict};
use reticent_protocol::{Round, RoundTiming, Verdict};

use crate::snapshot::v1::{ReportRecord, ReporterRecord};

/// The verdicts of consecutive rounds, and the rounds whose slices are sent with them.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub last_round: Round,
    /// One entry per round, ending at `last_round`.
    pub verdicts: Vec<Option<Verdict>>,
    pub selected_rounds: Vec<Round>,
}

impl Report {
    /// A report with no verdicts for the frame that contains `round`.
    fn new(timing: &RoundTiming, round: Round) -> Self {
        Report {
            last_round: Round(timing.frame_of(round).end.0 - 1),
            verdicts: vec![None; timing.frame_rounds as usize],
            selected_rounds: Vec::new(),
        }
    }
}

/// The last reported round. While the device is silent, the coordinator assumes its verdict.
#[derive(Clone, Copy, Debug)]
struct LastReport {
    round: Round,
    verdict: Option<Verdict>,
}

/// The result of [`Framer::close_report_before`].
pub struct ClosedReport {
    pub report: Option<Report>,
    /// Whether the report was dropped because of the throttle.
    pub is_throttled: bool,
}

/// The report of the current frame, and what the coordinator knows from earlier ones.
#[derive(Debug, Default)]
pub struct Framer {
    open_report: Option<Report>,
    last_report: Option<LastReport>,
    /// Whether the coordinator may no longer know `last_report`.
    force_report: bool,
    /// The first round that has been neither recorded nor reported.
    next_round: Round,
}

impl Framer {
    pub fn restore(record: ReporterRecord, next_round: Round) -> Self {
        let open_report = record.open_report.map(|report| {
            let ReportRecord { last_round, verdicts, selected_rounds } = report;
            Report { last_round, verdicts, selected_rounds }
        });
        let last_report = record.last_report.map(|(round, verdict)| LastReport { round, verdict });
        let force_report = record.force_report;
        Framer { open_report, last_report, force_report, next_round }
    }

    pub fn snapshot(&self) -> ReporterRecord {
        let open_report = self.open_report.clone().map(|report| {
            let Report { last_round, verdicts, selected_rounds } = report;
            ReportRecord { last_round, verdicts, selected_rounds }
        });
        let last_report = self.last_report.map(|last| (last.round, last.verdict));
        ReporterRecord { open_report, last_report, force_report: self.force_report }
    }

    pub fn next_round(&self) -> Round {
        self.next_round
    }

    pub fn set_next_round(&mut self, round: Round) {
        self.next_round = round;
    }

    pub fn has_open_report(&self) -> bool {
        self.open_report.is_some()
    }

    /// Adds `round` to the open report. Its slice is sent with the report if `is_selected`.
    pub fn record_round(
        &mut self,
        timing: &RoundTiming,
        round: Round,
        verdict: Option<Verdict>,
        is_selected: bool,
    ) {
        let report = self.open_report.get_or_insert_with(|| Report::new(timing, round));
        // New weights may change the verdict length, which must be uniform within a frame.
        for earlier in &mut report.verdicts {
            earlier.take_if(|old| verdict.is_some_and(|new| new.0.len() != old.0.len()));
        }
        let index = report.verdicts.len() - 1 - report.last_round.since(round) as usize;
        report.verdicts[index] = verdict;
        report.selected_rounds.extend(is_selected.then_some(round));
        self.next_round = round + 1;
    }

    /// Closes the report that ends before `round`. If `is_muted`, only a report with slices is
    /// returned. `output` determines which verdicts are equivalent.
    pub fn close_report_before(
        &mut self,
        timing: &RoundTiming,
        round: Round,
        output: Option<OutputSpec>,
        is_muted: bool,
    ) -> ClosedReport {
        let mut closed = ClosedReport { report: None, is_throttled: false };
        // A frame with no slice gets an empty report, so that the coordinator does not assume the
        // last verdict for it.
        let frame_start = timing.frame_of(round).start;
        if self.open_report.is_none() && self.next_round < frame_start {
            self.open_report = Some(Report::new(timing, Round(frame_start.0 - 1)));
        }
        if self.open_report.as_ref().is_some_and(|report| report.last_round < round) {
            self.next_round = self.next_round.max(frame_start);
            let is_redundant = self.is_redundant(timing, output);
            closed.is_throttled = !is_redundant && is_muted && !self.has_slices();
            if is_redundant || closed.is_throttled {
                self.open_report = None;
            }
            closed.report = self.take_report();
        }
        closed
    }

    /// Returns the open report as it is. Later rounds of its frame start a new report.
    pub fn close_report_early(&mut self) -> Option<Report> {
        (self.last_report, self.force_report) = (None, false);
        self.open_report.take()
    }

    /// Whether the coordinator would infer the open report from silence, and no heartbeat is due.
    fn is_redundant(&self, timing: &RoundTiming, output: Option<OutputSpec>) -> bool {
        let (Some(report), Some(last)) = (&self.open_report, &self.last_report) else {
            return false;
        };
        let is_implied = |new: &Option<Verdict>| match (output, &last.verdict, new) {
            (Some(output), Some(old), Some(new)) => verdict::is_equivalent(output, old, new),
            (_, old, new) => old == new,
        };
        let next_report = report.last_round + timing.frame_rounds.into();
        !self.force_report
            && !self.has_slices()
            && next_report.since(last.round) <= timing.heartbeat_rounds.into()
            && report.verdicts.iter().all(is_implied)
    }

    fn has_slices(&self) -> bool {
        self.open_report.as_ref().is_some_and(|report| !report.selected_rounds.is_empty())
    }

    /// Prevents the next report from being redundant.
    pub fn force_next_report(&mut self) {
        self.force_report = true;
    }

    /// Returns a partial report through `round`. The report of the whole frame follows later,
    /// without the slices that were taken.
    pub fn take_partial_report(&mut self, round: Round) -> Option<Report> {
        let is_new = self.last_report.is_none_or(|last| last.round < round);
        let report = self.open_report.as_mut().filter(|open| is_new && round < open.last_round)?;
        let count = report.verdicts.len().checked_sub(report.last_round.since(round) as usize)?;
        let verdicts = report.verdicts[..count].to_vec();
        self.last_report = Some(LastReport { round, verdict: *verdicts.last()? });
        self.force_report = true;
        let selected = report.selected_rounds.extract_if(.., |selected| *selected <= round);
        Some(Report { last_round: round, verdicts, selected_rounds: selected.collect() })
    }

    fn take_report(&mut self) -> Option<Report> {
        let report = self.open_report.take()?;
        let verdict = report.verdicts.last().copied().flatten();
        self.last_report = Some(LastReport { round: report.last_round, verdict });
        self.force_report = false;
        Some(report)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const TIMING: RoundTiming =
        RoundTiming { period: Duration::from_secs(1), frame_rounds: 4, heartbeat_rounds: 12 };

    #[test]
    fn unchanged_reports_are_redundant_until_heartbeat() {
        let mut framer = Framer::default();
        let mut is_sent = |frame: &u64| {
            framer.record_round(&TIMING, Round(4 * frame), None, false);
            let closed = framer.close_report_before(&TIMING, Round(4 * frame + 4), None, false);
            closed.report.is_some()
        };
        assert_eq!(Vec::from_iter((0..8).filter(&mut is_sent)), [0, 3, 6]);
    }

    #[test]
    fn partial_report_takes_each_slice_once() {
        let mut framer = Framer::default();
        (0..3).for_each(|round| framer.record_round(&TIMING, Round(round), None, true));
        let partial = framer.take_partial_report(Round(1)).unwrap();
        assert_eq!(partial.selected_rounds, [Round(0), Round(1)]);
        assert_eq!(framer.take_partial_report(Round(1)), None);
        let whole = framer.take_report().unwrap();
        assert_eq!((whole.verdicts.len(), whole.selected_rounds), (4, vec![Round(2)]));
    }
}
