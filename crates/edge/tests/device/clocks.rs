//! Wrong clocks, clock steps and reboots.

use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_edge::{Event, Store};
use reticent_protocol::{Command, Round};

use crate::harness::{DAY, HOUR, Harness, START, get_reading};

#[test]
fn skewed_device_uses_fleet_rounds() {
    for device_time in [START + 1, START - HOUR, START + HOUR, 0] {
        let mut harness = Harness::join(device_time, 5, 1);
        harness.run(20);
        harness.assert_sent(20);
    }
}

#[test]
fn rounds_after_reboot_are_renumbered() {
    for device_time in [0, START - 600, START + 70, START + HOUR, START + DAY, 30_000 * DAY] {
        let mut harness = Harness::join(START, 5, 1);
        harness.run(10);
        harness.reboot(device_time);
        harness.run(43);
        harness.assert_sent(10);
        harness.handle(Event::Connected);
        harness.run(7);
        // The round in progress at the reboot is skipped.
        harness.assert_sent(59);
        assert_eq!(harness.edge.store().load_slice(Round(START + 80)), Some(vec![80.0]));
    }
}

#[test]
fn two_reboots_with_correct_clock_keep_exact_rounds() {
    let mut harness = Harness::join(START, 4, 1);
    for seconds in [11, 12] {
        harness.reboot(harness.real_time + 60);
        harness.run(seconds);
    }
    harness.handle(Event::Connected);
    harness.run(1);
    harness.assert_sent(22);
}

#[test]
fn two_reboots_without_clock_estimate_first_boot() {
    let mut harness = Harness::join(START, 1, 1);
    harness.reboot(0);
    harness.run(11);
    harness.reboot(0);
    harness.run(6);
    harness.restart();
    harness.run(5);
    harness.handle(Event::Connected);
    // The error of the first boot's rounds is the downtime before it.
    assert_eq!(harness.list_dating_errors(), [[-60; 10], [0; 10]].concat());
}

#[test]
fn stale_coordinator_is_advanced() {
    for lag in [10, 600, 2 * HOUR, 3 * DAY] {
        let mut harness = Harness::join(START - HOUR, 1, 1);
        harness.handle(Event::Disconnected);
        harness.run(30);
        harness.coordinator_error = -(lag as i64);
        harness.handle(Event::Connected);
        harness.run(10);
        harness.assert_sent(40);
        assert_eq!(harness.coordinator_error, 0);
    }
}

#[test]
fn stale_coordinator_makes_room_for_rebooted_device() {
    let mut harness = Harness::join(START, 1, 1);
    harness.reboot(0);
    harness.run(101);
    harness.coordinator_error = -161;
    harness.handle(Event::Connected);
    harness.run(10);
    assert_eq!(harness.list_dating_errors(), [-61; 110]);
}

#[test]
fn rejected_claim_renumbers_history() {
    let mut harness = Harness::join(START, 1, 1);
    harness.handle(Event::Disconnected);
    harness.run(10);
    (harness.coordinator_error, harness.accepts_claims) = (-3 * DAY as i64, false);
    harness.handle(Event::Connected);
    harness.run(10);
    assert_eq!(harness.list_dating_errors(), [-3 * DAY as i64; 20]);
    assert_eq!(harness.edge.store().load_slice(Round(START - 3 * DAY + 4)), Some(vec![4.0]));
}

#[test]
fn drift_is_corrected_without_claim() {
    let mut harness = Harness::join(START, 1, 1);
    harness.handle(Event::Disconnected);
    harness.device_time += DAY + 8;
    harness.real_time += DAY;
    harness.handle(Event::Connected);
    harness.run(10);
    harness.assert_sent(10);
    assert_eq!(harness.coordinator_error, 0);
}

#[test]
fn forward_step_causes_no_burst() {
    let mut harness = Harness::join(START, 1, 1);
    harness.run(10);
    harness.coordinator_error = DAY as i64;
    harness.handle(Event::Connected);
    harness.run(10);
    assert_eq!(harness.list_dating_errors(), [[0; 10], [DAY as i64; 10]].concat());
    assert_eq!(harness.edge.store().outbox_range().end, 21);
}

#[test]
fn unsolicited_time_is_ignored() {
    let mut harness = Harness::join(START, 1, 1);
    let (request_time, fleet_time) = (Duration::from_secs(START), Duration::ZERO);
    harness.send_commands(vec![Command::FinalClock { request_time, fleet_time }]);
    harness.run(3);
    harness.assert_sent(3);
}

#[test]
fn random_clock_faults_keep_every_slice_in_order() {
    for seed in 0..500 {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut harness = Harness::join(START, rng.random_range(1..6), 1);
        for _ in 0..12 {
            let device_times = [0, harness.real_time + 60, START - HOUR, START + 30_000 * DAY];
            let steps = [-2 * HOUR as i64, -600, -20, 20, DAY as i64];
            match rng.random_range(0..6) {
                0 | 1 => harness.reboot(device_times[rng.random_range(0..device_times.len())]),
                2 => harness.restart(),
                3 => harness.coordinator_error += steps[rng.random_range(0..steps.len())],
                _ => harness.handle(Event::Connected),
            }
            harness.run(rng.random_range(0..20));
        }
        harness.handle(Event::Disconnected);
        harness.edge.flush(Duration::from_secs(harness.device_time));
        harness.handle(Event::Connected);
        assert_eq!(harness.list_dating_errors().len(), harness.stored_count, "seed {seed}");
        let mut slices = Vec::from_iter(harness.iter_frames().flat_map(|body| &body.slices));
        slices.sort_by_key(|(round, _)| *round);
        let is_ordered = slices.is_sorted_by(|(earlier_round, earlier), (later_round, later)| {
            earlier_round < later_round && get_reading(earlier) < get_reading(later)
        });
        assert!(is_ordered, "seed {seed}");
    }
}
