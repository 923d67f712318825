//! The published model depends on the labels in force, and not on how they came to be.

use std::convert::identity;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use reticent_learn::Edit;
use reticent_protocol::Round;

use crate::harness::{CLASSES, SPAN_ROUNDS, Site, build_example, build_examples, get_class};

#[test]
fn any_history_matches_training_from_scratch() {
    const SPAN_COUNT: u64 = 30;
    for seed in 0..12 {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let list_rounds = |span: u64| span * SPAN_ROUNDS..(span + 1) * SPAN_ROUNDS;
        let mut spans = Vec::from_iter(0..SPAN_COUNT);
        spans.shuffle(&mut rng);
        if seed % 3 == 0 {
            spans.sort_by_key(|span| get_class(span * SPAN_ROUNDS));
        }
        // A span gets a wrong or mistyped class with probability 0.3, and is later corrected or cleared.
        let (mut site, mut mislabelled) = (Site::new(seed), Vec::new());
        for &span in &spans {
            let mut class = CLASSES[get_class(span * SPAN_ROUNDS)];
            if rng.random_bool(0.3) {
                class = ["idle", "running", "fault", "runing"][rng.random_range(0..4)];
                mislabelled.push(span);
            }
            _ = site.try_fit(
                &[],
                &Vec::from_iter(list_rounds(span).map(|round| build_example(round, class))),
            );
        }
        mislabelled.shuffle(&mut rng);
        for span in mislabelled {
            if rng.random_bool(0.3) {
                spans.retain(|&other| other != span);
                _ = site.try_fit(&[Edit::ClearLabels(list_rounds(span).map(Round).collect())], &[]);
            } else {
                _ = site.try_fit(&[], &build_examples(list_rounds(span)));
            }
        }

        let mut reference = Site::new(seed);
        spans.sort();
        reference.fit(
            &[],
            &Vec::from_iter(spans.into_iter().flat_map(|span| build_examples(list_rounds(span)))),
        );
        let (actual, expected) = (site.evaluate(identity), reference.evaluate(identity));
        let context = format!("seed {seed}: {actual:?}, expected {expected:?}");
        assert_eq!(site.list_classes().len(), CLASSES.len(), "{context}");
        assert!(expected.accuracy > 0.93, "{context}");
        assert!(actual.accuracy > expected.accuracy - 0.03, "{context}");
        assert!(actual.network_accuracy > expected.network_accuracy - 0.03, "{context}");
        assert!((actual.confidence - expected.confidence).abs() < 0.05, "{context}");
        assert!(actual.unfamiliar_fraction < 0.02, "{context}");
    }
}

#[test]
fn labelling_one_class_suppresses_no_other() {
    let mut site = Site::new(0);
    site.fit(&[], &build_examples(0..600));
    let before = site.evaluate(identity);
    for start in (600..9_000).step_by(3 * SPAN_ROUNDS as usize) {
        site.fit(&[], &build_examples(start..start + SPAN_ROUNDS));
    }
    let after = site.evaluate(identity);
    assert!(after.accuracy > before.accuracy - 0.03, "{after:?}, before {before:?}");
    assert!(after.confidence > before.confidence - 0.03, "{after:?}, before {before:?}");
}
