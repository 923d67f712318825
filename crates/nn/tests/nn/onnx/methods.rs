//! The uncertainty methods on graphs, against Monte Carlo sampling and exact results.

use std::{iter::zip, num::NonZeroUsize};

use super::*;
use reticent_nn::{DropoutMask, InstructionSet, SamplingReason};

const MONTE_CARLO: Method =
    Method::MonteCarlo { samples: NonZeroUsize::new(10_000).unwrap(), seed: 1 };

/// Graphs from an input `d` of shape `[1, 6, 12]` to a tensor `z` of 20 values. The widths are not
/// multiples of any vector length.
const GRAPHS: [&[&str]; 9] = [
    &[
        "a = Conv d <5,6,3> <5> pads=1,0 strides=2 dilations=2",
        "b = Relu a",
        "c = Conv b <5,5,2>",
        "z = Flatten c",
    ],
    &[
        "a = Conv d <6,1,3> group=6 pads=1,1",
        "b = Elu a",
        "c = Add b d",
        "e = Conv c <10,3,3> group=2",
        "z = AveragePool e kernel_shape=5 strides=5",
    ],
    &[
        "a = Conv d <20,6,3> <20> pads=2,2",
        "b = Slice a [2] [-3] [2]",
        "c = Relu b",
        "e = Conv c <20,20,3> pads=1,1",
        "z = Slice e [4] [5] [2]",
    ],
    &["a = Conv d <5,6,5>", "b = Relu a", "z = MaxPool b kernel_shape=2 strides=2"],
    &[
        "a = Reshape d [1,2,6,6]",
        "b = Conv a <5,2,3,3>",
        "s = Sigmoid b",
        "c = Mul b s",
        "z = AveragePool c kernel_shape=2,2 strides=2,2",
    ],
    &[
        "a = Flatten d",
        "b = Gemm a <20,72> transB=1",
        "c = LayerNormalization b <20> <20>",
        "e = Gelu c",
        "z = Add b e",
    ],
    &[
        "a = Transpose d perm=2,0,1",
        "s h = GRU a <2,30,6> <2,30,10> <2,60> direction=bidirectional linear_before_reset=1",
        "z = Dropout h (0.1)",
    ],
    &["a = Transpose d perm=2,0,1", "s h = LSTM a <1,80,6> <1,80,20>", "z = Dropout h (0.1)"],
    &[
        "m = Conv d <6,6,1>",
        "a b = Split m [2,4] axis=1",
        "c = Tile a [1,2,1]",
        "e = Concat c b axis=2",
        "f = Tanh e",
        "g = Pad f [0,0,1,0,1,0] mode=reflect",
        "z = Slice g [0] [20] [2] [5]",
    ],
];

fn build_graph(lines: &[&str], mask: DropoutMask) -> Model {
    let readout = ["row = Reshape z [1,20]", "y = Gemm row <3,20> transB=1"];
    let mut model = import_text(&[1, 6, 12], &[&["d = Identity x"], lines, &readout].concat());
    model.set_dropout_at("d", 0.05, mask).unwrap();
    model
}

/// Asserts each sd to within `tolerance` relative to `expected`'s, and each mean to within four times
/// as many sds: for 0.15, the documented bounds.
#[track_caller]
fn assert_agreement(
    actual: &mut Predictor,
    expected: &mut Predictor,
    tolerance: f32,
    case: impl std::fmt::Debug,
) {
    let input = generate_values(actual.input_count(), 99);
    let (actual, expected) = (actual.predict(&input), expected.predict(&input));
    for (i, (mean, variance)) in zip(expected.mean, expected.variance).enumerate() {
        let sd = variance.sqrt();
        let errors = [actual.variance[i].sqrt() - sd, (actual.mean[i] - mean) / 4.0];
        assert!(
            errors.iter().all(|error| error.abs() <= tolerance * sd),
            "{case:?}: {actual:?}, expected {expected:?}"
        );
    }
}

#[test]
fn correlated_agrees_with_monte_carlo() {
    for lines in GRAPHS {
        for mask in [DropoutMask::Elements, DropoutMask::Axis(1)] {
            let model = build_graph(lines, mask);
            let [mut actual, mut expected] = [Method::Correlated, MONTE_CARLO]
                .map(|method| Predictor::new(&model, method).unwrap());
            assert_agreement(&mut actual, &mut expected, 0.15, (lines, mask));
        }
    }
}

#[test]
fn instruction_sets_agree() {
    for lines in GRAPHS {
        let model = build_graph(lines, DropoutMask::Axis(1));
        for method in [Method::Correlated, Method::Diagonal] {
            let mut expected = Predictor::new(&model, method).unwrap();
            for instruction_set in InstructionSet::detect_all() {
                let mut actual =
                    Predictor::with_instruction_set(&model, method, instruction_set).unwrap();
                actual.predict(&generate_values(72, 99));
                let tolerance = if actual.sampling_reason().is_some() { 0.2 } else { 1e-3 };
                assert_agreement(
                    &mut actual,
                    &mut expected,
                    tolerance,
                    (lines, method, instruction_set),
                );
            }
        }
    }
}

