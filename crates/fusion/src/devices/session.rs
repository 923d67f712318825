//! The connection state of one device, from its accepted hello. It is not stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use reticent_model::Evidence;
use reticent_protocol::{
    Command, DownlinkMessage, Frame, GateParameters, InstanceId, Round, RoundTiming,
};

use crate::devices::acks::AckTracker;

/// A new report that is further than this from the fleet's time indicates a wrong device clock.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(20);
const MIN_RESYNC_INTERVAL: Duration = Duration::from_secs(120);
const MAX_PREVIOUS_INSTANCES: usize = 4;

#[derive(Debug)]
pub struct DeviceSession {
    instance: InstanceId,
    /// The instances that `instance` replaced. If one reconnects, two agents share the name.
    previous_instances: VecDeque<InstanceId>,
    last_seen_at: Duration,
    /// The device's clock minus the fleet's, in seconds.
    clock_skew: f64,
    next_resync_at: Duration,
    /// The unacknowledged frames in the device's outbox.
    backlog: u64,
    /// The indices of the features that have no value.
    missing_features: BTreeSet<u32>,
    acks: AckTracker,
    /// The recent reports, by their last round.
    reports: BTreeMap<Round, ReportSummary>,
    /// The last round that `instance` has reported.
    last_reported_round: Option<Round>,
    /// The commands of the next downlink message.
    commands: Vec<Command>,
    sent_gate: Option<SentGate>,
}

#[derive(Clone, Copy, Debug)]
struct SentGate {
    parameters: GateParameters,
    /// When the last message was sent.
    time: Duration,
}

/// What a report says about the rounds up to the next one.
#[derive(Clone, Debug)]
pub struct ReportSummary {
    /// The first round that it has evidence for.
    pub first_round: Round,
    /// The evidence of the rounds after it, while the device is silent.
    pub implied: Evidence,
}

/// What a device has said about a round that closes.
#[derive(Debug, PartialEq)]
pub enum Coverage<'a> {
    Reported,
    /// It is silent within its heartbeat, which means that this evidence still applies.
    Implicit(&'a Evidence),
    Missing,
}

impl DeviceSession {
    /// Continues the `previous` session if it has the same `instance`, or starts a new one. Reports
    /// before the `current` round remain in force, which bridges the restart of an agent.
    pub fn resume_or_start(previous: Option<Self>, instance: InstanceId, current: Round) -> Self {
        let (mut previous_instances, mut reports) = (VecDeque::new(), BTreeMap::new());
        if let Some(previous) = previous {
            if previous.instance == instance {
                return previous;
            }
            (previous_instances, reports) = (previous.previous_instances, previous.reports);
            reports.retain(|&round, _| round < current);
            previous_instances.push_front(previous.instance);
            previous_instances.truncate(MAX_PREVIOUS_INSTANCES);
        }
        DeviceSession {
            instance,
            previous_instances,
            last_seen_at: Duration::ZERO,
            clock_skew: 0.0,
            next_resync_at: Duration::ZERO,
            backlog: 0,
            missing_features: BTreeSet::new(),
            acks: AckTracker::default(),
            reports,
            last_reported_round: None,
            commands: Vec::new(),
            sent_gate: None,
        }
    }

    pub fn instance(&self) -> InstanceId {
        self.instance
    }

    pub fn clock_skew(&self) -> f64 {
        self.clock_skew
    }

    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    pub fn missing_features(&self) -> &BTreeSet<u32> {
        &self.missing_features
    }

    /// Replaces the missing features, and returns whether they changed.
    pub fn set_missing_features(&mut self, indices: BTreeSet<u32>) -> bool {
        std::mem::replace(&mut self.missing_features, indices) != self.missing_features
    }

    pub fn has_replaced(&self, instance: InstanceId) -> bool {
        self.previous_instances.contains(&instance)
    }

    /// Whether the device's silence at `now` is within its heartbeat.
    pub fn is_present(&self, timing: &RoundTiming, now: Duration) -> bool {
        now <= self.last_seen_at + timing.start_of(Round(timing.max_silent_rounds()))
    }

    /// Starts the reply to a hello that was sent at `device_time`.
    pub fn handle_hello(&mut self, now: Duration, device_time: Duration) {
        (self.last_seen_at, self.sent_gate) = (now, None);
        self.missing_features.clear();
        self.commands = vec![self.handle_time_request(now, device_time)];
    }

    /// Returns the reply to a time request that was sent at `device_time`.
    pub fn handle_time_request(&mut self, now: Duration, device_time: Duration) -> Command {
        self.clock_skew = device_time.as_secs_f64() - now.as_secs_f64();
        Command::Clock { request_time: device_time, fleet_time: now }
    }

    /// Records `frame`, and returns whether to store it. A frame from the future is neither stored
    /// nor acknowledged, so it stays in the device's outbox.
    pub fn accept_frame(&mut self, timing: &RoundTiming, now: Duration, frame: &Frame) -> bool {
        let body = &frame.body;
        (self.last_seen_at, self.backlog) = (now, frame.backlog);
        let is_early = timing.start_of(body.first_round()) > now + CLOCK_TOLERANCE;
        let is_late = timing.start_of(body.last_round + 1) + CLOCK_TOLERANCE < now;
        let is_newest_report = !body.verdicts.is_empty()
            && !frame.is_retransmission
            && self.last_reported_round.is_some_and(|round| round < body.last_round);
        // A slow link is indistinguishable from a wrong clock, and frequent hellos would congest it.
        if is_newest_report && (is_early || is_late) && now >= self.next_resync_at {
            self.next_resync_at = now + MIN_RESYNC_INTERVAL;
            self.commands.push(Command::RequestHello);
        }
        if !is_early {
            self.acks.record_frame(timing, now, frame);
        }
        !is_early
    }

