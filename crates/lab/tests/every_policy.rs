//! Properties of every policy, on the simulated site.

mod common;

use std::collections::BTreeSet;

use ndarray::Array2;
use reticent_fusion::{
    Contribution, Policy, PredictionMetrics, Sampling, SliceReason, TrainingJob,
};
use reticent_lab::{LabelSchedule, Scenario, SimulatedDevices, SimulationConfig, site};
use reticent_learn::table;
use reticent_learn::{Example, ModelConfig, Origin, TrainingConfig};
use reticent_model::Label;
use reticent_protocol::Round;
use reticent_signal::{Outcomes, Split, Table};

use crate::common::run_simulation;

/// A stream of 700 rounds, which is 14 batches.
fn table() -> Table {
    site::generate_table(1_000)
}

fn build_config(policy: Policy) -> SimulationConfig {
    SimulationConfig {
        sampling: Sampling { policy, ..Sampling::default() },
        model: ModelConfig { branch: vec![16, 8], trunk: 32, ..ModelConfig::default() },
        training: TrainingConfig {
            first_steps: 100,
            step_examples: 32,
            rate: 5e-3,
            ..TrainingConfig::default()
        },
        ..SimulationConfig::default()
    }
}

fn relabel(table: &mut Table, rows: std::ops::Range<usize>) {
    let Outcomes::Classification(labels) = &mut table.outcomes else { panic!() };
    labels[rows].fill(Some("never seen before".into()));
}

/// Two targets that each depend on two devices, with occasional extreme outliers.
fn build_regression_table() -> Table {
    let mut table = site::generate_table(3_000);
    let x = &table.values;
    let values = Array2::from_shape_fn((x.nrows(), 2), |(row, target)| match (row % 97, target) {
        (0, 0) => 1e6,
        (1, 1) => f32::NAN,
        (_, 0) => 100.0 + x[(row, 0)] + x[(row, 50)],
        _ => x[(row, 90)] - x[(row, 130)],
    });
    table.outcomes = Outcomes::Regression { names: vec!["a".into(), "b".into()], values };
    table
}

#[test]
fn replay_is_deterministic_and_complete() {
    for policy in Policy::ALL {
        let (report, predictions) = run_simulation(&table(), build_config(policy));
        assert!(predictions.iter().map(|prediction| prediction.round.0).eq(0..700), "{policy}");
        assert_ne!(
            run_simulation(&table(), SimulationConfig { seed: 1, ..build_config(policy) }).1,
            predictions,
            "{policy}"
        );
        assert_eq!(
            run_simulation(&table(), build_config(policy)),
            (report, predictions),
            "{policy}"
        );
    }
}

#[test]
fn labels_do_not_leak_into_predictions() {
    let (mut last, mut before_last) = (table(), table());
    relabel(&mut last, 750..800);
    relabel(&mut before_last, 700..750);
    for policy in Policy::ALL {
        for frame_rounds in [1, 50] {
            let predictions = |table: &Table| {
                run_simulation(table, SimulationConfig { frame_rounds, ..build_config(policy) }).1
            };
            let original = predictions(&table());
            assert_eq!(predictions(&last), original, "{policy}");
            assert_eq!(predictions(&before_last) == original, policy == Policy::Frozen, "{policy}");
        }
    }
}

#[test]
fn test_rows_do_not_leak() {
    let mut changed = table();
    assert!(changed.splits[800..].iter().all(|&split| split == Split::Test));
    changed.values.slice_mut(ndarray::s![800.., ..]).mapv_inplace(|value| 3.0 - 50.0 * value);
    relabel(&mut changed, 900..1_000);
    for policy in Policy::ALL {
        let ((report, predictions), (mut other, others)) = (
            run_simulation(&table(), build_config(policy)),
            run_simulation(&changed, build_config(policy)),
        );
        assert_ne!(report.test_accuracy, other.test_accuracy);
        (other.test_accuracy, other.first_test_accuracy) =
            (report.test_accuracy, report.first_test_accuracy);
        other.test_unfamiliar_auroc = report.test_unfamiliar_auroc;
        other.test_baselines = report.test_baselines.clone();
        other
            .devices
            .iter_mut()
            .zip(&report.devices)
            .for_each(|(a, b)| a.test_accuracy = b.test_accuracy);
        assert_eq!((report, predictions), (other, others), "{policy}");
    }
}

