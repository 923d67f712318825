//! The metrics of a replay. `docs/benchmarks.md` defines each.

use std::collections::BTreeMap;
use std::sync::Arc;

use reticent_fusion::{Device, DeviceValue, EventMetrics, Fusion, Policy, SliceReason};
use reticent_model::{DeviceId, is_rare};
use reticent_protocol::Name;
use serde::Serialize;

use crate::baselines::Baselines;
use crate::evaluation::TestEvaluation;
use crate::replay::LiveMetrics;
use crate::wire::{DeviceCounts, WireReport};
use crate::{Scenario, Traffic};

/// The metrics of one replay. Fractions and accuracies range from 0 to 1. A metric that does not
/// apply to the task is `None`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    /// The sampling policy.
    pub policy: Policy,
    /// The fraction of slices that may be sent.
    pub budget: f32,
    /// The length of the stream.
    pub rounds: u64,
    /// The rounds that got a prediction: all but those in which no device had a reading.
    pub predictions: u64,
    /// The slices sent, divided by devices times rounds.
    pub slices_sent: f64,
    /// `slices_sent`, by reason.
    pub sent_by_reason: BTreeMap<SliceReason, f64>,
    /// The modelled traffic at the network interfaces.
    #[serde(flatten)]
    pub wire: WireReport,
    /// Every byte of every MQTT packet from the devices.
    pub uplink_bytes: u64,
    /// Every byte of every MQTT packet to the devices.
    pub downlink_bytes: u64,
    /// Four bytes for each value of the stream.
    pub raw_bytes: u64,
    /// The mean time from the end of a round to its prediction, with zero network latency.
    pub delay_seconds: f64,
    /// The first model's accuracy on the test rows.
    pub first_test_accuracy: Option<f64>,
    /// The same metric for the last model.
    pub test_accuracy: Option<f64>,
    /// The accuracy of the published predictions.
    pub live_accuracy: Option<f64>,
    /// The recall of the published predictions, averaged over classes.
    pub live_balanced_accuracy: Option<f64>,
    /// The expected calibration error of the published predictions.
    pub live_ece: Option<f64>,
    /// The accuracy of always answering the stream's commonest class.
    pub commonest_class_accuracy: Option<f64>,
    /// The fraction of published predictions that were marked unfamiliar.
    pub live_unfamiliar: f64,
    /// The AUROC of the last model's novelty, for the test rows of classes that it was not trained
    /// on.
    pub test_unfamiliar_auroc: Option<f64>,
    /// The first model's mean absolute error on the test rows.
    pub first_test_mae: Option<f64>,
    /// The same metric for the last model.
    pub test_mae: Option<f64>,
    /// The last model's negative log-likelihood on the test rows.
    pub test_nll: Option<f64>,
    /// The mean absolute error of the published predictions.
    pub live_mae: Option<f64>,
    /// The fraction of targets inside their published interval.
    pub live_coverage_90: Option<f64>,
    /// The test scores of simple alternatives.
    pub test_baselines: Baselines,
    /// The metrics of each class.
    pub classes: BTreeMap<Arc<str>, ClassReport>,
    /// The metrics of each device.
    pub devices: Vec<DeviceReport>,
}

/// The metrics of one class.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ClassReport {
    /// The rounds with this label.
    pub rounds: u64,
    /// Whether the class is an alarm or is rare.
    pub is_scarce: bool,
    /// The fraction of those rounds that were predicted as this class.
    pub recall: Option<f64>,
    /// The fraction of this class's predictions that were correct.
    pub precision: Option<f64>,
    /// The metrics of its runs of consecutive rounds.
    #[serde(flatten)]
    pub events: EventMetrics,
}

/// The metrics of one device.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DeviceReport {
    /// The device's name.
    pub name: Name,
    /// The fraction of rounds whose slice it sent.
    pub slices_sent: f64,
    /// The modelled traffic at its network interface.
    #[serde(flatten)]
    pub wire: WireReport,
    /// The MQTT bytes that it sent.
    pub uplink_bytes: u64,
    /// The MQTT bytes that it received.
    pub downlink_bytes: u64,
    /// The accuracy of its head alone on the test rows.
    pub test_accuracy: Option<f64>,
    /// The mean absolute error of its head alone.
    pub test_mae: Option<f64>,
    /// The effect of removing it from the labelled rounds of the stream.
    pub value: Option<DeviceValue>,
}

