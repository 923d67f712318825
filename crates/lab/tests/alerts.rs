//! Alerts, contributions and device values of simulated fleets.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use ndarray::{Array2, s};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use reticent_fusion::{Alert, AlertKind, Archive, Prediction};
use reticent_lab::{
    DeviceInput, Devices, FrameSnapshot, LabelSchedule, Report, Scenario, SimulatedDevices,
    SimulationConfig, Traffic,
};
use reticent_learn::TrainingConfig;
use reticent_model::Label;
use reticent_protocol::Round;
use reticent_signal::{DeviceColumns, Outcomes, Split, Table, TableOptions};

const INIT_ROWS: usize = 600;
const BOARDS: [&str; 3] = ["bearing", "motor", "flow"];
const FEATURES: [&str; 3] = ["rms", "peak", "temperature"];
/// The frame of a site with the default settings, whose `rounds.max_delay` is 5 rounds.
const FRAME_ROUNDS: u32 = 4;

/// Simulated devices, and what the coordinator published during their replay.
struct Recorder {
    devices: SimulatedDevices,
    predictions: Vec<Prediction>,
    /// Oldest first.
    alerts: Vec<Alert>,
    /// By alert id, the round after the one whose prediction raised the alert.
    raise_rounds: BTreeMap<u64, Round>,
}

impl Devices for Recorder {
    fn step(&mut self, now: Duration, inputs: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        self.devices.step(now, inputs)
    }

    fn publish(&mut self, prediction: &Prediction) -> Result<()> {
        self.predictions.push(prediction.clone());
        Ok(())
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        self.devices.traffic()
    }

    fn pause(&mut self, snapshot: FrameSnapshot) -> Result<Vec<(Round, Label)>> {
        for alert in snapshot.fusion.list_open_alerts() {
            self.raise_rounds.entry(alert.id).or_insert(snapshot.next_round);
        }
        if snapshot.is_last {
            self.alerts = snapshot.archive.load_alerts(Round(0)..Round(u64::MAX), usize::MAX);
            self.alerts.reverse();
        }
        Ok(Vec::new())
    }
}

fn record_replay(scenario: &Scenario) -> (Report, Recorder) {
    let mut recorder = Recorder {
        devices: SimulatedDevices::new(scenario),
        predictions: Vec::new(),
        alerts: Vec::new(),
        raise_rounds: BTreeMap::new(),
    };
    (scenario.replay(scenario.train_first_model(), &mut recorder, |_, _| {}).unwrap(), recorder)
}

/// Three boards whose features are 1 with 5% of noise, half of which is autocorrelated. Every row
/// is labelled `normal`.
fn generate_normal_table(round_count: usize, seed: u64) -> Table {
    let (row_count, mut rng) = (INIT_ROWS + round_count, Xoshiro256PlusPlus::seed_from_u64(seed));
    let mut levels = [0.0; BOARDS.len() * FEATURES.len()];
    let values = Array2::from_shape_fn((row_count, levels.len()), |(_, column)| {
        let [innovation, noise] = [(); 2].map(|()| rng.sample::<f32, _>(StandardNormal));
        levels[column] = 0.8 * levels[column] + 0.6 * innovation;
        1.0 + 0.035 * (levels[column] + noise)
    });
    let to_device = |(index, name): (usize, &str)| DeviceColumns {
        name: name.to_owned(),
        features: FEATURES.map(str::to_owned).into(),
        columns: index * FEATURES.len()..(index + 1) * FEATURES.len(),
    };
    let to_split = |row| if row < INIT_ROWS { Split::Init } else { Split::Stream };
    Table {
        devices: BOARDS.into_iter().enumerate().map(to_device).collect(),
        values,
        outcomes: Outcomes::Classification(vec![Some("normal".into()); row_count]),
        rounds: (0..row_count as u64).collect(),
        period: Duration::from_secs(1),
        start: None,
        splits: (0..row_count).map(to_split).collect(),
    }
}

fn scale_feature(table: &mut Table, rounds: Range<usize>, column: usize, factor: f32) {
    let rows = INIT_ROWS + rounds.start..INIT_ROWS + rounds.end;
    table.values.slice_mut(s![rows, column]).mapv_inplace(|value| factor * value);
}