#[test]
fn correlated_is_exact_for_linear_graphs() {
    // Each input reaches the output twice, so y = 2 (m0 x0 + m1 x1 + m2 x2) for mask entries m.
    let lines = ["d = Dropout x (0.5)", "a = Add d d", "y = ReduceSum a"];
    let mut model = import_text(&[1, 1, 3], &lines);
    let predict_variance = |model: &Model, method| {
        Predictor::new(model, method).unwrap().predict(&[1.0, 2.0, 3.0]).variance[0]
    };
    assert_eq!(predict_variance(&model, Method::Correlated), 4.0 * 14.0);
    assert_eq!(predict_variance(&model, Method::Diagonal), 2.0 * 14.0);
    model.set_dropout_at("d", 0.5, DropoutMask::Axis(1)).unwrap();
    assert_eq!(predict_variance(&model, Method::Correlated), 4.0 * 36.0);
}

#[test]
fn overlapping_slices_of_a_convolution_are_exact() {
    // The convolution yields 1, 12, 23, 34, 40, of which the first and the last are never read.
    let lines = [
        "w = Reshape (10,1) [1,1,2]",
        "a = Conv x w pads=1,1",
        "b = Slice a [1] [3] [2]",
        "c = Slice a [2] [4] [2]",
        "y = Add b c",
    ];
    let model = import_text(&[1, 1, 4], &lines);
    assert_close(&predict_mean(&model, &[1.0, 2.0, 3.0, 4.0]), &[35.0, 57.0]);
}

#[test]
fn correlated_is_accurate_after_strong_dropout() {
    // Each of the few mask entries is influential, and at this rate its secant would be biased.
    let lines = [
        "d = Dropout x (0.5)",
        "a = MatMul d <12,32>",
        "b = Relu a",
        "c = Add a b",
        "y = MatMul c <32,6>",
    ];
    let model = import_text(&[1, 12], &lines);
    let [mut actual, mut expected] =
        [Method::Correlated, MONTE_CARLO].map(|method| Predictor::new(&model, method).unwrap());
    assert_agreement(&mut actual, &mut expected, 0.08, lines);
    assert_eq!(actual.sampling_reason(), None);
}

#[test]
fn rectifier_commutes_with_dropout() {
    let predict_variance = |lines: &[&str]| {
        let model = import_text(&[1, 1, 3], &[lines, &["y = ReduceSum b"]].concat());
        let mut predictor = Predictor::new(&model, Method::Correlated).unwrap();
        (predictor.predict(&[1.0, -2.0, 3.0]).variance[0], predictor.sampling_reason())
    };
    assert_eq!(predict_variance(&["d = Dropout x (0.5)", "b = Relu d"]), (10.0, None));
    // A second reader needs the masked values from before the rectifier.
    let (variance, reason) =
        predict_variance(&["d = Dropout x (0.5)", "a = Relu d", "b = Sub a d"]);
    assert!((variance / 4.0 - 1.0).abs() < 0.15, "{variance}");
    assert_eq!(reason, Some(SamplingReason::MaskedNonlinearity));
}

#[test]
fn dense_chain_with_dropout_before_tanh_is_sampled() {
    let lines = ["a = MatMul x <8,32>", "d = Dropout a (0.1)", "b = Tanh d", "y = MatMul b <32,3>"];
    let model = import_text(&[1, 8], &lines);
    let [mut actual, mut expected] =
        [Method::Correlated, MONTE_CARLO].map(|method| Predictor::new(&model, method).unwrap());
    assert_eq!(actual.sampling_reason(), Some(SamplingReason::MaskedNonlinearity));
    assert_agreement(&mut actual, &mut expected, 0.15, lines);
}

#[test]
fn decomposed_activations_are_fused() {
    let predict = |activation: &[&str]| {
        let lines = [
            &["d = Dropout x (0.3)", "a = MatMul d <8,8>"],
            activation,
            &["y = MatMul z (1,2,3,4,5,6,7,8)"],
        ]
        .concat();
        let mut predictor =
            Predictor::new(&import_text(&[1, 8], &lines), Method::Correlated).unwrap();
        let moments = predictor.predict(&[1.0; 8]);
        (moments.mean[0], moments.variance[0])
    };
    let gelu =
        ["b = Div a (1.4142135)", "e = Erf b", "f = Add e (1)", "g = Mul a f", "z = Mul g (0.5)"];
    assert_eq!(predict(&gelu), predict(&["z = Gelu a"]));
    assert_eq!(predict(&["s = Sigmoid a", "z = Mul s a"]), predict(&["z = Swish a"]));
}

