//! Encodes the status in the Prometheus text format.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use reticent_fusion::{
    AlertKind, Calibration, ClassMetrics, DeviceStatus, Estimate, EventMetrics, Forecast,
    Prediction, Status,
};
use reticent_protocol::Name;

use crate::api::{FleetStatus, StatusResponse};
use crate::format::format_variant;

/// With several `statuses`, this omits the series whose number depends on the fleet.
pub fn encode_metrics(statuses: Vec<FleetStatus>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("reticent");
    registry.register_collector(Box::new(SiteMetrics(statuses)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

/// A metric that is read from a `T`. It is a counter if `name` ends in `_total`, else a gauge.
struct Metric<T> {
    name: &'static str,
    help: &'static str,
    /// Returns `None` if the value is unknown, which omits the series.
    read: fn(&T) -> Option<f64>,
}

impl<T> Metric<T> {
    const fn new(name: &'static str, help: &'static str, read: fn(&T) -> Option<f64>) -> Self {
        Metric { name, help, read }
    }
}

const FLEET_METRICS: &[Metric<Status>] = &[
    Metric::new("model_version", "Version of the active model, or 0.", |status| {
        Some(status.model_version.map_or(0, |version| version.0).into())
    }),
    Metric::new("labelled_rounds_total", "Rounds that were labelled.", |status| {
        Some(status.labelled_rounds as f64)
    }),
    Metric::new("scored_total", "Predictions scored against a label.", |status| {
        Some(status.scored as f64)
    }),
    Metric::new("wanted_spans", "Spans for which a label is requested.", |status| {
        Some(status.label_queries.len() as f64)
    }),
    Metric::new("devices", "Devices that are not retired.", |status| {
        Some(status.devices.len() as f64)
    }),
    Metric::new(
        "devices_missing",
        "Devices that did not report within their heartbeat.",
        |status| Some(status.devices.iter().filter(|device| !device.present).count() as f64),
    ),
    Metric::new("live_accuracy", "Accuracy of scored predictions.", |status| status.live_accuracy),
    Metric::new("live_confidence", "Mean confidence of scored predictions.", |status| {
        status.live_confidence
    }),
    Metric::new("live_ece", "Expected calibration error.", |status| status.live_ece),
    Metric::new("commonest_class_accuracy", "Accuracy of the majority-class baseline.", |status| {
        status.commonest_class_accuracy
    }),
    Metric::new("live_mae", "Mean absolute error of scored targets.", |status| status.live_mae),
    Metric::new("live_coverage_90", "Fraction of targets inside the 90% interval.", |status| {
        status.live_coverage_90
    }),
];

const PREDICTION_METRICS: &[Metric<Prediction>] = &[
    Metric::new("prediction_alarm", "1 if the newest prediction is an alarm.", |prediction| {
        Some(prediction.alarm.into())
    }),
    Metric::new("prediction_unfamiliar", "1 if the newest input is unfamiliar.", |prediction| {
        Some(prediction.unfamiliar.into())
    }),
    Metric::new("prediction_novelty", "Novelty score of the newest input.", |prediction| {
        to_f64(prediction.novelty)
    }),
];

const PROBABILITY_METRICS: &[Metric<f32>] =
    &[Metric::new("prediction_probability", "Probability of the class.", |&value| to_f64(value))];

const TARGET_METRICS: &[Metric<Estimate>] = &[
    Metric::new("prediction_mean", "Predicted mean.", |target| to_f64(target.mean)),
    Metric::new("prediction_low", "Lower bound of the 90% interval.", |target| to_f64(target.low)),
    Metric::new("prediction_high", "Upper bound of the 90% interval.", |target| {
        to_f64(target.high)
    }),
];

const CLASS_METRICS: &[Metric<ClassMetrics>] = &[
    Metric::new("class_rounds", "Scored rounds with this label.", |class| Some(class.labelled)),
    Metric::new("class_recall", "Recall of the class.", ClassMetrics::recall),
    Metric::new("class_precision", "Precision of the class.", ClassMetrics::precision),
];

const EVENT_METRICS: &[Metric<EventMetrics>] = &[
    Metric::new("class_events", "Runs of consecutive rounds with this label.", |class| {
        Some(class.events as f64)
    }),
    Metric::new("class_missed_events", "Undetected events.", |class| Some(class.missed as f64)),
    Metric::new("class_false_alarms", "Predicted runs that match no event.", |class| {
        Some(class.false_alarms as f64)
    }),
    Metric::new("class_delay_rounds", "Mean detection delay.", |class| class.delay_rounds),
];

const DEVICE_METRICS: &[Metric<DeviceStatus>] = &[
    Metric::new("device_present", "1 if the device reported within its heartbeat.", |device| {
        Some(device.present.into())
    }),
    Metric::new("device_faulty", "1 if a sensor fault excludes the device.", |device| {
        Some(device.fault.is_some().into())
    }),
    Metric::new("device_model_version", "Model version on the device.", |device| {
        Some(device.model_version?.0.into())
    }),
    Metric::new("device_clock_skew_seconds", "Device time minus fleet time.", |device| {
        device.clock_skew
    }),
    Metric::new("device_backlog_frames", "Unacknowledged frames on the device.", |device| {
        Some(device.backlog? as f64)
    }),
    Metric::new("device_accuracy_loss", "Accuracy lost without the device.", |device| {
        to_f64(device.value?.accuracy_loss?)
    }),
    Metric::new("device_mae_increase", "Error added without the device.", |device| {
        to_f64(device.value?.mae_increase?)
    }),
    Metric::new("device_rounds_total", "Rounds in which the device was present.", |device| {
        Some(device.rounds as f64)
    }),
    Metric::new("device_wire_bytes_total", "Modelled IP bytes in both directions.", |device| {
        Some(device.wire_bytes as f64)
    }),
    Metric::new("device_messages_total", "Messages in both directions.", |device| {
        Some(device.messages as f64)
    }),
    Metric::new(
        "device_passive_wire_bytes_total",
        "Modelled IP bytes of sending every slice.",
        |device| Some(device.passive_wire_bytes as f64),
    ),
    Metric::new("device_uplink_bytes_total", "MQTT bytes from the device.", |device| {
        Some(device.uplink_bytes as f64)
    }),
    Metric::new("device_downlink_bytes_total", "MQTT bytes to the device.", |device| {
        Some(device.downlink_bytes as f64)
    }),
    Metric::new(
        "device_passive_bytes_total",
        "Modelled MQTT bytes of sending every slice.",
        |device| Some(device.passive_bytes as f64),
    ),
];

#[derive(Debug)]
struct SiteMetrics(Vec<FleetStatus>);

impl Collector for SiteMetrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut encoder = MetricsEncoder(encoder);
        let states =
            self.0.iter().map(|(fleet, status)| (label_fleet(fleet), status.is_ok().into()));
        encoder.encode_family("fleet_up", "1 if the fleet is served.", states)?;
        let fleets = Vec::from_iter(self.0.iter().filter_map(|(_, status)| status.as_deref().ok()));
        encoder.encode_fleets(&fleets)?;
        encoder.encode_predictions(&fleets)?;
        match &self.0[..] {
            [(_, Ok(response))] => encoder.encode_details(response),
            _ => Ok(()),
        }
    }
}

type LabelSet = Vec<(&'static str, String)>;

struct MetricsEncoder<'a>(DescriptorEncoder<'a>);

impl MetricsEncoder<'_> {
    fn encode_family(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (LabelSet, f64)>,
    ) -> fmt::Result {
        let (name, metric_type) = match name.strip_suffix("_total") {
            Some(name) => (name, MetricType::Counter),
            None => (name, MetricType::Gauge),
        };
        let mut family = self.0.encode_descriptor(name, help, None, metric_type)?;
        series.into_iter().try_for_each(|(labels, value)| {
            let mut sample = family.encode_family(&labels)?;
            match metric_type {
                MetricType::Counter => sample.encode_counter::<NoLabelSet, _, f64>(&value, None),
                _ => sample.encode_gauge(&value),
            }
        })
    }

    /// Encodes each of `metrics` with one series for each of `sources`.
    fn encode_metrics<T>(
        &mut self,
        metrics: &[Metric<T>],
        sources: &[(LabelSet, &T)],
    ) -> fmt::Result {
        metrics.iter().try_for_each(|Metric { name, help, read }| {
            let series =
                sources.iter().filter_map(|(labels, source)| Some((labels.clone(), read(source)?)));
            self.encode_family(name, help, series)
        })
    }

    fn encode_fleets(&mut self, fleets: &[&StatusResponse]) -> fmt::Result {
        let info = fleets.iter().map(|StatusResponse { fleet, status, .. }| {
            let mut labels = label_item(fleet, "version", env!("CARGO_PKG_VERSION"));
            labels.push(("policy", format_variant(status.policy)));
            (labels, 1.0)
        });
        self.encode_family("info", "Program version and sampling policy.", info)?;
        let statuses = fleets.iter().map(|fleet| (label_fleet(&fleet.fleet), &fleet.status));
        self.encode_metrics(FLEET_METRICS, &Vec::from_iter(statuses))?;
        let label_by_kind = |count_alerts: fn(&Status, AlertKind) -> f64| {
            fleets.iter().flat_map(move |StatusResponse { fleet, status, .. }| {
                AlertKind::ALL
                    .map(|kind| (label_item(fleet, "kind", kind), count_alerts(status, kind)))
            })
        };
        let open_counts = label_by_kind(|status, kind| {
            status.alerts.iter().filter(|alert| alert.kind == kind).count() as f64
        });
        self.encode_family("alerts_open", "Alerts that are open.", open_counts)?;
        let raised_counts = label_by_kind(|status, kind| {
            status.alerts_raised.get(&kind).map_or(0.0, |&count| count as f64)
        });
        self.encode_family("alerts_raised_total", "Alerts that were raised.", raised_counts)?;
        let drop_counts = fleets.iter().flat_map(|StatusResponse { fleet, status, .. }| {
            (status.dropped.iter())
                .map(move |(reason, &count)| (label_item(fleet, "reason", reason), count as f64))
        });
        self.encode_family("dropped_total", "Discarded messages and data.", drop_counts)
    }

    fn encode_predictions(&mut self, fleets: &[&StatusResponse]) -> fmt::Result {
        let predictions =
            fleets.iter().filter_map(|&fleet| Some((fleet, fleet.prediction.as_ref()?)));
        let ages = predictions.clone().map(|(StatusResponse { fleet, clock, .. }, prediction)| {
            (label_fleet(fleet), clock.round.since(prediction.round + 1) as f64 * clock.period)
        });
        let help = "Time since the end of the newest prediction's round.";
        self.encode_family("prediction_age_seconds", help, ages)?;
        let sources =
            predictions.clone().map(|(fleet, prediction)| (label_fleet(&fleet.fleet), prediction));
        self.encode_metrics(PREDICTION_METRICS, &Vec::from_iter(sources))?;
        let states = predictions.flat_map(|(fleet, prediction)| {
            [Calibration::Fresh, Calibration::Stale, Calibration::Absent].map(|state| {
                let labels = label_item(&fleet.fleet, "state", format_variant(state));
                (labels, f64::from(state == prediction.calibration))
            })
        });
        self.encode_family("prediction_calibration", "1 for the current calibration state.", states)
    }

    /// Encodes the series for each class, target and device.
    fn encode_details(&mut self, response: &StatusResponse) -> fmt::Result {
        let StatusResponse { fleet, status, prediction, .. } = response;
        match prediction.as_ref().map(|prediction| &prediction.forecast) {
            Some(Forecast::Classification { probabilities, .. }) => {
                self.encode_metrics(PROBABILITY_METRICS, &label_by_class(fleet, probabilities))?;
            }
            Some(Forecast::Regression { targets }) => {
                let sources = targets
                    .iter()
                    .map(|target| (label_item(fleet, "target", &target.name), target));
                self.encode_metrics(TARGET_METRICS, &Vec::from_iter(sources))?;
            }
            None => {}
        }
        self.encode_metrics(CLASS_METRICS, &label_by_class(fleet, &status.classes))?;
        self.encode_metrics(EVENT_METRICS, &label_by_class(fleet, &status.events))?;
        let label_device = |device: &DeviceStatus| label_item(fleet, "device", &device.name);
        let sources = status.devices.iter().map(|device| (label_device(device), device));
        self.encode_metrics(DEVICE_METRICS, &Vec::from_iter(sources))?;
        let slice_counts = status.devices.iter().flat_map(|device| {
            device.slices.iter().map(|(reason, &count)| {
                let labels = [label_device(device), vec![("reason", format_variant(reason))]];
                (labels.concat(), count as f64)
            })
        });
        self.encode_family("device_slices_total", "Slices sent by the device.", slice_counts)
    }
}

fn label_fleet(fleet: &Name) -> LabelSet {
    vec![("fleet", fleet.to_string())]
}

fn label_item(fleet: &Name, key: &'static str, value: impl ToString) -> LabelSet {
    vec![("fleet", fleet.to_string()), (key, value.to_string())]
}

fn label_by_class<'a, T>(
    fleet: &Name,
    values: &'a BTreeMap<Arc<str>, T>,
) -> Vec<(LabelSet, &'a T)> {
    values.iter().map(|(class, value)| (label_item(fleet, "class", class), value)).collect()
}

/// Converts through the decimal form, because a cast turns 0.1 into 0.10000000149011612.
fn to_f64(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}
