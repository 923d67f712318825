//! Sequential models: layer fusion, dropout placement, and the round trip through ONNX.

use std::assert_matches;

use ndarray::{Array1, Axis, arr1, array};
use rand::RngExt;
use reticent_nn::{
    Activation, Error, Method, Model, Moments, OnnxError, OutputTransform, Predictor, Sequential,
    Step,
};

use crate::{
    methods::{SAMPLE_COUNT, assert_moments_close},
    oracle::{ACTIVATIONS, assert_close, create_rng, generate_layers, generate_values},
};

/// Runs `steps` without fusion. `is_kept` draws one mask entry for a dropout rate.
fn run_steps(steps: &[Step], input: &[f32], mut is_kept: impl FnMut(f32) -> bool) -> Array1<f32> {
    steps.iter().fold(arr1(input), |x, step| match step {
        Step::Linear { weights, bias } => x.dot(weights) + bias,
        Step::Affine { scale, shift } => x * scale + shift,
        Step::Activation(activation) => x.mapv(|x| activation.apply(x)),
        Step::Dropout(rate) => x.mapv(|x| if is_kept(*rate) { x / (1.0 - rate) } else { 0.0 }),
    })
}

#[test]
fn fusion_preserves_output_distribution() {
    let linear =
        Sequential::new(&generate_layers(&[3, 3], Activation::Identity, 0.0)).steps.remove(0);
    let choices = [
        linear.clone(),
        Step::Affine { scale: array![0.5, -1.0, 2.0], shift: array![1.0] },
        Step::Affine { scale: array![-1.5], shift: array![0.0] },
        Step::Activation(Activation::LeakyRelu(0.2)),
        Step::Activation(Activation::Sigmoid),
        Step::Dropout(0.3),
    ];
    let (mut rng, input) = (create_rng(0), generate_values(3, 1));
    for _ in 0..60 {
        let mut steps: Vec<_> = (0..5).map(|_| choices[rng.random_range(0..6)].clone()).collect();
        steps.insert(rng.random_range(0..6), linear.clone());
        let mut samples = ndarray::Array2::<f64>::zeros((10_000, 3));
        for mut sample in samples.rows_mut() {
            sample.assign(
                &run_steps(&steps, &input, |rate| !rng.random_bool(rate.into())).mapv(f64::from),
            );
        }
        let [mean, variance] =
            [samples.mean_axis(Axis(0)).unwrap(), samples.var_axis(Axis(0), 1.0)]
                .map(|values| values.mapv(|x| x as f32).to_vec());
        let model = Sequential { steps, transform: OutputTransform::None };
        let mut fused = Predictor::new(
            &model.clone().into(),
            Method::MonteCarlo { samples: SAMPLE_COUNT, seed: 0 },
        )
        .unwrap();
        assert_moments_close(
            fused.predict(&input),
            Moments { mean: &mean, variance: &variance },
            0.08,
            &model,
        );
    }
}

#[test]
fn set_dropout_assigns_layer_rates() {
    let mut layers = generate_layers(&[2, 3, 3, 1], Activation::Relu, 0.2);
    let mut model = Model::new(&generate_layers(&[2, 3, 3, 1], Activation::Relu, 0.0));
    assert!(!model.has_dropout());
    model.set_dropout(&[0.2; 3]).unwrap();
    assert_eq!(model.to_sequential(), Ok(Sequential::new(&layers)));
    layers[0].dropout = 0.0;
    assert_eq!(model.set_dropout(&[0.2]), Ok(vec![0.0, 0.2, 0.2]));
    assert_eq!(model.to_sequential(), Ok(Sequential::new(&layers)));
    assert_eq!(
        model.set_dropout(&[0.2; 2]),
        Err(Error::RateCount { rate_count: 2, layer_count: 3 })
    );
    assert_eq!(model.set_dropout(&[1.0]), Err(Error::DropoutRate(1.0)));
}

fn build_scaled_classifier(activation: Activation) -> Sequential {
    let model = Sequential {
        transform: OutputTransform::Softmax,
        ..Sequential::new(&generate_layers(&[2, 3, 2], activation, 0.1))
    };
    model.with_input_scaling(&[10.0, 20.0], &[0.5, 2.0], 8.0)
}

