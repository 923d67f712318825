//! Devices and a coordinator on a network that drops, delays, duplicates and reorders messages, while
//! nodes restart and clocks are wrong. Each schedule is determined by its seed, which a failure prints.

#![allow(clippy::unwrap_used, reason = "a panic is a test failure")]

mod clocks;
mod coordinator;
mod device;
mod fleet;
mod network;
mod setup;

use rayon::prelude::*;
use reticent_edge::{Event as DeviceEvent, ThrottleLevel};
use reticent_fusion::{Archive, Contribution, Event, Policy, SliceReason};
use reticent_learn::{Learner, ModelConfig};
use reticent_model::Label;
use reticent_protocol::{CHUNK_BYTES, Round, encode};

use crate::fleet::Fleet;
use crate::network::NetworkMode;
use crate::setup::{Setup, build_small_model};

/// Runs 60 rounds with faults, lets the fleet recover, and checks the invariants.
fn run_fault_schedule(setup: &Setup, seed: u64) -> Fleet {
    let mut fleet = Fleet::new(setup, seed);
    fleet.run_labelled(60, NetworkMode::Faulty);
    fleet.drain_outboxes();
    fleet.assert_exactly_once();
    fleet.assert_correct_rounds();
    fleet
}

fn label_as_leak(fleet: &mut Fleet, rounds: &[Round]) {
    let labels = Vec::from_iter(rounds.iter().map(|&round| (round, Label::Class("leak".into()))));
    fleet.handle_coordinator_event(Event::Labels(&labels));
}

/// Asserts that every device's slices of the four `rounds` were recalled and trained on.
#[track_caller]
fn assert_leak_is_learned(fleet: &Fleet, rounds: &[Round]) {
    assert_eq!(Vec::from_iter(rounds.iter().map(|&round| fleet.count_slices(round))), [3; 4]);
    assert!(fleet.coordinator.fusion.model().unwrap().1.task.find_class("leak").is_some());
}

#[test]
fn invariants_hold_under_faults() {
    let policies = [Policy::Adaptive, Policy::Adaptive, Policy::Passive, Policy::Local];
    for (index, (policy, frame_rounds)) in (0..).zip(policies.into_iter().zip([1, 5, 3, 4])) {
        let setup = Setup::new(policy, frame_rounds);
        (500 * index..500 * (index + 1)).into_par_iter().for_each(|seed| {
            run_fault_schedule(&setup, seed);
        });
    }
}

#[test]
fn invariants_hold_with_alarms() {
    let setup = Setup::new(Policy::Adaptive, 10).with_alarm();
    let count_alarming_devices = |seed| {
        let fleet = run_fault_schedule(&setup, seed);
        let devices = fleet.coordinator.fusion.build_status(fleet.now).devices;
        devices.iter().filter(|device| device.slices.contains_key(&SliceReason::Alarm)).count()
    };
    assert!((0..1_000).into_par_iter().map(count_alarming_devices).sum::<usize>() > 1_000);
}

#[test]
fn new_alarm_setting_reaches_devices() {
    let setup = Setup::new(Policy::Adaptive, 5);
    let mut fleet = Fleet::new(&setup, 0);
    fleet.run_labelled(5, NetworkMode::Reliable);
    let coordinator = &mut fleet.coordinator;
    coordinator.resume(fleet.now, setup.with_alarm().plan, coordinator.clone_learner());
    let model = coordinator.fusion.find_model_to_republish().unwrap();
    coordinator.fusion.install_model(model).unwrap();
    assert!(coordinator.fusion.find_model_to_republish().is_none());
    // A silent device rejoins only at its next heartbeat.
    fleet.run_labelled(70, NetworkMode::Reliable);
    for device in &fleet.devices {
        assert_eq!(device.edge.branch().unwrap().branch.triggers.alarms.len(), 1);
    }
}

#[test]
fn throttled_device_resends_alarm_after_reconnect() {
    let setup = Setup::new(Policy::Adaptive, 50).with_alarm();
    let count_frames = |reconnects| {
        let mut fleet = Fleet::new(&setup, 0);
        fleet.run_labelled(2, NetworkMode::Reliable);
        fleet.devices[0].edge.set_throttle_level(ThrottleLevel::Reports);
        let first_sequence = fleet.devices[0].outbox_range().end;
        while fleet.devices[0].outbox_range().end == first_sequence {
            fleet.run_unlabelled(1);
        }
        if reconnects {
            fleet.devices[0].handle(fleet.now, DeviceEvent::Disconnected);
        }
        fleet.run_unlabelled(1);
        fleet.devices[0].outbox_range().end - first_sequence
    };
    assert_eq!([false, true].map(count_frames), [1, 2]);
}

