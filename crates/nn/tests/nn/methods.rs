//! The three methods against each other, and against exact results.

use std::{iter::zip, num::NonZeroUsize};

use ndarray::Array2;
use reticent_nn::{
    Activation, Dense, InstructionSet, Method, Model, Moments, Network, OutputTransform, Predictor,
    Scratch, Sequential,
};

use crate::oracle::{ACTIVATIONS, assert_close, create_rng, generate_layers, generate_values};

pub const SAMPLE_COUNT: NonZeroUsize = NonZeroUsize::new(40_000).unwrap();

/// Asserts each sd to within a relative `tolerance`, and each mean to within that many sds.
#[track_caller]
pub fn assert_moments_close(
    actual: Moments,
    expected: Moments,
    tolerance: f64,
    case: impl std::fmt::Debug,
) {
    assert_eq!(actual.mean.len(), expected.mean.len());
    for (i, (&mean, &variance)) in zip(expected.mean, expected.variance).enumerate() {
        let sd = f64::from(variance).sqrt();
        assert_close(actual.mean[i], mean.into(), tolerance * sd + 1e-5, ("mean", i, &case));
        assert_close(actual.variance[i].sqrt(), sd, tolerance * sd + 1e-5, ("sd", i, &case));
    }
}

#[test]
fn single_layer_matches_monte_carlo() {
    let [scratch, reference_scratch] = &mut [Scratch::default(), Scratch::default()];
    for activation in ACTIVATIONS {
        let mut layers = generate_layers(&[300, 4], activation, 0.5);
        layers[0].activation = activation;
        layers[0].weights *= 0.7;
        let (network, input) = (Network::new(&layers).unwrap(), generate_values(300, 1));
        let sampled = network.predict_monte_carlo(
            &input,
            SAMPLE_COUNT,
            &mut create_rng(0),
            reference_scratch,
        );
        assert_moments_close(network.predict_diagonal(&input, scratch), sampled, 0.05, activation);
        assert_moments_close(
            network.predict_correlated(&input, scratch),
            sampled,
            0.05,
            activation,
        );
    }
}

#[test]
fn correlated_is_exact_for_linear_network() {
    let scratch = &mut Scratch::default();
    // The last has too many outputs to sweep, and a covariance of low rank.
    for widths in [&[9, 70, 3][..], &[40, 19, 44, 64], &[260, 270, 5], &[20, 50, 150]] {
        let (mut layers, input) =
            (generate_layers(widths, Activation::Identity, 0.0), generate_values(widths[0], 1));
        layers[0].dropout = 0.3;
        let weights =
            layers.iter().fold(Array2::eye(widths[0]), |product, next| product.dot(&next.weights));
        let bias = layers[1..]
            .iter()
            .fold(layers[0].bias.clone(), |product, next| product.dot(&next.weights) + &next.bias);
        let collapsed = Network::new(&[Dense { weights, bias, ..layers[0] }]).unwrap();
        for instruction_set in InstructionSet::detect_all() {
            let actual = Network::with_instruction_set(&layers, instruction_set)
                .unwrap()
                .predict_correlated(&input, scratch);
            assert_moments_close(
                actual,
                collapsed.predict_diagonal(&input, &mut Scratch::default()),
                1e-3,
                (instruction_set, widths),
            );
        }
    }
}

/// Generates layers with correlated units, as in a trained network.
fn generate_correlated_layers(outputs: usize, activation: Activation) -> Vec<Dense> {
    let mut layers = generate_layers(&[60, 80, 80, outputs], activation, 0.1);
    for layer in &mut layers[1..] {
        layer.weights.mapv_inplace(|weight| weight * 0.4 + 0.02);
    }
    layers
}

#[test]
fn correlated_is_more_accurate_than_diagonal() {
    let [scratch, reference_scratch] = &mut [Scratch::default(), Scratch::default()];
    for (outputs, activation) in
        [(5, Activation::Relu), (5, Activation::Tanh), (120, Activation::Relu)]
    {
        let network = Network::new(&generate_correlated_layers(outputs, activation)).unwrap();
        let input = generate_values(60, 1);
        let sampled = network.predict_monte_carlo(
            &input,
            SAMPLE_COUNT,
            &mut create_rng(0),
            reference_scratch,
        );
        assert_moments_close(
            network.predict_correlated(&input, scratch),
            sampled,
            0.12,
            (outputs, activation),
        );
        let compute_error = |actual: Moments| {
            zip(actual.variance, sampled.variance).map(|(a, b)| (a - b).abs()).sum::<f32>()
        };
        let (correlated, diagonal) = (
            compute_error(network.predict_correlated(&input, scratch)),
            compute_error(network.predict_diagonal(&input, scratch)),
        );
        assert!(correlated < diagonal / 2.0, "{activation:?}: {correlated} against {diagonal}");
    }
}

/// Builds predictors for the default method and for Monte Carlo.
fn build_predictors(model: &Model) -> [Predictor; 2] {
    [Method::Correlated, Method::MonteCarlo { samples: SAMPLE_COUNT, seed: 0 }]
        .map(|method| Predictor::new(model, method).unwrap())
}

#[test]
fn softmax_matches_monte_carlo() {
    for (outputs, transform) in [
        (5, OutputTransform::Softmax),
        (5, OutputTransform::LogSoftmax),
        (90, OutputTransform::LogSoftmax),
    ] {
        let model = Model::from(Sequential {
            transform,
            ..Sequential::new(&generate_correlated_layers(outputs, Activation::Relu))
        });
        let [mut actual, mut expected] = build_predictors(&model);
        let input = generate_values(60, 1);
        assert_moments_close(
            actual.predict(&input),
            expected.predict(&input),
            0.2,
            (outputs, transform),
        );
    }
}

