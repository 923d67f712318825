//! Diagonal propagation against quadrature, on every instruction set that the processor supports.

use std::assert_matches;
use std::{iter::zip, slice};

use ndarray::{Array1, Array2, Axis, array};
use reticent_nn::{Activation, Dense, Error, InstructionSet, Moments, Network, Scratch};

use crate::oracle::{self, ACTIVATIONS, assert_close, generate_layers, generate_values};

/// Checks the activation of `N(mean, sd^2)` against the `expected` mean and variance.
pub fn assert_activation_moments(activation: Activation, mean: f32, sd: f32, expected: (f64, f64)) {
    let layers = [Dense { weights: array![[1.0]], bias: array![0.0], dropout: 0.0, activation }];
    let floor = match activation {
        Activation::Tanh | Activation::Sigmoid if sd > 0.2 => 2e-5,
        Activation::Tanh | Activation::Sigmoid | Activation::TanhPieces => 1e-6,
        Activation::Clip { min, max } if (max - min).is_finite() => 1e-6,
        _ => 1e-6 * f64::from(sd * sd).max(1.0),
    };
    let tolerance = |value: f64| (1e-3 * value.abs()).max(floor);
    for instruction_set in InstructionSet::detect_all() {
        let network = Network::with_instruction_set(&layers, instruction_set).unwrap();
        let (input, scratch) =
            (Moments { mean: &[mean], variance: &[sd * sd] }, &mut Scratch::default());
        let (actual, case) = (
            network.predict_diagonal_from(input, scratch),
            (instruction_set, activation, mean, sd),
        );
        assert_close(actual.mean[0], expected.0, tolerance(expected.0), case);
        assert_close(actual.variance[0], expected.1, tolerance(expected.1), case);
    }
}

#[test]
fn activation_moments_match_quadrature() {
    for activation in ACTIVATIONS {
        for mean in [-100.0, -5.0, -1.0, 0.0, 0.3, 1.0, 2.0, 4.0, 100.0] {
            for sd in [0.0, 1e-4, 0.01, 0.24, 0.26, 0.49, 0.51, 1.0, 10.0, 37.0, 47.0, 49.0, 1e3] {
                let expected =
                    oracle::integrate_activation(activation, mean.into(), f64::from(sd).powi(2));
                assert_activation_moments(activation, mean, sd, expected);
            }
        }
    }
}

#[test]
fn small_variance_with_large_mean() {
    let cases = [(Activation::Relu, 1e4, 1.0), (Activation::Tanh, 3.0, 3f64.cosh().powi(-4))];
    for (activation, mean, gain) in cases {
        let layer = Dense { weights: array![[1.0]], bias: array![0.0], dropout: 0.0, activation };
        let (network, scratch) = (Network::new(&[layer]).unwrap(), &mut Scratch::default());
        let actual =
            network.predict_diagonal_from(Moments { mean: &[mean], variance: &[1e-8] }, scratch);
        assert_close(actual.variance[0], gain * 1e-8, gain * 1e-12, activation);
    }
}

#[test]
fn diagonal_matches_f64() {
    // The scratch is shared, and the widths cover every size of the last panel.
    let scratch = &mut Scratch::default();
    for activation in ACTIVATIONS {
        for widths in [&[1, 1][..], &[7, 70, 3], &[33, 19, 44, 9, 100]] {
            let layers = generate_layers(widths, activation, 0.2);
            let input = generate_values(widths[0], 1);
            let expected = oracle::predict_diagonal(&layers, &input);
            for instruction_set in InstructionSet::detect_all() {
                let network = Network::with_instruction_set(&layers, instruction_set).unwrap();
                let (actual, case) = (
                    network.predict_diagonal(&input, scratch),
                    (instruction_set, activation, widths),
                );
                assert_eq!(actual.mean.len(), expected.len());
                for (i, &(mean, variance)) in expected.iter().enumerate() {
                    assert_close(actual.mean[i], mean, 1e-3 * variance.sqrt(), case);
                    assert_close(actual.variance[i], variance, 1e-3 * variance, case);
                }
            }
        }
    }
}