fn build_config() -> SimulationConfig {
    let training = TrainingConfig { first_steps: 200, ..TrainingConfig::default() };
    SimulationConfig { training, frame_rounds: FRAME_ROUNDS, ..SimulationConfig::default() }
}

fn replay_unlabelled(table: &Table) -> Recorder {
    let label_schedule = LabelSchedule { fraction: 0.0, ..LabelSchedule::default() };
    let config = SimulationConfig { label_schedule, ..build_config() };
    record_replay(&Scenario::new(table, config).unwrap()).1
}

#[test]
fn tenfold_rise_is_one_alert_that_names_the_feature() {
    for (seed, column, start) in [(0, 0, 500), (1, 4, 501), (2, 8, 502)] {
        let mut table = generate_normal_table(1_000, seed);
        scale_feature(&mut table, start..start + 200, column, 10.0);
        let Recorder { alerts, raise_rounds, predictions, .. } = replay_unlabelled(&table);
        let [alert] = &alerts[..] else { panic!("expected one alert, got {alerts:?}") };
        let (board, feature) = (BOARDS[column / 3], FEATURES[column % 3]);
        assert_eq!(alert.kind, AlertKind::Unfamiliar);
        assert_eq!(alert.device.as_ref().unwrap().as_str(), board);
        assert!(alert.reason.starts_with(&format!("{board}.{feature} is ")), "{alert:?}");
        let [reading] = &alert.features[..] else { panic!("expected one feature in {alert:?}") };
        assert!(reading.value > 8.0 && reading.usual.low > 0.8 && reading.usual.high < 1.2);

        let start = Round(start as u64);
        let (delay, duration) =
            (raise_rounds[&alert.id].since(start), alert.end_round.unwrap().since(start));
        println!("raised after {delay} rounds, ended after {duration}: {}", alert.reason);
        // Each prediction is published within `rounds.max_delay`.
        assert!(delay <= 5 && (200..240).contains(&duration));
        let contributions = &predictions[start.0 as usize + 100].contributions;
        assert_eq!(*contributions, [(board.parse().unwrap(), 1.0)].into());
    }
}

#[test]
fn isolated_odd_rounds_raise_no_alert() {
    let mut table = generate_normal_table(3_000, 3);
    (1..10).for_each(|index| scale_feature(&mut table, 301 * index..301 * index + 1, 0, 10.0));
    let Recorder { alerts, predictions, .. } = replay_unlabelled(&table);
    assert!(predictions[301].unfamiliar);
    assert_eq!(alerts, []);
}

#[test]
fn day_of_normal_running_raises_at_most_one_alert() {
    let Recorder { alerts, predictions, .. } = replay_unlabelled(&generate_normal_table(86_400, 4));
    let unfamiliar_count = predictions.iter().filter(|prediction| prediction.unfamiliar).count();
    println!("{} alerts and {unfamiliar_count} unfamiliar rounds", alerts.len());
    assert!(predictions.len() >= 86_400 && alerts.len() <= 1, "{alerts:?}");
}

#[test]
fn stuck_sensor_is_one_fault_alert() {
    let mut table = generate_normal_table(2_500, 5);
    table.values.slice_mut(s![INIT_ROWS + 1_000..INIT_ROWS + 2_000, 3..6]).fill(0.0);
    let mut alerts = replay_unlabelled(&table).alerts;
    alerts.retain(|alert| alert.kind == AlertKind::SensorFault);
    let [alert] = &alerts[..] else { panic!("expected one alert, got {alerts:?}") };
    assert_eq!(alert.reason, "the readings of motor have stopped changing");
    assert!(alert.end_round >= Some(Round(2_000)));
}