impl Report {
    pub(crate) fn new(
        scenario: &Scenario,
        fusion: &Fusion,
        traffic: &[Traffic],
        live: &LiveMetrics,
        first: TestEvaluation,
        last: TestEvaluation,
        baselines: Baselines,
    ) -> Self {
        let rounds = scenario.round_count();
        let slices = (rounds * traffic.len() as u64) as f64;
        let mut counts = BTreeMap::new();
        for (&reason, count) in fusion.devices().iter().flat_map(|device| &device.slice_counts) {
            *counts.entry(reason).or_insert(0) += count;
        }
        let wire_counts =
            Vec::from_iter(fusion.devices().iter().enumerate().map(|(index, device)| {
                DeviceCounts::new(scenario, index, live.join_traffic[index], device.traffic.wire)
            }));
        let build_device_report = |(index, device): (usize, &Device)| {
            let (traffic, devices_alone) = (traffic[index], &last.devices_alone[index]);
            DeviceReport {
                name: device.name.clone(),
                slices_sent: device.slice_counts.values().sum::<u64>() as f64 / rounds as f64,
                wire: WireReport::new(&wire_counts[index..=index], rounds),
                uplink_bytes: traffic.uplink,
                downlink_bytes: traffic.downlink,
                test_accuracy: devices_alone.accuracy.get(),
                test_mae: devices_alone.error.get(),
                value: fusion.find_device_value(DeviceId(index)),
            }
        };
        let (events, scores) = (live.metrics.events(), live.metrics.classes());
        let labelled = scores.values().map(|class| class.labelled).sum();
        let classes = scores.iter().map(|(name, class)| {
            let report = ClassReport {
                is_scarce: scenario.plan.is_alarm(name)
                    || is_rare(class.labelled, labelled, scores.len()),
                events: events.get(name).copied().unwrap_or_default(),
                rounds: class.labelled as u64,
                recall: class.recall(),
                precision: class.precision(),
            };
            (name.clone(), report)
        });
        let accuracies = last.devices_alone.iter().filter_map(|device| device.accuracy.get());
        let errors = last.devices_alone.iter().filter_map(|device| device.error.get());
        let best_device = accuracies.reduce(f64::max).or(errors.reduce(f64::min));
        Report {
            policy: scenario.plan.policy(),
            budget: scenario.plan.budget(),
            rounds,
            predictions: live.predictions,
            slices_sent: counts.values().sum::<u64>() as f64 / slices,
            sent_by_reason: counts
                .into_iter()
                .map(|(reason, count)| (reason, count as f64 / slices))
                .collect(),
            wire: WireReport::new(&wire_counts, rounds),
            uplink_bytes: traffic.iter().map(|traffic| traffic.uplink).sum(),
            downlink_bytes: traffic.iter().map(|traffic| traffic.downlink).sum(),
            raw_bytes: 4 * rounds * scenario.table.values.ncols() as u64,
            delay_seconds: live.delay.as_secs_f64() / live.predictions.max(1) as f64,
            first_test_accuracy: first.fleet.accuracy.get(),
            test_accuracy: last.fleet.accuracy.get(),
            live_accuracy: live.metrics.accuracy(),
            live_balanced_accuracy: live.metrics.balanced_accuracy(),
            live_ece: live.metrics.calibration_error(),
            commonest_class_accuracy: live.metrics.majority_class_accuracy(),
            live_unfamiliar: live.unfamiliar as f64 / live.predictions.max(1) as f64,
            test_unfamiliar_auroc: last.unfamiliar_auroc,
            first_test_mae: first.fleet.error.get(),
            test_mae: last.fleet.error.get(),
            test_nll: last.fleet.nll.get(),
            live_mae: live.metrics.mean_absolute_error(),
            live_coverage_90: live.metrics.coverage(),
            test_baselines: Baselines { best_device, ..baselines },
            classes: classes.collect(),
            devices: fusion.devices().iter().enumerate().map(build_device_report).collect(),
        }
    }

    /// Sums `count` over the classes. Returns `None` for regression.
    pub fn sum_events(&self, count: impl Fn(&EventMetrics) -> u64) -> Option<f64> {
        self.classes.values().map(|class| count(&class.events) as f64).reduce(|a, b| a + b)
    }

    /// Uplink plus downlink MQTT bytes.
    pub fn total_bytes(&self) -> u64 {
        self.uplink_bytes + self.downlink_bytes
    }
}
