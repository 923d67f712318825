//! Calibrated confidences and intervals match the observed frequencies.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_learn::{
    CalibrationFeatures, ConfidenceCalibrator, ConformalInterval, Outcome,
    estimate_representativeness,
};

/// Calibrates `raw` on 5,000 rounds with the given `accuracy`, of which the correct ones are
/// labelled only if `labels_all`.
fn calibrate(raw: [f32; 3], accuracy: f64, labels_all: bool) -> [f32; 3] {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let outcomes = (0..5_000).map(|round| Outcome { round, is_correct: rng.random_bool(accuracy) });
    let outcomes = Vec::from_iter(outcomes.filter(|outcome| labels_all || !outcome.is_correct));
    let features = CalibrationFeatures { probabilities: [raw[0]; 3], ..Default::default() };
    let predictions = Vec::from_iter(outcomes.iter().map(|&outcome| (outcome, features)));
    let calibrator =
        ConfidenceCalibrator::fit(&predictions, estimate_representativeness(0, &outcomes));
    let mut calibrated = raw;
    calibrator.apply(&features, &mut calibrated);
    calibrated
}

#[test]
fn confidence_matches_accuracy_and_preserves_order() {
    for (raw, accuracy) in [([0.999, 0.0007, 0.0003], 0.7), ([0.5, 0.3, 0.2], 0.9)] {
        let calibrated = calibrate(raw, accuracy, true);
        assert!((f64::from(calibrated[0]) - accuracy).abs() < 0.04, "{calibrated:?}");
        assert!(calibrated[0] > calibrated[1] && calibrated[1] > calibrated[2]);
        assert!((calibrated.iter().sum::<f32>() - 1.0).abs() < 1e-5);
    }
}

#[test]
fn labelling_only_mistakes_keeps_confidence() {
    let [confidence, ..] = calibrate([0.999, 0.0007, 0.0003], 0.97, false);
    assert!(confidence > 0.9, "{confidence}");
}

#[test]
fn interval_coverage_follows_drift() {
    let (mut interval, mut rng) =
        (ConformalInterval::default(), Xoshiro256PlusPlus::seed_from_u64(0));
    for max_error in [0.5, 8.0] {
        let mut run_round = |_: &u32| {
            let error = rng.random_range(-max_error..max_error);
            let is_covered = f32::abs(error) <= interval.half_width();
            interval.update(error, 1.0);
            is_covered
        };
        (0..1_000).for_each(|index| _ = run_round(&index));
        assert!((1_760..=1_840).contains(&(0..2_000).filter(run_round).count()));
    }
}