#[test]
fn stale_or_missing_learner_resumes_from_published_model() {
    let setup = Setup::new(Policy::Adaptive, 5);
    let mut fleet = Fleet::new(&setup, 0);
    let mut marked_model = fleet.coordinator.fusion.model().unwrap().1.clone();
    // Adding a constant to every logit changes no prediction.
    marked_model.trunk[1].bias += 50.0;
    let stale_learner = fleet.coordinator.clone_learner();
    let mut version = fleet.coordinator.fusion.install_model(marked_model).unwrap();
    for learner in [stale_learner, Learner::new(0)] {
        fleet.coordinator.resume(fleet.now, setup.plan.clone(), learner);
        fleet.run_labelled(100, NetworkMode::Reliable);
        let (latest, model) = fleet.coordinator.fusion.model().unwrap();
        assert!(std::mem::replace(&mut version, latest) < latest && model.trunk[1].bias[0] > 40.0);
    }
}

#[test]
fn multi_chunk_weights_arrive_under_faults() {
    let model = ModelConfig { branch: vec![128, 96], ..build_small_model() };
    let setup = Setup::with_model(Policy::Local, 4, model);
    (0..16).into_par_iter().for_each(|seed| {
        for device in run_fault_schedule(&setup, seed).devices {
            assert!(encode(&device.edge.branch()).len() > 3 * CHUNK_BYTES);
        }
    });
}

#[test]
fn device_without_downlink_still_contributes() {
    let mut fleet = Fleet::new(&Setup::new(Policy::Adaptive, 5), 0);
    fleet.run_labelled(10, NetworkMode::Reliable);
    let version = fleet.devices[0].edge.branch().map(|weights| weights.version);
    let earlier_count = fleet.coordinator.predictions.len();
    fleet.devices[0].drops_downlink = true;
    fleet.run_labelled(100, NetworkMode::Reliable);

    let predictions = Vec::from_iter(fleet.coordinator.predictions.values().skip(earlier_count));
    assert!(predictions.len() >= 95);
    assert!(predictions.last().map(|prediction| prediction.model_version) > version);
    let name = &fleet.devices[0].name;
    assert!(predictions.iter().all(|prediction| prediction.devices[name] != Contribution::Nothing));
}

#[test]
fn label_recalls_slices_from_absent_devices() {
    let mut fleet = Fleet::new(&Setup::new(Policy::Adaptive, 5), 0);
    fleet.run_unlabelled(100);
    let newest_first = fleet.coordinator.predictions.keys().rev().copied();
    let rounds =
        Vec::from_iter(newest_first.filter(|&round| fleet.count_slices(round) == 0).take(4));
    fleet.devices.iter_mut().for_each(|device| device.drops_downlink = true);
    fleet.coordinator.restart(fleet.now);
    label_as_leak(&mut fleet, &rounds);

    // The devices return one at a time.
    for index in 0..3 {
        fleet.run_unlabelled(200);
        fleet.devices[index].drops_downlink = false;
    }
    // The recall waits for an acknowledgement, its reply for a heartbeat, and training for a batch.
    fleet.run_unlabelled(400);
    assert_leak_is_learned(&fleet, &rounds);
}

#[test]
fn label_recalls_slices_from_coordinator_outage() {
    let mut fleet = Fleet::new(&Setup::new(Policy::Adaptive, 1), 0);
    fleet.run_unlabelled(100);
    let start = Round(fleet.now.as_secs());
    fleet.run_outage(300);
    fleet.run_unlabelled(100);
    let is_held = |&round: &Round| {
        let evidence = fleet.coordinator.archive.load_evidence(round);
        evidence.iter().filter(|evidence| evidence.held_since.is_some()).count() == 3
    };
    let rounds = Vec::from_iter(start.until(start + 200).filter(is_held).take(4));
    label_as_leak(&mut fleet, &rounds);

    fleet.run_unlabelled(200);
    assert_leak_is_learned(&fleet, &rounds);
}

#[test]
fn unrecorded_rounds_are_recalled_once() {
    let mut fleet = Fleet::new(&Setup::new(Policy::Adaptive, 5), 0);
    let start = Round(fleet.now.as_secs() - 1_000);
    fleet.run_unlabelled(100);
    label_as_leak(&mut fleet, &Vec::from_iter(start.until(start + 4)));
    fleet.run_unlabelled(400);
    for device in &fleet.devices {
        assert_eq!(device.recalled_rounds.iter().filter(|&&round| round < start + 4).count(), 4);
    }
}

#[test]
fn predictions_are_independent_of_arrival_order() {
    let setup = Setup::new(Policy::Passive, 3);
    let collect_predictions = |mode| {
        let mut fleet = Fleet::new(&setup, 0);
        fleet.run_labelled(2, NetworkMode::Reliable);
        fleet.run_labelled(60, mode);
        fleet.run_labelled(1, NetworkMode::Reliable);
        fleet.coordinator.predictions
    };
    let in_order = collect_predictions(NetworkMode::Reliable);
    assert!(in_order.len() > 50);
    assert_eq!(collect_predictions(NetworkMode::Jitter), in_order);
}
