//! The rules that devices and the coordinator must apply identically.

use ndarray::{Array1, Array2};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_model::*;
use reticent_nn::{Activation, Dense};
use reticent_protocol::{Round, decode, encode};

fn fit_scaling(values: &[f32]) -> Scaling {
    Scaling::fit(1, values.chunks(1))
}

fn branch(seed: u64, classes: usize) -> Branch {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut layer = |inputs, outputs| Dense {
        weights: Array2::from_shape_simple_fn((inputs, outputs), || rng.random_range(-1.0..1.0)),
        bias: Array1::from_shape_simple_fn(outputs, || rng.random_range(-1.0..1.0)),
        dropout: 0.1,
        activation: Activation::Relu,
    };
    Branch {
        scaling: fit_scaling(&[0.0, 1.0]),
        layers: vec![layer(1, 9), layer(9, classes)],
        output_spec: OutputSpec::Classification(classes),
        triggers: reticent_model::Triggers { alarms: vec![seed as u8 % 2], ..Default::default() },
    }
}

fn round_trip(update: &WeightUpdate) -> WeightUpdate {
    decode(&encode(update)).expect("an update decodes")
}

fn distance(a: &Branch, b: &Branch) -> f32 {
    a.layers
        .iter()
        .zip(&b.layers)
        .map(|(a, b)| (&a.weights - &b.weights).pow2().sum())
        .sum::<f32>()
        .sqrt()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn updates_are_bit_exact(pushes in vec((any::<u64>(), 2usize..4, any::<bool>()), 1..8)) {
        let (mut copy, mut device) = (None, None);
        for (seed, classes, exact) in pushes {
            let target = branch(seed, classes);
            let (update, result) = if exact { WeightUpdate::encode_exact(&target) } else { WeightUpdate::encode_quantised(copy.as_ref(), &target) };
            device = Some(round_trip(&update).apply(device.as_ref()).unwrap());
            copy = Some(result);
            prop_assert_eq!(encode(&copy), encode(&device));
        }
    }

    #[test]
    fn corrupt_update_is_detected(corruptions in vec(any::<(prop::sample::Index, u8)>(), 1..4), kind in 0..3) {
        let (current, target) = (branch(1, 3), branch(2, 3));
        let (update, result) = match kind {
            0 => WeightUpdate::encode_exact(&target),
            1 => WeightUpdate::encode_quantised(None, &target),
            _ => WeightUpdate::encode_quantised(Some(&current), &target),
        };
        let mut bytes = encode(&update).to_vec();
        for (index, byte) in corruptions {
            *index.get_mut(&mut bytes) = byte;
        }
        if let Some(applied) = decode::<WeightUpdate>(&bytes).ok().and_then(|update| update.apply(Some(&current)).ok()) {
            prop_assert_eq!(applied, result);
        }
    }

    #[test]
    fn budget_is_never_exceeded(rate in 0.01f32..1.0, demands in vec(0u32..5, 1..300)) {
        let (mut budget, mut sent) = (TokenBucket::default(), 0);
        for (round, demand) in demands.into_iter().enumerate() {
            budget.refill_budget(rate, 1);
            sent += (0..demand).filter(|_| budget.try_consume(1.0)).count();
            prop_assert!(sent as f32 <= rate * (round + 1) as f32 + 1e-3);
        }
    }
}

#[test]
fn difference_from_wrong_base_is_rejected() {
    let (update, _) = WeightUpdate::encode_quantised(Some(&branch(1, 3)), &branch(2, 3));
    assert!(matches!(update.apply(Some(&branch(3, 3))), Err(UpdateError::Checksum { .. })));
    assert_eq!(update.apply(None), Err(UpdateError::Malformed));
}

#[test]
fn differences_converge() {
    let (mut current, target) = (branch(1, 3), branch(2, 3));
    let start = distance(&current, &target);
    for _ in 0..12 {
        current = WeightUpdate::encode_quantised(Some(&current), &target).1;
    }
    assert!(distance(&current, &target) < start / 20.0);
}

#[test]
fn scaling_is_robust() {
    let wave = |index: usize| (index % 10) as f32;
    let scaled = |sample: Vec<f32>, value| fit_scaling(&sample).apply(&[value]).next().unwrap();
    assert!(
        (1.0..2.0)
            .contains(&scaled((0..200).map(|i| 1e9 + 128.0 * wave(i)).collect(), 1e9 + 1_152.0))
    );
    assert!((1.0..2.0).contains(&scaled((0..200).map(wave).chain([1e30]).collect(), 9.0)));
    assert_eq!(scaled(vec![7.0; 200], 7.0), 0.0);
    assert_eq!(scaled(vec![7.0; 200], 1e30), Scaling::CLIP_LIMIT);
    assert_eq!(scaled(vec![7.0; 200], f32::NAN), 0.0);
}

#[test]
fn coin_rounds_are_evenly_spaced() {
    for start in [0, 1_800_000_000_000] {
        for window in 0..20 {
            let first = Round(start + 100 * window);
            let count = first.until(first + 100).filter(|&round| is_coin_round(round, 0.1)).count();
            assert!((8..=12).contains(&count), "{count}");
        }
    }
}
