//! Divergence, extreme labels, growing ranges and absent devices.

use reticent_learn::{Example, Origin, TrainingConfig};
use reticent_model::{Evidence, Label};

use crate::harness::{Site, build_evidence, build_examples};

fn create_regression_site() -> Site {
    Site { targets: vec!["y".to_owned()], ..Site::new(0) }
}

fn build_target_example(row: u64, feature: f32, target: f32) -> Example {
    let evidence = build_evidence(&[&[feature]]);
    Example { origin: Origin::Row(row), evidence, label: Label::Targets(vec![target]) }
}

#[test]
fn diverged_model_is_rejected() {
    for seed in 0..10 {
        let mut site = Site::new(seed);
        site.fit(&[], &build_examples(0..600));
        for (start, batch_steps) in [(600, 500), (650, 60), (700, 500)] {
            site.training = TrainingConfig { rate: 1.0, batch_steps, ..site.training };
            assert!(site.try_fit(&[], &build_examples(start..start + 50)).is_err(), "seed {seed}");
        }
    }
}

#[test]
fn corrected_extreme_target_leaves_no_trace() {
    // With a nearly constant target, the robust range cannot tell that the extreme one is wrong.
    for is_active in [|_| true, |row: u64| row.is_multiple_of(150)] {
        let build_example = |row: u64| {
            let feature = f32::from(is_active(row)) * (1.5 + (row as f32).sin());
            build_target_example(row, feature, 5.0 * feature)
        };
        let (mut site, mut reference) = (create_regression_site(), create_regression_site());
        let mut examples = Vec::from_iter((0..600).map(build_example));
        reference.fit(&[], &examples);
        examples[301].label = Label::Targets(vec![1e30]);
        site.fit(&[], &examples);
        site.fit(&[], &[build_example(301)]);
        let [(mean, scale), (expected_mean, expected_scale)] =
            [site, reference].map(|site| site.predict_target(&build_example(601).evidence));
        assert!((mean - expected_mean).abs() < 0.3, "{mean}, expected {expected_mean}");
        assert!(scale < 2.0 * expected_scale + 0.05, "{scale}, expected {expected_scale}");
    }
}

#[test]
fn new_range_is_learned() {
    let get_temperature = |row: u64| {
        let swing = if row < 2_500 { 0.0 } else { 6.0 * (row as f32 / 160.0).sin() };
        21.0 + swing + 0.05 * (row as f32 * 1.7).sin()
    };
    let mut site = create_regression_site();
    for start in (0..4_500).step_by(50) {
        let examples = (start..start + 50)
            .map(|row| build_target_example(row, get_temperature(row), get_temperature(row)));
        site.fit(&[], &Vec::from_iter(examples));
    }
    for temperature in [15.5, 21.0, 26.5] {
        let (mean, _) = site.predict_target(&build_evidence(&[&[temperature]]));
        assert!((mean - temperature).abs() < 0.3, "{mean}, expected {temperature}");
    }
}

#[test]
fn absent_device_is_marginalised() {
    let remove_second = |mut round: Vec<Evidence>| {
        round[1] = Evidence::default();
        round
    };
    let (mut complete, mut reduced) = (Site::new(0), Site::new(0));
    complete.fit(&[], &build_examples(0..600));
    let examples = build_examples(0..600).into_iter();
    reduced.fit(
        &[],
        &Vec::from_iter(
            examples.map(|old| Example { evidence: remove_second(old.evidence), ..old }),
        ),
    );
    for example in build_examples(600..675) {
        let round = remove_second(example.evidence);
        let [actual, expected] = [&complete, &reduced].map(|site| {
            site.predictor()
                .run_forward_pass(&round, &mut Default::default())
                .ensemble
                .unwrap()
                .scores
        });
        assert!(
            actual
                .iter()
                .zip(expected)
                .all(|(actual, expected)| (actual[1] - expected[1]).abs() < 1e-3)
        );
    }
}

#[test]
fn imported_weights_do_not_decay() {
    let build_example = |row, value| build_target_example(row, value, value);
    let (mut source, mut site) = (create_regression_site(), create_regression_site());
    source.fit(
        &[],
        &Vec::from_iter((0..2_000).map(|row| build_example(row, row as f32 / 1_000.0 - 1.0))),
    );
    site.learner.load_model(source.predictor().model().clone());
    site.training = TrainingConfig { batch_steps: 800, ..TrainingConfig::default() };
    site.fit(&[], &Vec::from_iter((0..20).map(|row| build_example(row, 0.5))));
    let [before, after] = [source, site]
        .map(|site| site.predictor().model().members[0].branch.layers[1].weights.abs().sum());
    assert!(after > 0.9 * before, "{after}, before {before}");
}