#[test]
fn budget_is_met_per_device() {
    let table = site::generate_table(4_000);
    for policy in Policy::ALL.into_iter().filter(|policy| policy.takes_budget()) {
        let mut config = build_config(policy);
        config.sampling.budget = Some(0.3);
        let (report, _) = run_simulation(&table, config);
        // For `adaptive` the budget is only a limit.
        let expected = if policy == Policy::Adaptive { 0.1..=0.3 } else { 0.25..=0.34 };
        for device in &report.devices {
            assert!(expected.contains(&device.slices_sent), "{policy}: {device:?}");
        }
    }
}

#[test]
fn balance_equalises_devices() {
    let spread = |balance| {
        let mut config = build_config(Policy::Local);
        config.sampling.balance = balance;
        let (report, _) = run_simulation(&site::generate_table(3_000), config);
        report
            .devices
            .iter()
            .map(|device| (device.slices_sent - report.slices_sent).abs())
            .fold(0.0, f64::max)
    };
    assert!(spread(0.0) > 3.0 * spread(1.0));
}

#[test]
fn fixed_threshold_overrides_budget() {
    let sent = |threshold| {
        let mut config = build_config(Policy::Local);
        config.sampling.threshold = Some(threshold);
        run_simulation(&table(), config).0.slices_sent
    };
    assert_eq!((sent(0.0), sent(1e6)), (1.0, 0.0));
}

#[test]
fn adaptive_beats_baselines() {
    let table = site::generate_table(4_000);
    let [adaptive, frozen, passive] = [Policy::Adaptive, Policy::Frozen, Policy::Passive]
        .map(|policy| run_simulation(&table, build_config(policy)).0);
    let best_device =
        adaptive.devices.iter().flat_map(|device| device.test_accuracy).fold(0.0, f64::max);
    assert!(adaptive.test_accuracy.unwrap() > best_device + 0.2);
    assert!(adaptive.live_accuracy.unwrap() > frozen.live_accuracy.unwrap() + 0.1);
    assert!(adaptive.total_bytes() * 10 < passive.total_bytes());
    assert!(adaptive.sent_by_reason[&SliceReason::Gate] > adaptive.slices_sent / 10.0);
    for reason in [SliceReason::Audit, SliceReason::Mistake] {
        assert!(adaptive.sent_by_reason[&reason] > 0.0, "{reason}");
    }
}

#[test]
fn interval_coverage_with_outliers() {
    let table = build_regression_table();
    for policy in Policy::ALL {
        let (report, predictions) = run_simulation(&table, build_config(policy));
        let json = serde_json::to_value(&predictions[0]).unwrap();
        assert!(
            (90.0..110.0).contains(&json["targets"][0]["mean"].as_f64().unwrap()),
            "{policy}: {json}"
        );
        assert!(report.test_nll.unwrap().is_finite());
        let coverage = report.live_coverage_90.unwrap();
        assert!(
            policy == Policy::Frozen || (0.85..0.95).contains(&coverage),
            "{policy}: {coverage}"
        );
    }
}

#[test]
fn calibration_with_absent_devices() {
    let mut table = site::generate_table(6_000);
    table.values.slice_mut(ndarray::s![2_400..4_800, ..112]).fill(f32::NAN);
    let (_, predictions) = run_simulation(&table, build_config(Policy::Adaptive));
    let Outcomes::Classification(labels) = &table.outcomes else { panic!() };
    let mut score = PredictionMetrics::default();
    for prediction in &predictions[1_800..] {
        assert_eq!(
            prediction
                .devices
                .values()
                .filter(|&&contribution| contribution == Contribution::Nothing)
                .count(),
            3
        );
        let label = labels[600 + prediction.round.0 as usize].clone().unwrap();
        score.record(prediction, &Label::Class(label));
    }
    assert!(score.calibration_error().unwrap() < 0.07, "{score:?}");
}

