//! Alarms, novelty and sparse labels, on a simulated machine with rare faults.

mod common;

use std::ops::Range;

use ndarray::{Array2, s};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_fusion::{Calibration, Contribution, Forecast, Prediction, SliceReason};
use reticent_lab::{LabelSchedule, Scenario, SimulationConfig, SpanSelection, compute_auroc, site};
use reticent_learn::TrainingConfig;
use reticent_signal::{Outcomes, Table};

use crate::common::run_simulation;

/// The first rows train the first model, and the stream has 2,100 rounds.
const INIT_ROWS: usize = 300;

/// Five devices that read noise. The first device's features are offset by `shift` in the rows of
/// `faults`.
fn generate_table(faults: &[Range<usize>], shift: f32) -> Table {
    let (mut table, mut rng) = (site::generate_table(3_000), Xoshiro256PlusPlus::seed_from_u64(1));
    table.values = Array2::from_shape_simple_fn(table.values.dim(), || rng.sample(StandardNormal));
    let mut labels = vec![Some("well".into()); 3_000];
    for rows in faults {
        table.values.slice_mut(s![rows.clone(), ..48]).mapv_inplace(|value| value + shift);
        labels[rows.clone()].fill(Some("fault".into()));
    }
    Table { outcomes: Outcomes::Classification(labels), ..table }
}

fn build_config() -> SimulationConfig {
    let training = TrainingConfig {
        first_steps: 100,
        step_examples: 32,
        rate: 5e-3,
        ..TrainingConfig::default()
    };
    SimulationConfig { training, ..SimulationConfig::default() }
}

fn with_alarm() -> SimulationConfig {
    SimulationConfig { alarms: vec!["Fault".into()], ..build_config() }
}

fn unlabelled() -> SimulationConfig {
    SimulationConfig {
        label_schedule: LabelSchedule { fraction: 0.0, ..LabelSchedule::default() },
        ..build_config()
    }
}

#[test]
fn alarm_splits_frame_regardless_of_budget() {
    // An alarm in every frame would be rate limited, so these occur in every fourth.
    let faults = Vec::from_iter((0..12).map(|fault| 200 * fault + 25..200 * fault + 29));
    let table = generate_table(&faults, 2.0);
    let mut config = SimulationConfig { frame_rounds: 50, ..with_alarm() };
    config.sampling.budget = Some(0.001);
    let no_alarm = SimulationConfig { alarms: Vec::new(), ..config.clone() };
    let (report, predictions) = run_simulation(&table, config);
    assert!(predictions.iter().map(|prediction| prediction.round.0).eq(0..2_100));
    for rows in &faults[2..] {
        assert_eq!(
            predictions[rows.start - INIT_ROWS].devices[&"vibration".parse().unwrap()],
            Contribution::Slice
        );
    }
    let slices =
        |reason| report.sent_by_reason.get(&reason).map_or(0.0, |item| item * 5.0 * 2_100.0);
    assert!(
        slices(SliceReason::Alarm).round() >= 10.0,
        "each is booked as an alarm, not to the gate"
    );
    assert!(report.delay_seconds < run_simulation(&table, no_alarm).0.delay_seconds - 2.0);

    let (report, predictions) = run_simulation(&table, with_alarm());
    assert!(faults[2..].iter().all(|rows| predictions[rows.start - INIT_ROWS].alarm));
    let events = report.classes["fault"].events;
    assert_eq!((events.events, events.missed, events.delay_rounds), (10, 0, Some(0.0)));
}

#[test]
fn flapping_alarm_is_rate_limited() {
    let table = generate_table(&Vec::from_iter((0..1_500).map(|item| 2 * item..2 * item + 1)), 2.0);
    let mut config = with_alarm();
    config.sampling.budget = Some(0.001);
    let (report, _) = run_simulation(&table, config);
    let max_fraction = (10.0 + 2_100.0 * (0.01 + 0.001)) / 2_100.0;
    assert!(report.devices.iter().all(|device| device.slices_sent <= max_fraction), "{report:?}");
    assert!(report.devices[0].slices_sent > max_fraction / 2.0);
}

