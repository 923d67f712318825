//! The precision and the size of compact slices.

#![allow(clippy::unwrap_used, reason = "a panic is a test failure")]

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_model::Quantiser;
use reticent_protocol::{Level, Slice, decode, encode};

const WIDTH: usize = 12;

/// Generates slices whose features share a large signal. Feature 0 is skewed and often 0.
fn generate_slices(count: usize) -> Vec<Vec<f32>> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let generate_slice = |_| {
        let signal = rng.random_range(-50.0..50.0);
        let mut slice = Vec::from_iter((0..WIDTH).map(|_| signal + rng.random_range(-0.5..0.5)));
        slice[0] = f32::exp(rng.random_range(0.0..9.0)) * f32::from(rng.random_bool(0.8));
        slice
    };
    (0..count).map(generate_slice).collect()
}

fn fit_quantiser(width: usize, slices: &[Vec<f32>]) -> Quantiser {
    Quantiser::fit(width, slices.iter().map(Vec::as_slice))
}

fn quantise(quantiser: &Quantiser, slice: &[f32]) -> Vec<Level> {
    let Slice::Levels(levels) = quantiser.quantise(slice) else { panic!("expected levels") };
    levels
}

fn value_strategy() -> impl Strategy<Value = f32> {
    prop_oneof![8 => -500.0f32..500.0, 1 => any::<f32>(), 1 => Just(f32::NAN), 1 => Just(f32::INFINITY)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn error_is_within_one_step(
        sample in prop_oneof![Just(generate_slices(100)), vec(vec(value_strategy(), WIDTH), 0..20)],
        slice in vec(value_strategy(), WIDTH),
    ) {
        let quantiser = fit_quantiser(WIDTH, &sample);
        prop_assert_eq!(&decode::<Quantiser>(&encode(&quantiser)).unwrap(), &quantiser);
        let restored = Vec::from_iter(quantiser.dequantise(&quantise(&quantiser, &slice)));
        prop_assert!(quantiser.are_within_step(&slice, &restored), "{restored:?}");
        for (feature, (&value, restored)) in slice.iter().zip(restored).enumerate() {
            prop_assert_eq!(quantiser.round(feature, value).to_bits(), restored.to_bits());
        }
    }
}

#[test]
fn correlated_features_get_fine_steps_and_small_levels() {
    let slices = generate_slices(500);
    let quantiser = fit_quantiser(WIDTH, &slices);
    for slice in &slices {
        let levels = quantise(&quantiser, slice);
        let restored = Vec::from_iter(quantiser.dequantise(&levels));
        assert!((1..WIDTH).all(|feature| (slice[feature] - restored[feature]).abs() < 0.2));
        assert!(
            levels[2..].iter().all(|level| matches!(level, Level::Steps(-4..=4))),
            "{levels:?}"
        );
    }
}

#[test]
fn skewed_feature_keeps_its_zeros_and_its_relative_precision() {
    let quantiser = fit_quantiser(WIDTH, &generate_slices(500));
    assert_eq!(quantiser.round(0, 0.0), 0.0);
    for value in [5.0, 300.0, 1e9] {
        assert!((0.6..1.5).contains(&(quantiser.round(0, value) / value)), "{value}");
    }
}

#[test]
fn sparse_features_keep_zero_levels() {
    let mut slices = generate_slices(500);
    slices.iter_mut().flatten().for_each(|value| *value = (*value - 30.0).max(0.0));
    let levels = quantise(&fit_quantiser(WIDTH, &slices), &[0.0; WIDTH]);
    assert_eq!(levels[1..], [Level::Steps(0); WIDTH - 1]);
}
