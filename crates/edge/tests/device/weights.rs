//! Weights from a coordinator that has lost or restored its state.

use ndarray::{Array1, Array2};
use reticent_edge::{Event, Store};
use reticent_model::{Branch, OutputSpec, Scaling, Triggers, WeightUpdate};
use reticent_nn::{Activation, Dense};
use reticent_protocol::{Chunk, Command, ModelVersion, encode};

use crate::harness::{Harness, START};

/// Sends a one-layer branch as `version`, and returns its checksum.
fn push_weights(harness: &mut Harness, version: u32) -> u32 {
    let layer = Dense {
        weights: Array2::from_elem((1, 2), version as f32),
        bias: Array1::zeros(2),
        dropout: 0.0,
        activation: Activation::Identity,
    };
    let branch = Branch {
        scaling: Scaling::from_moments(vec![0.0], vec![100.0]),
        layers: vec![layer],
        output_spec: OutputSpec::Classification(2),
        triggers: Triggers::default(),
    };
    let bytes = encode(&WeightUpdate::encode_exact(&branch).0);
    let (version, total) = (ModelVersion(version), bytes.len() as u32);
    harness.send_commands(vec![Command::Weights(Chunk { version, offset: 0, total, bytes })]);
    branch.compute_checksum()
}

#[test]
fn lower_version_is_accepted() {
    let mut harness = Harness::join(START, 1, 1);
    for version in [7, 1] {
        push_weights(&mut harness, version);
        assert_eq!(harness.edge.branch().unwrap().version, ModelVersion(version));
    }
}

#[test]
fn discarding_weights_restores_exact_slices() {
    let mut harness = Harness::join(START, 4, 1);
    (harness.config.compact, harness.config.verdicts) = (true, true);
    harness.handle(Event::Connected);
    let (version, checksum) = (ModelVersion(7), push_weights(&mut harness, 7));
    harness.handle(Event::Disconnected);
    harness.run(10);

    harness.send_commands(vec![Command::DiscardWeights { version, checksum: !checksum }]);
    assert!(harness.edge.branch().is_some());
    harness.send_commands(vec![Command::DiscardWeights { version, checksum }]);
    assert!(harness.edge.branch().is_none() && harness.edge.store().load_weights().is_none());

    harness.handle(Event::Connected);
    harness.run(2);
    harness.assert_sent(12);
    for body in harness.iter_frames() {
        assert!(body.version.is_none() && body.verdicts.iter().all(Option::is_none));
    }
}
