//! One device against a scripted coordinator: restarts, changed settings, large frames and weights.

#![allow(clippy::unwrap_used, reason = "a panic is a test failure")]

mod clocks;
mod harness;
mod weights;

use std::time::Duration;

use reticent_edge::{Event, Store};
use reticent_protocol::UplinkMessage;

use crate::harness::{Harness, START};

#[test]
fn open_report_survives_kill_and_reboot() {
    let mut harness = Harness::join(START, 10, 1);
    harness.run(4);
    harness.restart();
    harness.handle(Event::Connected);
    harness.run(13);
    harness.assert_sent(10);
    harness.reboot(0);
    harness.run(5);
    harness.handle(Event::Connected);
    // The round in progress at the reboot is skipped.
    harness.assert_sent(21);
}

#[test]
fn flush_within_frame_sends_each_slice_once() {
    let mut harness = Harness::join(START, 10, 1);
    harness.handle(Event::Disconnected);
    harness.run(4);
    harness.edge.flush(Duration::from_secs(harness.device_time));
    harness.restart();
    harness.handle(Event::Connected);
    harness.assert_sent(4);
    harness.run(6);
    harness.assert_sent(10);
}

#[test]
fn device_without_slices_sends_heartbeats() {
    let mut harness = Harness::join(START, 10, 1);
    for _ in 0..100 {
        harness.device_time += 1;
        harness.handle(Event::Tick);
    }
    // The first frame, and one for each heartbeat of 30 rounds.
    assert_eq!(harness.edge.store().outbox_range().end, 4);
}

#[test]
fn unaccepted_features_keep_open_report() {
    let mut harness = Harness::join(START, 10, 1);
    harness.run(4);
    for feature_count in [2, 1] {
        harness.feature_count = feature_count;
        harness.reboot(0);
    }
    harness.handle(Event::Connected);
    harness.assert_sent(4);
}

#[test]
fn new_features_or_period_clear_store_on_accept() {
    for (feature_count, period) in [(2, 1), (1, 2)] {
        let mut harness = Harness::join(START, 2, 1);
        harness.handle(Event::Disconnected);
        harness.run(10);
        harness.feature_count = feature_count;
        harness.config.timing.period = Duration::from_secs(period);
        harness.restart();
        assert_eq!(harness.edge.store().outbox_range(), 0..5);
        harness.handle(Event::Connected);
        let drop_counts = harness.edge.drop_counts();
        assert_eq!((drop_counts["unusable_slices"], drop_counts["unusable_frames"]), (10, 5));
        harness.assert_sent(0);
    }
}

#[test]
fn frame_length_change_keeps_open_report() {
    let mut harness = Harness::join(START, 2, 1);
    harness.run(1);
    harness.config.timing.frame_rounds = 10;
    harness.handle(Event::Connected);
    harness.run(9);
    harness.assert_sent(10);
}

#[test]
fn oversized_frame_is_split() {
    let mut harness = Harness::join(START, 100, 4_096);
    harness.run(100);
    harness.assert_sent(100);
}

#[test]
fn missing_features_are_sent_on_change_and_accept() {
    let mut harness = Harness::join(START, 1, 3);
    let events = [&[][..], &[2], &[2]].map(Event::MissingFeatures).into_iter();
    for event in events.chain([Event::Connected, Event::MissingFeatures(&[]), Event::Connected]) {
        harness.handle(event);
    }
    let lists = harness.uplink.iter().filter_map(|message| match message {
        UplinkMessage::MissingFeatures(indices) => Some(&indices[..]),
        _ => None,
    });
    assert_eq!(Vec::from_iter(lists), [&[2][..], &[2], &[]]);
}