#[test]
fn single_class_model_flags_faults() {
    for shift in [2.0, 5.0, 1_000.0] {
        let (report, predictions) =
            run_simulation(&generate_table(&[1_000..1_200, 2_990..3_000], shift), unlabelled());
        let marked = |rounds: Range<usize>| {
            predictions[rounds.clone()].iter().filter(|item| item.unfamiliar).count() as f64
                / rounds.len() as f64
        };
        assert!(marked(730..900) > 0.8, "{shift}: {}", marked(730..900));
        assert!(marked(0..650).max(marked(1_000..2_100)) < 0.03, "{shift}");
        for prediction in predictions.iter().filter(|prediction| prediction.unfamiliar) {
            let forecast = &prediction.forecast;
            assert!(
                matches!(forecast, Forecast::Classification { confidence: ..=0.5, .. }),
                "{forecast:?}"
            );
        }
        assert!(report.sent_by_reason[&SliceReason::Unfamiliar] > 0.0, "{shift}");
        assert!(report.test_unfamiliar_auroc.unwrap() > 0.95, "{shift}");
    }
}

#[test]
fn changed_correlation_is_novel() {
    // One device's features are equal until the test rows. Each stays within its own range.
    let mut table =
        generate_table(&Vec::from_iter((0..24).map(|item| 100 * item..100 * item + 50)), 2.0);
    let flow = table.devices[3].columns.clone();
    for (row, mut values) in table.values.rows_mut().into_iter().enumerate() {
        let level = values[flow.start];
        for (index, value) in values.slice_mut(s![flow.clone()]).iter_mut().enumerate() {
            *value = if row >= 2_900 && index % 2 == 1 { -level.signum() } else { level };
        }
    }
    let Outcomes::Classification(labels) = &mut table.outcomes else { panic!() };
    labels[2_900..].fill(Some("torn".into()));
    let auroc = run_simulation(&table, build_config()).0.test_unfamiliar_auroc.unwrap();
    assert!(auroc > 0.9, "{auroc}");
}

#[test]
fn absent_faulty_device_does_not_flag_rounds() {
    let mut table = generate_table(&[1_000..1_100, 2_990..3_000], 1_000.0);
    table.values.slice_mut(s![1_100.., ..48]).fill(f32::NAN);
    let (_, predictions) = run_simulation(&table, unlabelled());
    let marked =
        |rounds: Range<usize>| predictions[rounds].iter().filter(|item| item.unfamiliar).count();
    assert!(marked(750..800) > 40 && marked(1_000..2_000) < 30);
}

#[test]
fn queried_novel_class_is_learned() {
    for shift in [5.0, 1_000.0] {
        let label_schedule =
            LabelSchedule { spans: Some(SpanSelection::Queried(3)), ..LabelSchedule::default() };
        let (_, predictions) = run_simulation(
            &generate_table(&[500..540, 2_200..2_300], shift),
            SimulationConfig { label_schedule, ..build_config() },
        );
        let is_fault =
            |item: &&Prediction| item.forecast.class().is_some_and(|class| &**class == "fault");
        assert!(predictions[1_900..2_000].iter().filter(is_fault).count() > 80, "{shift}");
        assert!(predictions[2_010..].iter().filter(is_fault).count() < 5, "{shift}");
    }
}

#[test]
fn calibration_state_transitions() {
    let mut table = generate_table(&[], 0.0);
    table.period = std::time::Duration::from_mins(10);
    let Outcomes::Classification(labels) = &mut table.outcomes else { panic!() };
    labels[INIT_ROWS + 500..].fill(None);
    let (_, predictions) = run_simulation(&table, build_config());
    let states = [0, 100, 1_400, 1_600].map(|round| predictions[round].calibration);
    assert_eq!(
        states,
        [Calibration::Absent, Calibration::Fresh, Calibration::Fresh, Calibration::Stale]
    );
}

#[test]
fn unknown_alarm_class_is_rejected() {
    let error = Scenario::new(&generate_table(&[], 0.0), with_alarm()).unwrap_err();
    assert!(error.to_string().contains("\"Fault\""), "{error}");
}

#[test]
fn auroc_counts_ties_as_half() {
    assert_eq!(
        compute_auroc(vec![(0.0, false), (1.0, false), (1.0, true), (2.0, true)]),
        Some(0.875)
    );
    assert_eq!(compute_auroc(vec![(0.0, true)]), None);
}