#[test]
fn late_sparse_labels_recall_slices() {
    let label_schedule = LabelSchedule { delay: 1_000, fraction: 0.2, spans: None };
    let (report, _) = run_simulation(
        &site::generate_table(6_000),
        SimulationConfig { label_schedule, ..build_config(Policy::Adaptive) },
    );
    let [mistakes, others] =
        [SliceReason::Mistake, SliceReason::Spare].map(|reason| report.sent_by_reason[&reason]);
    assert!(mistakes > 0.0 && mistakes + others > 0.05, "{mistakes}, {others}");
    assert!(report.test_accuracy.unwrap() > report.first_test_accuracy.unwrap() + 0.2);
}

#[test]
fn extreme_features_preserve_accuracy() {
    let (plain, mut extreme) = (site::generate_table(3_000), site::generate_table(3_000));
    extreme.values.column_mut(0).mapv_inplace(|value| 1e9 + 1e3 * value);
    extreme.values.column_mut(1).fill(7.0);
    extreme.values.slice_mut(ndarray::s![..;97, 2]).fill(1e30);
    for policy in [Policy::Adaptive, Policy::Passive, Policy::Local] {
        let [plain, extreme] = [&plain, &extreme]
            .map(|table| run_simulation(table, build_config(policy)).0.live_accuracy.unwrap());
        assert!(extreme > plain - 0.04, "{policy}: {extreme} against {plain}");
    }
}

#[test]
fn faulty_device_is_excluded_until_recovery() {
    let healthy = site::generate_table(4_000);
    let faulty_cells = ndarray::s![1_400..2_400, ..48];
    let [mut absent, mut stuck, mut garbage] = [healthy.clone(), healthy.clone(), healthy];
    absent.values.slice_mut(faulty_cells).fill(f32::NAN);
    stuck.values.slice_mut(faulty_cells).fill(1.5);
    garbage.values.slice_mut(faulty_cells).mapv_inplace(|value| (value * 1e4).sin() * 1e6);
    let absent_accuracy =
        run_simulation(&absent, build_config(Policy::Adaptive)).0.live_accuracy.unwrap();
    for table in [stuck, garbage] {
        let (report, predictions) = run_simulation(&table, build_config(Policy::Adaptive));
        let contribution = |round: usize| predictions[round].devices[&"vibration".parse().unwrap()];
        // The report of the recovery may include the three rounds before it.
        assert_eq!(
            (1_200..1_997).find(|&round| contribution(round) != Contribution::Nothing),
            None
        );
        assert!(
            (0..1_000)
                .chain(2_100..2_800)
                .all(|round| contribution(round) != Contribution::Nothing)
        );
        assert!(report.live_accuracy.unwrap() > absent_accuracy - 0.04);
    }
}

#[test]
fn diverged_model_is_not_published() {
    let table = site::generate_table(4_000);
    let stable = Scenario::new(&table, build_config(Policy::Passive)).unwrap();
    let mut divergent = build_config(Policy::Passive);
    divergent.training = TrainingConfig { rate: 1.0, batch_steps: 60, ..divergent.training };
    let divergent = Scenario::new(&table, divergent).unwrap();
    let example = |row| {
        let origin = Origin::Round(Round(row as u64));
        Example { origin, ..table::build_examples(&table, row..row + 1).remove(0) }
    };
    let first =
        TrainingJob::from_examples(stable.plan(), 0, (0..3_000).map(example).collect()).run();
    let mut devices = SimulatedDevices::new(&divergent);
    devices.predictions = Some(Vec::new());
    let report = divergent.replay(first, &mut devices, |_, _| {}).unwrap();
    let versions = BTreeSet::from_iter(
        devices.predictions.unwrap().iter().map(|prediction| prediction.model_version),
    );
    assert_eq!(versions.len(), 1, "{report:?}");
    assert_eq!(report.test_accuracy, report.first_test_accuracy);
}