#[test]
fn unreliable_graphs_are_sampled() {
    let cases: [(&[&str], SamplingReason); 8] = [
        (&["a = Tanh d", "z = Conv a <2,6,3>"], SamplingReason::MaskedNonlinearity),
        (
            &["s = Sub d (0.5)", "a = Relu s", "z = Conv a <2,6,3>"],
            SamplingReason::MaskedNonlinearity,
        ),
        (
            &["a = MaxPool d kernel_shape=2", "z = Conv a <2,6,2>"],
            SamplingReason::MaskedNonlinearity,
        ),
        (
            &["a = Transpose d perm=2,0,1", "s z = LSTM a <1,80,6> <1,80,20>"],
            SamplingReason::GateWithoutDropout,
        ),
        (&["a = Conv d <20,6,1>", "z = GlobalMaxPool a"], SamplingReason::WidePooling(12)),
        (
            &["a = Conv d <2,6,3>", "z = LayerNormalization a <10> <10>"],
            SamplingReason::NormalisedSequence,
        ),
        (&["a = Conv d <2,6,3>", "z = Softmax a"], SamplingReason::Operator("Softmax")),
        (&["a = Conv d <2,6,3>", "t = Tanh a", "z = Mul a t"], SamplingReason::Operator("Mul")),
    ];
    for (lines, reason) in cases {
        let model = build_graph(lines, DropoutMask::Elements);
        let [mut actual, mut expected] =
            [Method::Correlated, MONTE_CARLO].map(|method| Predictor::new(&model, method).unwrap());
        assert_eq!(actual.sampling_reason(), Some(reason));
        assert_agreement(&mut actual, &mut expected, 0.15, lines);
    }
}

#[test]
fn input_with_nonlinear_variance_is_sampled() {
    let lines = [
        "d = Dropout x (0.5)",
        "w = Reshape (1) [1,1,1]",
        "a = Conv d w",
        "p = MaxPool a kernel_shape=2 strides=2",
        "y = ReduceSum p",
    ];
    let mut predictor =
        Predictor::new(&import_text(&[1, 1, 64], &lines), Method::Correlated).unwrap();
    assert_eq!(predictor.sampling_reason(), None);
    // Each of the 32 maxima is 2 with probability 3/4, and 0 otherwise.
    let variance = predictor.predict(&[1.0; 64]).variance[0];
    assert!((variance / 24.0 - 1.0).abs() < 0.15, "{variance}");
    assert_eq!(predictor.sampling_reason(), Some(SamplingReason::NonlinearVariance("max pooling")));
}

#[test]
fn non_finite_input_does_not_affect_later_rows() {
    for lines in GRAPHS {
        let model = build_graph(lines, DropoutMask::Elements);
        let [mut reused, mut fresh] =
            [(); 2].map(|()| Predictor::new(&model, Method::Diagonal).unwrap());
        assert!(reused.predict(&[f32::NAN; 72]).mean[0].is_nan(), "{lines:?}");
        assert_agreement(&mut reused, &mut fresh, 0.0, lines);
    }
}

#[test]
fn mutated_graphs_are_rejected_or_run() {
    let (mut rng, mut run_count) = (Xoshiro256PlusPlus::seed_from_u64(0), 0);
    for lines in GRAPHS.iter().cycle().take(4_000) {
        let mut model = build_model(
            &[1, 6, 12],
            &[&["d = Dropout x (0.1)"], *lines, &["y = Identity z"]].concat(),
        );
        let graph = model.graph.as_mut().unwrap();
        let attributes = graph.nodes.iter_mut().flat_map(|node| &mut node.attributes);
        let mut integers = Vec::from_iter(
            attributes.flat_map(|attribute| attribute.ints.iter_mut().chain(&mut attribute.int)),
        );
        integers.extend(graph.initializers.iter_mut().flat_map(|tensor| &mut tensor.int64s));
        let dims = &mut graph.inputs[0]
            .kind
            .as_mut()
            .unwrap()
            .tensor
            .as_mut()
            .unwrap()
            .shape
            .as_mut()
            .unwrap()
            .dims;
        integers.extend(dims.iter_mut().flat_map(|dimension| &mut dimension.size));
        let index = rng.random_range(0..integers.len());
        *integers[index] =
            [i64::MIN, -7, -2, -1, 0, 1, 2, 3, 5, 13, i64::MAX][rng.random_range(0..11)];
        let Ok(model) = import(&model) else { continue };
        let Ok(mut predictor) = Predictor::new(&model, Method::Diagonal) else { continue };
        let output_count = predictor.output_count();
        assert_eq!(predictor.predict(&vec![1.0; predictor.input_count()]).mean.len(), output_count);
        run_count += 1;
    }
    assert!(run_count > 400, "only {run_count} mutations were valid");
}
