//! Each stored value keeps its keys and contents when it is decoded and encoded again.
//!
//! Types that are private to a program are tested beside their definitions.

use reticent_fixtures::{
    FIXTURES, Selector, assert_preserved, assert_round_trip, assert_round_trip_except, decode_cbor,
    query_column,
};
use reticent_fusion::{FleetClock, PredictionRecord};
use reticent_learn::{Example, Learner};
use reticent_model::{Label, Model};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{copy_with_fixed_clock, read_json};
use crate::harness::run_json;

/// `familiarity` is a statistic that the first training run derives from the examples.
#[test]
fn models_round_trip() {
    assert_round_trip_except::<Model>(Selector::Models, &[".familiarity"]);
}

#[test]
fn predictions_round_trip() {
    assert_round_trip::<PredictionRecord>(Selector::Predictions);
}

#[test]
fn labels_round_trip() {
    assert_round_trip::<Label>(Selector::Labels);
}

#[test]
fn learners_round_trip() {
    let recomputed =
        [".survey", ".classes", ".training.weights.familiarity", ".training.average.familiarity"];
    assert_round_trip_except::<Learner>(Selector::Learners, &recomputed);
}

#[test]
fn examples_round_trip() {
    assert_round_trip::<Example>(Selector::Examples);
}

#[test]
fn fleet_clock_round_trips() {
    #[derive(Serialize, Deserialize)]
    struct Metadata {
        timeline: FleetClock,
        #[serde(flatten)]
        other_fields: serde_json::Map<String, Value>,
    }
    assert_round_trip::<Metadata>(Selector::Part("ledger"));
}

/// `status` loads and commits the coordinator's state. It moves an unfinished job's rounds back to
/// the training queue, and advances the fleet clock, which therefore has its own test. The
/// calibrator is now fitted from stored predictions, and has no covariance. The label rate and the
/// coordinator's copy of each budget belonged to the gate of protocol 1.
#[test]
fn status_preserves_report_and_parts() {
    let parts: [(&str, &[&str]); 5] = [
        (
            "fusion",
            &[
                ".in_training",
                ".untrained",
                ".forecaster.reliability.covariance",
                ".balance.labels",
                ".balance.unlabelled",
                ".devices[].budget",
            ],
        ),
        ("profiles", &[]),
        ("score", &[]),
        ("wishes", &[]),
        ("ledger", &[".timeline"]),
    ];
    for name in FIXTURES.into_iter().filter(|&name| name != "played") {
        let fixture = copy_with_fixed_clock(name);
        let database = fixture.path().join("site/state/coordinator.db");
        let load_part = |part: &str| {
            let sql = format!("SELECT value FROM parts WHERE name = '{part}'");
            query_column::<Vec<u8>>(&database, &sql).remove(0)
        };
        let originals = parts.map(|(part, _)| decode_cbor(&load_part(part)));
        // Decoders skip CBOR's self-description tag, so only a row that was rewritten lacks it.
        query_column::<i64>(&database, "UPDATE parts SET value = unhex('d9d9f7' || hex(value))");

        let expected_status: Value = read_json(&fixture.path().join("status.json"));
        let status = run_json(fixture.path(), "status site --json");
        // `passive_bytes` is not stored: it is modelled from the current transport.
        let computed_paths = [".clock.round", ".clock.time", ".devices[].passive_bytes"];
        assert_preserved(name, &expected_status, &status, &computed_paths);
        for ((part, ignored_paths), original) in parts.into_iter().zip(originals) {
            let (location, rewritten) = (format!("{name}, {part}"), decode_cbor(&load_part(part)));
            assert!(!rewritten.is_tag(), "{location}: `status` did not rewrite the row");
            assert_preserved(&location, &original, &rewritten, ignored_paths);
        }
    }
}
