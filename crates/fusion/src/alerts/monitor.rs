//! Decides which conditions hold in each round, and how strong the evidence for each is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reticent_model::Evidence;
use reticent_protocol::{Round, RoundTiming};
use tracing::{info, warn};

use crate::alerts::alert::{Alert, AlertKind, Subject};
use crate::alerts::explanations::{explain_lost_device, explain_prediction, explain_sensor_fault};
use crate::alerts::tracker::{AlertTracker, AlertsRecord, RAISE_LEVEL};
use crate::archive::Archive;
use crate::attribution::{RoundInput, UsualRanges};
use crate::devices::DeviceRegistry;
use crate::prediction::{Forecast, Prediction};

/// An alarm with this confidence is raised in its first round, and any other in its second.
const CONFIDENT_ALARM: f32 = 0.9;
/// The consecutive rounds that raise an alert: for slices far outside the training bounds, for
/// other unfamiliar rounds, and for a device.
const OUTLIER_ROUNDS: u32 = 4;
const NOVELTY_ROUNDS: u32 = 30;
const DEVICE_ROUNDS: u32 = 5;
/// How long after the start devices may take to reconnect, in addition to their heartbeat timeout.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct AlertMonitor {
    tracker: AlertTracker,
    /// The time of the first [`check_devices`](Self::check_devices) in this process.
    started_at: Option<Duration>,
    first_unchecked_round: Round,
    /// The alerts that were raised or cleared since [`take_transitions`](Self::take_transitions).
    transitions: Vec<Alert>,
}

impl AlertMonitor {
    pub fn restore(record: AlertsRecord) -> Self {
        AlertMonitor {
            tracker: AlertTracker::restore(record),
            started_at: None,
            first_unchecked_round: Round(0),
            transitions: Vec::new(),
        }
    }

    /// Returns the open alerts, oldest first.
    pub fn list_open_alerts(&self) -> Vec<Alert> {
        self.tracker.list_open_alerts()
    }

    pub fn raised_counts(&self) -> &BTreeMap<AlertKind, u64> {
        self.tracker.raised_counts()
    }

    /// Updates the `alarm` and `unfamiliar` alerts from the next round's final `prediction`.
    pub fn handle_prediction(
        &mut self,
        timing: &RoundTiming,
        prediction: &Prediction,
        input: RoundInput,
    ) {
        let round = prediction.round;
        // An alarm takes precedence, so that one event is one alert.
        let active = match &prediction.forecast {
            Forecast::Classification { class, confidence, .. } if prediction.alarm => {
                let round_count = if *confidence >= CONFIDENT_ALARM { 1 } else { 2 };
                Some((Subject::Alarm(class.clone()), round_count, Some(&**class)))
            }
            _ => prediction.unfamiliar.then(|| {
                let round_count = if input.has_outlier() { OUTLIER_ROUNDS } else { NOVELTY_ROUNDS };
                (Subject::Unfamiliar, round_count, None)
            }),
        };
        let is_inactive = |(subject, alert): &(&Subject, Option<&Alert>)| {
            matches!(subject, Subject::Alarm(_) | Subject::Unfamiliar)
                && active.as_ref().is_none_or(|(other, ..)| other != *subject)
                && !alert.is_some_and(|alert| is_source_silent(alert, input))
        };
        let inactive = self.tracker.iter_subjects().filter(is_inactive);
        for subject in Vec::from_iter(inactive.map(|(subject, _)| subject.clone())) {
            self.transitions.extend(self.tracker.record_inactive(timing, round, &subject));
        }
        if let Some((subject, round_count, class)) = active {
            let explain = || explain_prediction(prediction, input, class);
            let weight = RAISE_LEVEL / round_count;
            let raised = self.tracker.record_active(timing, round, subject, weight, explain);
            self.transitions.extend(raised);
        }
    }

