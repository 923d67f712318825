//! The weight updates and checksums of protocol version 2. A device and its coordinator must derive
//! the same bits from these bytes.

#![allow(clippy::unwrap_used, reason = "a panic is a test failure")]

use ndarray::{Array1, Array2};
use reticent_model::{Branch, OutputSpec, Scaling, TrainingBounds, Triggers, WeightUpdate};
use reticent_nn::{Activation, Dense};
use reticent_protocol::{decode, encode};

const EXACT_UPDATE: &str = "\
    0283b9ab970900020000803f00000040020000003f000080400204000000bf0683413c00fe010004000020c1\
    0683c13d00fe010007010201020000003f0000c03f010101000000bf0000003e01010101010000003f010101\
    000000bf0000003e020000803e010101010000003f010101000000bf0000003e03000080bf0000c040010101\
    010000003f010101000000bf0000003e04010101010000003f010101000000bf0000003e0501010101000000\
    3f010101000000bf0000003e06010102020000003f0000803e010202000000bf000000000000003e00010100\
    02fe04f80c0a000000";
const QUANTISED_UPDATE: &str = "\
    028af8875a01020000803f00000040020000003f000080400204000000bf0683413c00fe010004000020c106\
    83c13d00fe0100000207010000003e0108c1c0403c03aaff55010000003e020000803e088180803b02ff0001\
    0000003e03000080bf0000c040088180803b02ff00010000003e04088180803b02ff00010000003e05088180\
    803b02ff00010000003e06088180803b02ff00020000003e00088180803b04ffbf008001010102fe04f80c0a\
    0000";
/// A difference from the result of [`QUANTISED_UPDATE`].
const DIFFERENCE_UPDATE: &str = "\
    02b19299cc0602000701abaaaa3e01e0010000803e01c0010000803e01c0010000803e01c0010000803e01c0\
    010000803e01c002e8801a3e01f900";

/// A branch with one layer for each activation.
fn build_branch() -> Branch {
    let build_layer = |shape: (usize, usize), activation| Dense {
        weights: Array2::from_shape_fn(shape, |(row, column)| {
            0.5 + row as f32 - column as f32 / 4.0
        }),
        bias: Array1::from_shape_fn(shape.1, |column| column as f32 / 2.0 - 0.5),
        dropout: 0.125,
        activation,
    };
    let layers = vec![
        build_layer((2, 1), Activation::Relu),
        build_layer((1, 1), Activation::LeakyRelu(0.25)),
        build_layer((1, 1), Activation::Clip { min: -1.0, max: 6.0 }),
        build_layer((1, 1), Activation::Tanh),
        build_layer((1, 1), Activation::Sigmoid),
        build_layer((1, 1), Activation::TanhPieces),
        build_layer((1, 2), Activation::Identity),
    ];
    let mut bounds = TrainingBounds::default();
    bounds.extend(&[1.0, -2.0]);
    bounds.extend(&[-0.5, 3.0]);
    Branch {
        scaling: Scaling::from_moments(vec![1.0, 2.0], vec![0.5, 4.0]),
        layers,
        output_spec: OutputSpec::Regression(1),
        triggers: Triggers { bounds, ..Triggers::default() },
    }
}

/// Asserts that `update` is encoded as `text`, and that `text` turns `base` into `expected`.
#[track_caller]
fn assert_update((update, expected): &(WeightUpdate, Branch), text: &str, base: Option<&Branch>) {
    assert_eq!(hex::encode(encode(update)), text);
    let decoded: WeightUpdate = decode(&hex::decode(text).unwrap()).unwrap();
    assert_eq!(decoded.apply(base).as_ref(), Ok(expected));
}

#[test]
fn exact_update() {
    let exact = WeightUpdate::encode_exact(&build_branch());
    assert_update(&exact, EXACT_UPDATE, None);
    assert_eq!(exact.1, build_branch());
}

#[test]
fn quantised_update_and_difference() {
    let mut branch = build_branch();
    (branch.output_spec, branch.triggers.alarms) = (OutputSpec::Classification(2), vec![1]);
    let first = WeightUpdate::encode_quantised(None, &branch);
    assert_update(&first, QUANTISED_UPDATE, None);
    branch.layers.iter_mut().for_each(|layer| layer.weights += 0.25);
    let difference = WeightUpdate::encode_quantised(Some(&first.1), &branch);
    assert_update(&difference, DIFFERENCE_UPDATE, Some(&first.1));
}