#[test]
fn invalid_layers_are_rejected() {
    let get_error = |corrupt: fn(&mut Dense)| {
        let mut layers = generate_layers(&[2, 3, 1], Activation::Relu, 0.1);
        corrupt(&mut layers[1]);
        Network::new(&layers).unwrap_err()
    };
    assert_eq!(Network::new(&[]).unwrap_err(), Error::NoLayers);
    assert_eq!(get_error(|layer| layer.weights = array![[]]), Error::EmptyLayer { layer: 2 });
    assert_eq!(
        get_error(|layer| layer.weights = array![[1.0]]),
        Error::InputCount { layer: 2, expected: 1, actual: 3 }
    );
    assert_eq!(
        get_error(|layer| layer.bias = array![]),
        Error::BiasCount { layer: 2, expected: 1, actual: 0 }
    );
    assert_eq!(get_error(|layer| layer.dropout = 1.0), Error::DropoutRate(1.0));
    assert_eq!(get_error(|layer| layer.bias[0] = f32::NAN), Error::NotFinite { layer: 2 });
    let error = get_error(|layer| layer.activation = Activation::Clip { min: 1.0, max: 0.0 });
    assert_matches!(error, Error::Activation { layer: 2, .. });
}

/// Builds a linear layer that is large enough to be quantised, with columns of very different scales.
fn build_large_layer() -> Dense {
    let mut layer = generate_layers(&[301, 243], Activation::Identity, 0.2).remove(0);
    for (i, mut column) in layer.weights.columns_mut().into_iter().enumerate() {
        column *= [1.0, 1e-4, 1e3, 0.0, -1.0][i % 5];
    }
    layer.bias.fill(0.0);
    layer
}

#[test]
fn quantisation_error_is_half_a_step() {
    let (layer, scratch) = (build_large_layer(), &mut Scratch::default());
    let max_weight = layer.weights.fold_axis(Axis(0), 0f32, |max, weight| max.max(weight.abs()));
    for instruction_set in InstructionSet::detect_all() {
        let network =
            Network::with_instruction_set(slice::from_ref(&layer), instruction_set).unwrap();
        let (mut rows, unit_vectors) =
            (layer.weights.rows().into_iter(), Array2::eye(network.input_count()));
        network.predict_diagonal_batch(unit_vectors.as_slice().unwrap(), scratch, |actual| {
            for ((&actual, &weight), max_weight) in
                zip(zip(actual.mean, rows.next().unwrap()), &max_weight)
            {
                assert_close(
                    actual,
                    weight.into(),
                    f64::from(max_weight / 64_000.0),
                    instruction_set,
                );
            }
        });
    }
}

#[test]
fn large_layer_with_dominant_input() {
    let scratch = &mut Scratch::default();
    for size in [1.0, 3.0, 1e6] {
        let (mut layers, mut input) = ([build_large_layer()], generate_values(301, 1));
        layers[0].weights.row_mut(7).mapv_inplace(|weight| weight / size);
        input[7] = size;
        let expected = oracle::predict_diagonal(&layers, &input);
        for instruction_set in InstructionSet::detect_all() {
            let network = Network::with_instruction_set(&layers, instruction_set).unwrap();
            for method in [Network::predict_diagonal, Network::predict_correlated] {
                let actual = method(&network, &input, scratch);
                for (i, &(mean, variance)) in expected.iter().enumerate() {
                    assert_close(
                        actual.mean[i],
                        mean,
                        1e-3 * variance.sqrt(),
                        (instruction_set, size, i),
                    );
                    assert_close(
                        actual.variance[i],
                        variance,
                        1e-3 * variance,
                        (instruction_set, size, i),
                    );
                }
            }
        }
    }
}

#[test]
fn large_diagonal_layer_is_exact() {
    let input = Array1::from_shape_fn(300, |i| [1e-3, 1e6][i % 2]);
    let layer = Dense {
        weights: Array2::from_diag(&input.recip()),
        bias: Array1::zeros(300),
        dropout: 0.0,
        activation: Activation::Identity,
    };
    let (network, scratch) = (Network::new(&[layer]).unwrap(), &mut Scratch::default());
    for &actual in network.predict_diagonal(&input.to_vec(), scratch).mean {
        assert_close(actual, 1.0, 1e-6, "a scaled input");
    }
}