    /// Updates the `device_lost` and `sensor_fault` alerts for the rounds since the last call.
    pub fn check_devices(
        &mut self,
        timing: &RoundTiming,
        now: Duration,
        devices: &DeviceRegistry,
        usual_ranges: &UsualRanges,
    ) {
        let heartbeat_timeout = timing.start_of(Round(timing.max_silent_rounds()));
        let is_starting =
            now < *self.started_at.get_or_insert(now) + heartbeat_timeout + RECONNECT_TIMEOUT;
        // One call never raises an alert: after a stall, every device looks lost until its queued
        // messages have been read.
        let end = timing.round_at(now);
        let earliest = Round(end.0.saturating_sub(u64::from(DEVICE_ROUNDS) - 1));
        let start = std::mem::replace(&mut self.first_unchecked_round, end).max(earliest);
        let weight = RAISE_LEVEL / DEVICE_ROUNDS;
        for round in start.until(end) {
            let subjects = self.tracker.iter_subjects().map(|(subject, _)| subject.clone());
            let mut inactive = BTreeSet::from_iter(subjects.filter(|subject| {
                matches!(subject, Subject::DeviceLost(_) | Subject::SensorFault(_))
            }));
            for (id, device) in devices.active() {
                let name = &device.name;
                let (subject, explanation) = if device.is_present(timing, now) {
                    let Some(fault) = explain_sensor_fault(id, device, usual_ranges) else {
                        continue;
                    };
                    (Subject::SensorFault(name.clone()), fault)
                } else {
                    // The state of an absent device's sensors is unknown.
                    inactive.remove(&Subject::SensorFault(name.clone()));
                    inactive.remove(&Subject::DeviceLost(name.clone()));
                    if !device.has_session() && (is_starting || device.rounds == 0) {
                        continue;
                    }
                    (Subject::DeviceLost(name.clone()), explain_lost_device(name))
                };
                inactive.remove(&subject);
                let raised =
                    self.tracker.record_active(timing, round, subject, weight, || explanation);
                self.transitions.extend(raised);
            }
            for subject in inactive {
                self.transitions.extend(self.tracker.record_inactive(timing, round, &subject));
            }
        }
    }

    /// Logs, saves and returns the alerts that were raised or cleared since the last call.
    pub fn take_transitions(&mut self, archive: &mut impl Archive) -> Vec<Alert> {
        for alert in &self.transitions {
            log_transition(alert);
            archive.save_alert(alert);
        }
        if !self.transitions.is_empty() {
            archive.save_part(&self.tracker.snapshot());
        }
        std::mem::take(&mut self.transitions)
    }
}

/// Whether the device that caused `alert` is in the fleet but has no evidence in this round. The
/// round then does not show that the condition has ended.
fn is_source_silent(alert: &Alert, input: RoundInput) -> bool {
    input.devices.iter().enumerate().any(|(index, device)| {
        Some(&device.name) == alert.device.as_ref()
            && !device.retired
            && input.evidence.get(index).is_none_or(Evidence::is_empty)
    })
}

fn log_transition(alert: &Alert) {
    let Alert { id, kind, reason, .. } = alert;
    let device = alert.device.as_ref().map(reticent_protocol::Name::as_str);
    match alert.end_round {
        None => {
            warn!(event = "alert_raised", id, %kind, device, reason, "alert {id} ({kind}): {reason}")
        }
        Some(_) => {
            info!(event = "alert_cleared", id, %kind, device, "alert {id} ({kind}) has cleared")
        }
    }
}

#[cfg(test)]
mod tests {
    use reticent_model::verdict;
    use reticent_protocol::{UplinkMessage, encode};

    use super::*;
    use crate::archive::MemoryArchive;
    use crate::devices::Device;
    use crate::plan::Plan;
    use crate::prediction::Calibration;
    use crate::test_support::{
        INSTANCE, build_hello, build_name, build_plan, build_verdict, connect_devices, seconds,
    };

    /// Two devices that connected at time zero.
    struct Fleet {
        plan: Plan,
        devices: DeviceRegistry,
        monitor: AlertMonitor,
        archive: MemoryArchive,
    }

    impl Fleet {
        fn new() -> Self {
            let (plan, monitor) = (build_plan(), AlertMonitor::restore(AlertsRecord::default()));
            let (devices, archive) = (connect_devices(&plan, 2), MemoryArchive::new(0));
            Fleet { plan, devices, monitor, archive }
        }

        fn take_transitions(&mut self) -> Vec<(AlertKind, bool)> {
            let alerts = self.monitor.take_transitions(&mut self.archive);
            alerts.iter().map(|alert| (alert.kind, alert.end.is_none())).collect()
        }

        fn send_message(&mut self, time: u64, device: usize, message: &UplinkMessage) {
            let (name, payload) = (build_name(device), encode(message));
            self.devices.handle_payload(&self.plan, seconds(time), &name, &payload);
        }

        /// Checks the devices at each of `times`, after a message from each of `senders`.
        fn check_devices(
            &mut self,
            times: impl IntoIterator<Item = u64>,
            senders: &[usize],
        ) -> Vec<(AlertKind, bool)> {
            for time in times {
                for &device in senders {
                    self.send_message(time, device, &build_hello(INSTANCE, "x"));
                }
                let (timing, ranges) = (&self.plan.timing, UsualRanges::default());
                self.monitor.check_devices(timing, seconds(time), &self.devices, &ranges);
            }
            self.take_transitions()
        }

