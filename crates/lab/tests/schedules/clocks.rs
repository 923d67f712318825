//! Schedules in which the coordinator's wall clock steps, and the coordinator and the devices restart
//! with wrong clocks.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rayon::prelude::*;
use reticent_edge::Store;
use reticent_fusion::Policy;
use reticent_protocol::Round;

use crate::fleet::{Fleet, START};
use crate::network::NetworkMode;
use crate::setup::Setup;

const HOUR: i64 = 3_600;
const YEAR: i64 = 365 * 24 * HOUR;
const SKEWS: [i64; 10] =
    [0, 0, 30, -30, -600, -2 * HOUR, 24 * HOUR, -YEAR, 72 * YEAR, 100 - START.as_secs() as i64];

fn inject_clock_fault(fleet: &mut Fleet) {
    let skew = *SKEWS.choose(&mut fleet.rng).unwrap();
    let (fault, index) = (fleet.rng.random_range(0..4), fleet.rng.random_range(0..3));
    if fault == 0 {
        return fleet.devices[index].restart(fleet.now, Some(skew), fleet.rng.random());
    }
    fleet.coordinator.skew = skew;
    if fault == 1 {
        // A power cut of the whole site.
        fleet.now += Duration::from_hours(2);
        for device in &mut fleet.devices {
            device.restart(fleet.now, SKEWS.choose(&mut fleet.rng).copied(), fleet.rng.random());
        }
    }
    if fault <= 2 {
        let round_count = fleet.rng.random_range(0..40);
        fleet.run_outage(round_count);
    }
}

#[test]
fn clock_faults_lose_no_slice() {
    // Simulated devices report on whole seconds of real time. After a claim has shifted the fleet
    // clock by a fraction of a second, that is up to 0.5 s after the end of a round.
    let grace = Duration::from_millis(900);
    let setups =
        [1, 3].map(|frame_rounds| Setup::new(Policy::Passive, frame_rounds).with_grace(grace));
    (0..600).into_par_iter().for_each(|seed: u64| {
        let mut fleet = Fleet::new(&setups[seed as usize % 2], seed);
        let mode = if seed.is_multiple_of(3) { NetworkMode::Faulty } else { NetworkMode::Reliable };
        fleet.run_labelled(5, NetworkMode::Reliable);
        for _ in 0..6 {
            inject_clock_fault(&mut fleet);
            let round_count = fleet.rng.random_range(1..15);
            fleet.run_labelled(round_count, mode);
        }
        fleet.coordinator.skew = 0;
        let recorded = Vec::from_iter(fleet.devices.iter().map(|device| device.slice_count));
        fleet.drain_outboxes();
        let prediction_count = fleet.coordinator.predictions.len();
        fleet.run_unlabelled(12);
        assert!(fleet.coordinator.predictions.len() >= prediction_count + 9, "seed {seed}");
        fleet.assert_exactly_once();
        for (device, recorded_count) in fleet.devices.iter_mut().zip(recorded) {
            let sent = Vec::from_iter(device.sent_frames.values().flat_map(|body| &body.slices));
            // Only the open frame may be unsent.
            assert!(sent.len() as u64 + 2 >= device.slice_count, "seed {seed}");
            assert!(sent.len() as u64 >= recorded_count, "seed {seed}");
            let store = device.edge.store();
            assert!(
                sent.iter().all(|(round, _)| store.load_slice(*round).is_some()),
                "seed {seed}"
            );
        }
    });
}

#[test]
fn small_forward_step_does_not_interrupt_predictions() {
    let mut fleet = Fleet::new(&Setup::new(Policy::Passive, 3), 0);
    fleet.run_unlabelled(12);
    fleet.coordinator.skew = 15;
    fleet.run_unlabelled(6);
    let prediction_count = fleet.coordinator.predictions.len();
    fleet.run_unlabelled(12);
    assert_eq!(fleet.coordinator.predictions.len(), prediction_count + 12);
}

#[test]
fn stale_restart_keeps_rounds_exact() {
    let setup = Setup::new(Policy::Passive, 3);
    for skew in [-100, -600, 100 - START.as_secs() as i64] {
        let mut fleet = Fleet::new(&setup, 0);
        fleet.run_unlabelled(12);
        fleet.coordinator.skew = skew;
        fleet.run_outage(120);
        fleet.run_unlabelled(12);
        fleet.coordinator.skew = 0;
        fleet.drain_outboxes();
        fleet.assert_correct_rounds();
        let first = Round(START.as_secs());
        assert!(first.until(first + 150).all(|round| fleet.count_slices(round) == 3), "{skew}");
        assert_eq!(fleet.coordinator.clock.lead(), Duration::ZERO);
    }
}
