//! Faults during a replay of har cost little accuracy. The seeds fix every fault's time.
//!
//! `tests/system/faults/test_replays.py` injects the same faults into real daemons, and checks
//! that no data is lost. Here, a coordinator or broker restart is modelled as a link outage.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_edge::{Edge, Event, MemoryStore};
use reticent_fusion::Prediction;
use reticent_lab::{DeviceInput, Devices, LabelSchedule, Scenario, SimulationConfig, Traffic};
use reticent_signal::{Table, TableOptions};

const SEEDS: Range<u64> = 0..3;
/// The maximum difference in mean test accuracy from the replays without faults.
const TOLERANCE: f64 = 0.015;
/// The readings that an agent loses to one kill. 150 kills then cost 6% of har's readings, as they
/// do with real daemons at 120 rounds a second.
const ROUNDS_LOST_PER_KILL: u64 = 19;

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    agent_kills: usize,
    /// The number of times that every device loses its connection.
    outages: usize,
    outage_rounds: u64,
}

struct FaultyDevice {
    edge: Edge<MemoryStore>,
    features: Vec<String>,
    is_connected: bool,
    /// The rounds in which the agent is not running.
    downtimes: Vec<Range<u64>>,
}

impl FaultyDevice {
    fn step(&mut self, now: Duration, input: &DeviceInput, is_link_up: bool) -> Vec<Bytes> {
        let mut uplink = self.set_link(now, is_link_up);
        for message in input.messages.iter().filter(|_| is_link_up) {
            uplink.extend(self.edge.handle(now, Event::Message(message)));
        }
        for &(round, values) in &input.slices {
            match self.downtimes.iter().find(|downtime| downtime.contains(&round.0)) {
                None => uplink.extend(self.edge.handle(now, Event::Slice(round, values))),
                Some(downtime) if downtime.start == round.0 => {
                    let store = std::mem::take(self.edge.store());
                    self.edge = Edge::new(self.features.clone(), store, round.0);
                    self.is_connected = false;
                }
                Some(_) => {}
            }
        }
        uplink.extend(self.edge.handle(now, Event::Tick));
        uplink.extend(self.set_link(now, is_link_up));
        if is_link_up { uplink } else { Vec::new() }
    }

    fn set_link(&mut self, now: Duration, is_up: bool) -> Vec<Bytes> {
        match (std::mem::replace(&mut self.is_connected, is_up), is_up) {
            (false, true) => self.edge.handle(now, Event::Connected),
            (true, false) => self.edge.handle(now, Event::Disconnected),
            _ => Vec::new(),
        }
    }
}

struct FaultyFleet {
    devices: Vec<FaultyDevice>,
    outages: Vec<Range<Duration>>,
}

impl FaultyFleet {
    fn new(scenario: &Scenario, period: Duration, faults: Faults, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut sample_rounds = |length: u64| {
            let start = rng.random_range(1..scenario.round_count() - length);
            start..start + length
        };
        let mut devices =
            Vec::from_iter(scenario.devices().map(|(_, features, seed)| FaultyDevice {
                edge: Edge::new(features.to_vec(), MemoryStore::default(), seed),
                features: features.to_vec(),
                is_connected: false,
                downtimes: Vec::new(),
            }));
        for index in (0..devices.len()).cycle().take(faults.agent_kills) {
            devices[index].downtimes.push(sample_rounds(ROUNDS_LOST_PER_KILL));
        }
        let outages = (0..faults.outages)
            .map(|_| sample_rounds(faults.outage_rounds))
            .map(|rounds| period * rounds.start as u32..period * rounds.end as u32)
            .collect();
        FaultyFleet { devices, outages }
    }
}

impl Devices for FaultyFleet {
    fn step(&mut self, now: Duration, inputs: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        let is_link_up = !self.outages.iter().any(|outage| outage.contains(&now));
        let steps = self.devices.iter_mut().zip(&inputs);
        Ok(steps.map(|(device, input)| device.step(now, input, is_link_up)).collect())
    }

    fn publish(&mut self, _: &Prediction) -> Result<()> {
        Ok(())
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        Ok(vec![Traffic::default(); self.devices.len()])
    }

    /// Keeps every round, so that frames delayed by an outage are still stored.
    fn history_rounds(&self) -> usize {
        usize::MAX
    }
}

/// Returns the final model's accuracy on the test rows, averaged over `SEEDS`.
fn compute_mean_accuracy(table: &Table, faults: Faults) -> f64 {
    let accuracies = Vec::from_iter(SEEDS.map(|seed| {
        let label_schedule = LabelSchedule { delay: 100, ..LabelSchedule::default() };
        let config = SimulationConfig { label_schedule, seed, ..SimulationConfig::default() };
        let scenario = Scenario::new(table, config).expect("the scenario is valid");
        let mut fleet = FaultyFleet::new(&scenario, table.period, faults, seed);
        let report = scenario.replay(scenario.train_first_model(), &mut fleet, |_, _| {});
        report.expect("the replay completes").test_accuracy.expect("har has test rows")
    }));
    println!("{faults:?}: {accuracies:.4?}");
    accuracies.iter().sum::<f64>() / accuracies.len() as f64
}

#[test]
#[ignore = "needs RETICENT_SHARED"]
fn faults_preserve_test_accuracy() {
    let shared = PathBuf::from(std::env::var_os("RETICENT_SHARED").unwrap());
    let (har, _) = Table::read(&shared.join("data/har.csv.gz"), &TableOptions::default()).unwrap();
    let expected = compute_mean_accuracy(&har, Faults::default());
    let random_kills = Faults { agent_kills: 150, outages: 50, outage_rounds: 30 };
    let broker_failure = Faults { agent_kills: 0, outages: 1, outage_rounds: 1_200 };
    for faults in [random_kills, broker_failure] {
        let actual = compute_mean_accuracy(&har, faults);
        assert!((actual - expected).abs() <= TOLERANCE, "{faults:?}: {actual} against {expected}");
    }
}