    /// Records the report that ends at `last_round`, and prunes all but the last report before
    /// `open_round`.
    pub fn record_report(&mut self, last_round: Round, report: ReportSummary, open_round: Round) {
        self.reports.insert(last_round, report);
        self.last_reported_round = self.last_reported_round.max(Some(last_round));
        while self.reports.range(..open_round).nth(1).is_some() {
            self.reports.pop_first();
        }
    }

    /// Discards the reports, whose slices no longer match the device's features.
    pub fn clear_reports(&mut self) {
        self.reports.clear();
    }

    /// The round after the latest report, or round 0.
    pub fn first_unreported_round(&self) -> Round {
        self.reports.last_key_value().map_or_default(|(&round, _)| round + 1)
    }

    /// Returns the evidence that the last report before `round` implies.
    pub fn find_implied(&self, round: Round) -> Option<&Evidence> {
        self.reports.range(..round).next_back().map(|(_, report)| &report.implied)
    }

    /// Returns what the device has said about `round`.
    pub fn find_coverage(&self, timing: &RoundTiming, round: Round) -> Coverage<'_> {
        if self.reports.range(round..).next().is_some_and(|(_, next)| next.first_round <= round) {
            return Coverage::Reported;
        }
        match self.reports.range(..round).next_back() {
            Some((&last_round, report))
                if round.since(last_round) <= timing.max_silent_rounds() =>
            {
                Coverage::Implicit(&report.implied)
            }
            _ => Coverage::Missing,
        }
    }

    pub fn queue_command(&mut self, command: Command) {
        self.commands.push(command);
    }

    /// Asks the device to report through `round`, unless it has. Returns whether it was asked.
    pub fn request_flush(&mut self, round: Round) -> bool {
        let is_needed = self.first_unreported_round() <= round;
        if is_needed {
            self.commands.retain(|command| !matches!(command, Command::FlushThrough(_)));
            self.commands.push(Command::FlushThrough(round));
        }
        is_needed
    }

    /// Whether a queued command, an acknowledgement, or new `gate` parameters that have waited for
    /// `max_gate_delay` require a message at `now`. The start or end of holding does not wait, nor
    /// does a much lower threshold.
    pub fn is_message_due(
        &self,
        now: Duration,
        gate: Option<GateParameters>,
        max_gate_delay: Duration,
    ) -> bool {
        let has_waited = self.sent_gate.zip(gate).is_none_or(|(sent, gate)| {
            now >= sent.time + max_gate_delay
                || sent.parameters.holds_slices != gate.holds_slices
                || (gate.holds_slices && gate.threshold < sent.parameters.threshold / 2.0)
        });
        !self.commands.is_empty()
            || self.acks.is_due(now)
            || (has_waited && self.filter_unsent(gate).is_some())
    }

    /// Drains the queued commands, followed by new `gate` parameters and an acknowledgement.
    pub fn take_commands(
        &mut self,
        now: Duration,
        gate: Option<GateParameters>,
    ) -> DownlinkMessage {
        self.commands.extend(self.filter_unsent(gate).map(Command::SetGate));
        self.sent_gate = gate.map(|parameters| SentGate { parameters, time: now });
        let instance = self.instance;
        self.commands.extend(self.acks.take_ack().map(|below| Command::Ack { instance, below }));
        std::mem::take(&mut self.commands)
    }

    fn filter_unsent(&self, gate: Option<GateParameters>) -> Option<GateParameters> {
        gate.filter(|&gate| self.sent_gate.is_none_or(|sent| sent.parameters != gate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::{INSTANCE, build_plan, build_report, seconds};

    #[test]
    fn future_frame_is_acknowledged_only_once_stored() {
        let (timing, mut session) =
            (build_plan().timing, DeviceSession::resume_or_start(None, INSTANCE, Round(0)));
        let body = build_report(600..610);
        let frame =
            Frame { instance: INSTANCE, sequence: 0, backlog: 0, is_retransmission: true, body };
        assert!(!session.accept_frame(&timing, seconds(0), &frame));
        assert_eq!(session.take_commands(seconds(0), None), []);
        assert!(session.accept_frame(&timing, seconds(610), &frame));
        assert_eq!(
            session.take_commands(seconds(610), None),
            [Command::Ack { instance: INSTANCE, below: 1 }]
        );
    }

    #[test]
    fn silence_implies_last_evidence_across_a_restart_until_heartbeat_expires() {
        let (timing, mut session) =
            (build_plan().timing, DeviceSession::resume_or_start(None, INSTANCE, Round(0)));
        let implied = Evidence::from_slice([1.0]);
        let report = ReportSummary { first_round: Round(0), implied: implied.clone() };
        session.record_report(Round(9), report, Round(0));
        let session = DeviceSession::resume_or_start(Some(session), InstanceId([2; 4]), Round(12));
        let coverages = [9, 39, 40].map(|round| session.find_coverage(&timing, Round(round)));
        assert_eq!(
            coverages,
            [Coverage::Reported, Coverage::Implicit(&implied), Coverage::Missing]
        );
    }
}