/// Builds a classifier in which two classes depend on units that only rare masks activate.
fn build_heavy_tailed_classifier() -> Model {
    let dense = |weights, bias: &[f32], activation| Dense {
        weights,
        bias: ndarray::arr1(bias),
        dropout: 0.2,
        activation,
    };
    // Each unit sums half of the inputs: it has a mean of 20 and an sd of 1.
    let halves =
        Array2::from_shape_fn((200, 4), |(input, unit)| 0.2 * f32::from(input % 2 == unit % 2));
    let output_weights =
        ndarray::array![[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [0.0, 3.0, 0.0], [0.0, 0.0, 3.0]];
    let layers = [
        dense(halves, &[-15.0, -15.0, -21.0, -21.0], Activation::Relu),
        Dense { dropout: 0.0, ..dense(output_weights, &[11.0, 0.0, -0.5], Activation::Identity) },
    ];
    Model::from(Sequential { transform: OutputTransform::Softmax, ..Sequential::new(&layers) })
}

#[test]
fn softmax_includes_rare_masks() {
    let model = build_heavy_tailed_classifier();
    let [mut actual, mut expected] = build_predictors(&model);
    assert_moments_close(
        actual.predict(&[1.0; 200]),
        expected.predict(&[1.0; 200]),
        0.15,
        "rare masks",
    );
}

#[test]
fn softmax_is_normalised_at_any_scale() {
    for activation in ACTIVATIONS {
        for widths in [&[1, 1][..], &[1, 2], &[2, 1, 3], &[5, 20, 20, 7]] {
            for dropout in [0.0, 0.01, 0.9] {
                let layers = generate_layers(widths, activation, dropout);
                let model = Model::from(Sequential {
                    transform: OutputTransform::Softmax,
                    ..Sequential::new(&layers)
                });
                let mut predictor = Predictor::new(&model, Method::Correlated).unwrap();
                for size in [0.0, 1e-20, 1e-3, 1.0, -30.0, 1e4, 1e12] {
                    let actual = predictor.predict(&vec![size; widths[0]]);
                    let case = (activation, widths, dropout, size, actual);
                    assert_close(actual.mean.iter().sum(), 1.0, 1e-4, case);
                    assert!(actual.variance.iter().all(|v| (0.0..0.26).contains(v)), "{case:?}");
                }
            }
        }
    }
}

#[test]
fn batch_equals_single_rows() {
    let [batch_scratch, row_scratch] = &mut [Scratch::default(), Scratch::default()];
    // One layer is large enough to be stored in 16 bits.
    let layers = generate_layers(&[7, 44, 19, 300, 243, 70, 3], Activation::Relu, 0.2);
    let inputs = generate_values(7 * 101, 1);
    for instruction_set in InstructionSet::detect_all() {
        let (network, mut rows) =
            (Network::with_instruction_set(&layers, instruction_set).unwrap(), inputs.chunks(7));
        network.predict_diagonal_batch(&inputs, batch_scratch, |actual| {
            assert_eq!(
                actual,
                network.predict_diagonal(rows.next().unwrap(), row_scratch),
                "{instruction_set}"
            );
        });
        assert_eq!(rows.next(), None);
    }
}

#[test]
fn zero_dropout_equals_forward_pass() {
    for activation in ACTIVATIONS {
        for widths in [&[5, 3][..], &[5, 20, 3], &[5, 20, 100]] {
            let (layers, input) = (generate_layers(widths, activation, 0.0), generate_values(5, 1));
            let plain = layers.iter().fold(ndarray::arr1(&input), |x, layer| {
                (x.dot(&layer.weights) + &layer.bias).mapv(|sum| layer.activation.apply(sum))
            });
            let expected = Moments { mean: &plain.to_vec(), variance: &vec![0.0; plain.len()] };
            let single_pass = Method::MonteCarlo { samples: NonZeroUsize::MIN, seed: 0 };
            for method in [Method::Correlated, Method::Diagonal, single_pass] {
                let mut predictor = Predictor::new(&Model::new(&layers), method).unwrap();
                assert_moments_close(
                    predictor.predict(&input),
                    expected,
                    0.0,
                    (method, activation, widths),
                );
            }
        }
    }
}

#[test]
fn nan_input_does_not_persist_in_scratch() {
    let scratch = &mut Scratch::default();
    let large = Network::new(&generate_layers(&[40, 50, 90], Activation::Tanh, 0.1)).unwrap();
    let small = Network::new(&generate_layers(&[3, 5, 2], Activation::Relu, 0.1)).unwrap();
    assert!(large.predict_correlated(&[f32::NAN; 40], scratch).mean[0].is_nan());
    assert_eq!(
        small.predict_correlated(&[1.0; 3], scratch),
        small.predict_correlated(&[1.0; 3], &mut Scratch::default())
    );
}

#[test]
fn reused_scratch_does_not_allocate() {
    for outputs in [5, 90] {
        let network =
            Network::new(&generate_layers(&[8, 30, outputs], Activation::Tanh, 0.1)).unwrap();
        let mut scratch = Scratch::default();
        let mut run = || {
            network.predict_diagonal(&[1.0; 8], &mut scratch);
            network.predict_correlated(&[1.0; 8], &mut scratch);
            network.predict_monte_carlo(
                &[1.0; 8],
                NonZeroUsize::MIN,
                &mut create_rng(0),
                &mut scratch,
            );
        };
        (0..4).for_each(|_| run());
        assert_eq!(allocation_counter::measure(|| (0..4).for_each(|_| run())).count_total, 0);
    }
}