#[test]
fn input_scaling_order() {
    let steps = build_scaled_classifier(Activation::Relu).steps;
    assert_eq!(run_steps(&steps[..3], &[12.0, 30.0], |_| true), array![1.0, 8.0]);
}

#[test]
fn onnx_round_trip() {
    for activation in ACTIVATIONS {
        let model = build_scaled_classifier(activation);
        match model.to_onnx() {
            Ok(bytes) => {
                assert_eq!(Model::from_onnx(bytes).unwrap().to_sequential().unwrap(), model)
            }
            Err(OnnxError::TanhPieces) if activation == Activation::TanhPieces => {}
            Err(error) => panic!("{activation:?}: {error}"),
        }
    }
}

#[test]
fn truncated_file_is_rejected() {
    let model = build_scaled_classifier(Activation::Relu);
    let bytes = model.to_onnx().unwrap();
    for length in 0..bytes.len() {
        match Model::from_onnx(bytes[..length].to_vec()) {
            Ok(read) => assert_eq!(read.to_sequential().unwrap(), model),
            Err(OnnxError::Node { reason, .. }) => {
                assert!(reason.contains("operator set 0"), "{reason}")
            }
            Err(error) => assert!(error.to_string().contains("truncated"), "{length}: {error}"),
        }
    }
}

#[test]
fn corrupted_file_is_rejected_or_runs() {
    let files = [Activation::LeakyRelu(0.1), Activation::Tanh]
        .map(|activation| build_scaled_classifier(activation).to_onnx().unwrap());
    let (mut rng, mut run_count) = (create_rng(0), 0);
    for original in files.iter().cycle().take(20_000) {
        let mut bytes = original.clone();
        for _ in 0..rng.random_range(1..4) {
            let index = rng.random_range(0..bytes.len());
            bytes[index] = if rng.random() {
                rng.random()
            } else {
                bytes[index] ^ 1 << rng.random_range(0..8)
            };
        }
        let Ok(model) = Model::from_onnx(bytes) else { continue };
        let Ok(mut predictor) = Predictor::new(&model, Method::Correlated) else { continue };
        let outputs = predictor.output_count();
        assert_eq!(predictor.predict(&vec![1.0; predictor.input_count()]).mean.len(), outputs);
        run_count += 1;
    }
    assert!(run_count > 100, "only {run_count} mutations were valid");
}

#[test]
fn oversized_diagonal_layer_is_rejected() {
    let mut model = Sequential::new(&generate_layers(&[1, 10_000], Activation::Relu, 0.0));
    model.steps.push(Step::Dropout(0.5));
    assert_matches!(model.fuse_layers(), Err(Error::Limit(_)));
}

#[test]
fn invalid_layers_are_reported_on_use() {
    let layers =
        [[2, 3], [4, 1]].map(|widths| generate_layers(&widths, Activation::Relu, 0.1).remove(0));
    let error = Predictor::new(&Model::new(&layers), Method::Diagonal).unwrap_err();
    assert_eq!(error, Error::InputCount { layer: 2, expected: 4, actual: 3 });
}

/// The standardisation of raw pressure readings is folded into a layer that is large enough to be quantised.
#[test]
fn large_layer_is_accurate_for_offset_inputs() {
    // A single layer runs in `f32`. The first of several runs in `f64`.
    for (widths, spread, tolerance) in
        [(&[256, 256][..], 100f32, 5e-3), (&[256, 256, 3], 10.0, 1e-4)]
    {
        let offset = 101_325f32;
        let mut layers = generate_layers(widths, Activation::Identity, 0.0);
        layers[0].weights /= spread;
        let weights = layers[0].weights.mapv(f64::from);
        layers[0].bias = weights.sum_axis(Axis(0)).mapv(|sum| (-sum * f64::from(offset)) as f32);
        let input = Array1::from(generate_values(256, 1)) * spread + offset;
        let expected = layers.iter().fold(input.mapv(f64::from), |x, layer| {
            x.dot(&layer.weights.mapv(f64::from)) + layer.bias.mapv(f64::from)
        });
        let mut predictor = Predictor::new(&Model::new(&layers), Method::Diagonal).unwrap();
        for (&actual, &expected) in predictor.predict(&input.to_vec()).mean.iter().zip(&expected) {
            assert_close(actual, expected, tolerance, widths);
        }
    }
}