#[test]
fn only_informative_device_has_value_and_explains_alarm() {
    let mut table = generate_normal_table(2_000, 6);
    let is_fault = |row: usize| row / 50 % 2 == 1;
    let rows = 0..table.splits.len();
    rows.clone().filter(|&row| is_fault(row)).for_each(|row| table.values[(row, 3)] += 1.0);
    let to_label = |row| Some(if is_fault(row) { "overload" } else { "normal" }.into());
    table.outcomes = Outcomes::Classification(rows.map(to_label).collect());
    let config = SimulationConfig { alarms: vec!["overload".into()], ..build_config() };
    let (report, Recorder { alerts, predictions, .. }) =
        record_replay(&Scenario::new(&table, config).unwrap());

    let losses = report.devices.iter().map(|device| device.value.unwrap().accuracy_loss.unwrap());
    let losses = Vec::from_iter(losses);
    assert!(losses[1] > 0.3 && losses[0].abs().max(losses[2].abs()) < 0.05, "{losses:?}");
    let motor = "motor".parse().unwrap();
    let shares = predictions.iter().flat_map(|prediction| prediction.contributions.get(&motor));
    let mean_share = shares.sum::<f32>() / predictions.len() as f32;
    assert!(mean_share > 0.8, "{mean_share}");
    assert_eq!(alerts.len(), 20, "{alerts:?}");
    for alert in alerts {
        assert!(alert.reason.starts_with("overload is predicted: motor.rms is "), "{alert:?}");
        assert!(alert.features[0].usual.high < 1.2, "the range must exclude the alarm class");
    }
}

/// Prints the table of docs/benchmarks.md, and returns the totals of its columns.
fn count_cwru_alerts(classes: &[&str]) -> [usize; 5] {
    let shared_directory = PathBuf::from(std::env::var_os("RETICENT_SHARED").unwrap());
    let path = shared_directory.join("data/cwru.csv.gz");
    let (table, _) = Table::read(&path, &TableOptions::default()).unwrap();
    let Outcomes::Classification(labels) = &table.outcomes else { panic!("expected classes") };
    let mut totals = [0; 5];
    println!("| class | events | missed | repeated | false | other kinds |");
    for &class in classes {
        let config = SimulationConfig { alarms: vec![class.into()], ..SimulationConfig::default() };
        let scenario = Scenario::new(&table, config).unwrap();
        let is_event = |round: u64| {
            let row = scenario.stream_rows().get(round as usize);
            row.is_some_and(|&row| labels[row].as_deref() == Some(class))
        };
        let rounds = Vec::from_iter((0..scenario.round_count()).filter(|&round| is_event(round)));
        let events = Vec::from_iter(rounds.chunk_by(|round, next| round + 1 == *next));
        let (alarms, others): (Vec<_>, Vec<_>) = (record_replay(&scenario).1.alerts.into_iter())
            .partition(|alert| alert.kind == AlertKind::Alarm);
        // An alert counts for the first event that it overlaps, so one that spans two misses one.
        let (mut alert_counts, mut false_count) = (vec![0_usize; events.len()], 0);
        for alert in alarms {
            let span = alert.start_round.0..alert.end_round.map_or(u64::MAX, |round| round.0);
            match events.iter().position(|event| event.iter().any(|round| span.contains(round))) {
                Some(index) => alert_counts[index] += 1,
                None => false_count += 1,
            }
        }
        let missed_count = alert_counts.iter().filter(|&&count| count == 0).count();
        let repeat_count = alert_counts.iter().map(|count| count.saturating_sub(1)).sum();
        let row = [events.len(), missed_count, repeat_count, false_count, others.len()];
        println!("| {class} | {} |", row.map(|count| count.to_string()).join(" | "));
        totals.iter_mut().zip(row).for_each(|(total, count)| *total += count);
    }
    totals
}

#[test]
#[ignore = "needs the benchmark tables in RETICENT_SHARED"]
fn cwru_event_raises_one_alert() {
    let [events, missed, repeated, false_count, _] = count_cwru_alerts(&["ir007", "or014"]);
    assert!(events > 50 && (missed, repeated) == (0, 0) && false_count <= events / 10);
    // The model confuses this class with others, so some events have no alarm round at all.
    let [events, missed, repeated, false_count, _] = count_cwru_alerts(&["b021"]);
    assert!(repeated == 0 && missed <= events / 10 && false_count <= events / 2);
}