        /// Handles `count` predictions that rest on the first device. `alarm_confidence` makes
        /// them alarms.
        fn predict(
            &mut self,
            count: usize,
            alarm_confidence: Option<f32>,
            unfamiliar: bool,
            evidence: &[Evidence],
        ) -> Vec<(AlertKind, bool)> {
            let prediction = Prediction {
                round: Round(0),
                time: jiff::Timestamp::UNIX_EPOCH,
                model_version: reticent_protocol::ModelVersion(1),
                forecast: Forecast::Classification {
                    class: "fire".into(),
                    confidence: alarm_confidence.unwrap_or(1.0),
                    probabilities: BTreeMap::new(),
                },
                alarm: alarm_confidence.is_some(),
                unfamiliar,
                novelty: 0.0,
                calibration: Calibration::Absent,
                devices: BTreeMap::new(),
                contributions: [(build_name(0), 1.0)].into(),
            };
            let (devices, usual_ranges) = (self.devices.all(), &UsualRanges::default());
            for _ in 0..count {
                let input = RoundInput { evidence, devices, usual_ranges };
                self.monitor.handle_prediction(&self.plan.timing, &prediction, input);
            }
            self.take_transitions()
        }
    }

    fn build_evidence(is_outlier: bool) -> [Evidence; 1] {
        let verdict =
            if is_outlier { verdict::mark_outlier(build_verdict()) } else { build_verdict() };
        [Evidence { verdict: Some(verdict), ..Evidence::default() }]
    }

    #[test]
    fn stronger_evidence_raises_alert_sooner() {
        for (confidence, is_outlier, round_count, kind) in [
            (Some(0.95), false, 1, AlertKind::Alarm),
            (Some(0.6), false, 2, AlertKind::Alarm),
            (None, true, OUTLIER_ROUNDS, AlertKind::Unfamiliar),
            (None, false, NOVELTY_ROUNDS, AlertKind::Unfamiliar),
        ] {
            let (mut fleet, evidence) = (Fleet::new(), build_evidence(is_outlier));
            assert_eq!(fleet.predict(round_count as usize - 1, confidence, true, &evidence), []);
            assert_eq!(fleet.predict(1, confidence, true, &evidence), [(kind, true)]);
            assert_eq!(fleet.predict(200, confidence, true, &evidence), []);
        }
    }

    #[test]
    fn alert_stays_open_while_its_device_is_silent() {
        let (mut fleet, evidence) = (Fleet::new(), build_evidence(false));
        assert_eq!(fleet.predict(1, Some(1.0), false, &evidence), [(AlertKind::Alarm, true)]);
        assert_eq!(fleet.predict(100, None, false, &[]), []);
        assert_eq!(fleet.predict(10, None, false, &evidence), [(AlertKind::Alarm, false)]);
    }

    #[test]
    fn lost_device_is_one_alert_until_it_returns_or_is_retired() {
        let (mut fleet, [raised, cleared]) =
            (Fleet::new(), [true, false].map(|is_open| [(AlertKind::DeviceLost, is_open)]));
        assert_eq!(fleet.check_devices(0..200, &[0]), raised);
        assert_eq!(fleet.monitor.list_open_alerts()[0].device, Some(build_name(1)));
        assert_eq!(fleet.check_devices(200..220, &[0, 1]), cleared);
        assert_eq!(fleet.check_devices(220..300, &[0]), raised);
        fleet.devices.retire(&build_name(1));
        assert_eq!(fleet.check_devices(300..320, &[0]), cleared);
    }

    #[test]
    fn stall_and_restart_do_not_lose_devices() {
        let mut fleet = Fleet::new();
        assert_eq!(fleet.check_devices([0, 1_000, 1_000], &[]), []);
        assert_eq!(fleet.check_devices(1_000..1_020, &[0, 1]), []);

        let mut devices = [0, 1].map(|index| Device::new(build_name(index), vec!["x".into()]));
        devices[0].rounds = 1;
        let mut fleet = Fleet { devices: DeviceRegistry::new(devices.into()), ..Fleet::new() };
        assert_eq!(fleet.check_devices(2_000..2_060, &[]), []);
        let transitions = fleet.check_devices(2_060..2_100, &[]);
        assert_eq!(transitions, [(AlertKind::DeviceLost, true)], "device1 has never reported");
    }

    #[test]
    fn missing_feature_is_a_sensor_fault() {
        let mut fleet = Fleet::new();
        fleet.send_message(0, 1, &UplinkMessage::MissingFeatures(vec![0]));
        assert_eq!(fleet.check_devices(0..20, &[0]), [(AlertKind::SensorFault, true)]);
        assert_eq!(fleet.monitor.list_open_alerts()[0].reason, "device1 has no value for x");
        assert_eq!(fleet.check_devices(20..40, &[0, 1]), [(AlertKind::SensorFault, false)]);
    }
}
