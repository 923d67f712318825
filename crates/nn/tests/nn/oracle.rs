//! Scalar `f64` reference implementations of the kernels, and random test networks.

use std::f64::consts::TAU;

use ndarray::{Array1, Array2};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use rand_distr::StandardNormal;
use reticent_nn::{Activation, Dense};

pub const ACTIVATIONS: [Activation; 10] = [
    Activation::Identity,
    Activation::Relu,
    Activation::LeakyRelu(0.1),
    Activation::LeakyRelu(-0.1),
    Activation::Clip { min: 0.0, max: 6.0 },
    Activation::Clip { min: -0.5, max: f32::INFINITY },
    Activation::Clip { min: f32::NEG_INFINITY, max: 0.5 },
    Activation::Tanh,
    Activation::Sigmoid,
    Activation::TanhPieces,
];

pub fn create_rng(seed: u64) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(seed)
}

pub fn generate_values(count: usize, seed: u64) -> Vec<f32> {
    create_rng(seed).sample_iter(StandardNormal).take(count).collect()
}

/// Generates layers with dropout before each, and the activation after all but the last.
pub fn generate_layers(widths: &[usize], activation: Activation, dropout: f32) -> Vec<Dense> {
    let layer = |(i, pair): (usize, &[usize])| {
        let (shape, seed) = ((pair[0], pair[1]), 100 + 2 * i as u64);
        let weights = Array2::from_shape_vec(shape, generate_values(shape.0 * shape.1, seed));
        Dense {
            weights: weights.unwrap() * (2.0 / shape.0 as f32).sqrt(),
            bias: Array1::from(generate_values(shape.1, seed + 1)) * 0.3,
            dropout,
            activation: if i + 2 < widths.len() { activation } else { Activation::Identity },
        }
    };
    widths.windows(2).enumerate().map(layer).collect()
}

fn evaluate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu => x.max(0.0),
        Activation::LeakyRelu(slope) => x.max(0.0) + f64::from(slope) * x.min(0.0),
        Activation::Clip { min, max } => x.clamp(min.into(), max.into()),
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::TanhPieces => activation.apply(x as f32).into(),
    }
}

/// Computes the mean and variance of the activation of a Gaussian, by the midpoint rule.
pub fn integrate_activation(activation: Activation, mean: f64, variance: f64) -> (f64, f64) {
    let (sd, centre) = (variance.sqrt(), evaluate(activation, mean));
    let steps = (4000.0 * sd.clamp(1.0, 100.0)) as usize;
    let (step, mut first, mut second) = (16.0 / steps as f64, 0.0, 0.0);
    for z in (0..steps).map(|i| (i as f64 + 0.5) * step - 8.0) {
        let weight = step * (-z * z / 2.0).exp() / TAU.sqrt();
        let deviation = evaluate(activation, mean + sd * z) - centre;
        first += weight * deviation;
        second += weight * deviation * deviation;
    }
    (centre + first, second - first * first)
}

/// Computes the mean and variance of each output by diagonal propagation.
pub fn predict_diagonal(layers: &[Dense], input: &[f32]) -> Vec<(f64, f64)> {
    layers.iter().fold(input.iter().map(|&x| (x.into(), 0.0)).collect(), |units, layer| {
        let keep = 1.0 - f64::from(layer.dropout);
        let outputs =
            layer.weights.columns().into_iter().zip(&layer.bias).map(|(column, &bias)| {
                let (mut mean, mut variance) = (f64::from(bias), 0.0);
                for (&(m, v), w) in units.iter().zip(column.iter().map(|&w| f64::from(w))) {
                    mean += m * w;
                    variance += ((v + m * m) / keep - m * m) * w * w;
                }
                integrate_activation(layer.activation, mean, variance)
            });
        outputs.collect()
    })
}

#[track_caller]
pub fn assert_close(actual: f32, expected: f64, tolerance: f64, case: impl std::fmt::Debug) {
    let error = (f64::from(actual) - expected).abs();
    assert!(error <= tolerance, "{case:?}: got {actual}, expected {expected} ± {tolerance}");
}
