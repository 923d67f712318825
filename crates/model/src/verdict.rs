//! The encoding of a verdict.
//!
//! The first digit is the change level and the outlier bit. For classes there follow the most
//! probable class, the second most probable, and their margin in four levels. For targets there
//! follow a quantised mean and scale per target.

use reticent_protocol::Verdict;

use crate::{OutputSpec, PredictiveDistribution};

const OUTLIER_BIT: u8 = 4;
/// The probability margins above which the margin level increases by one.
const MARGIN_THRESHOLDS: [f32; 3] = [0.3, 0.7, 0.95];
/// The standardised scales above which the scale level increases by one.
const SCALE_THRESHOLDS: [f32; 3] = [0.15, 0.3, 0.6];
/// A mean is encoded in eighths of the target's spread, from 6 spreads below the centre.
const MEAN_STEP: f32 = 0.125;
const MEAN_ZERO_POINT: f32 = 48.0;

/// The sparse features of a class: one per margin level when it is first, and one when it is
/// second.
const FEATURES_PER_CLASS: usize = MARGIN_THRESHOLDS.len() + 2;
/// The sparse features of a target: a constant and the mean, per scale level.
const FEATURES_PER_TARGET: usize = 2 * (SCALE_THRESHOLDS.len() + 1);

fn quantise(value: f32, thresholds: [f32; 3]) -> u8 {
    thresholds.iter().filter(|&&threshold| value > threshold).count() as u8
}

/// Returns the most probable class, the second most probable, and the difference of their
/// probabilities.
pub fn find_top_two(probabilities: &[f32]) -> (usize, usize, f32) {
    let (mut first, mut second) = ((0, 0.0), (0, 0.0));
    for (class, &probability) in probabilities.iter().enumerate() {
        if probability > first.1 {
            (first, second) = ((class, probability), first);
        } else if probability > second.1 {
            second = (class, probability);
        }
    }
    (first.0, second.0, first.1 - second.1)
}

/// Encodes a head's `distribution` with the `change` level.
pub fn encode(distribution: &PredictiveDistribution, change: u8) -> Verdict {
    let mut verdict = Verdict::default();
    verdict.0.push(change);
    match distribution {
        PredictiveDistribution::Classification(probabilities) => {
            let (first, second, margin) = find_top_two(probabilities);
            verdict.0.extend([first as u8, second as u8, quantise(margin, MARGIN_THRESHOLDS)]);
        }
        PredictiveDistribution::Regression(estimates) => {
            verdict.0.extend(estimates.iter().flat_map(|&(mean, scale)| {
                [
                    (mean / MEAN_STEP + MEAN_ZERO_POINT).round() as u8,
                    quantise(scale, SCALE_THRESHOLDS),
                ]
            }));
        }
    }
    verdict
}

/// Returns the change level, from 0 to 3.
pub fn get_change_level(verdict: &Verdict) -> u8 {
    verdict.0.first().map_or(0, |first| first % OUTLIER_BIT)
}

/// Sets the outlier bit: the slice is far outside the training bounds.
pub fn mark_outlier(mut verdict: Verdict) -> Verdict {
    verdict.0.first_mut().into_iter().for_each(|first| *first |= OUTLIER_BIT);
    verdict
}

/// Whether the outlier bit is set.
pub fn is_outlier(verdict: &Verdict) -> bool {
    verdict.0.first().is_some_and(|first| first & OUTLIER_BIT != 0)
}

/// Returns the most probable class, or `None` for a verdict on targets.
pub fn get_class(verdict: &Verdict) -> Option<u8> {
    if let [_, first, _, _] = verdict.0[..] { Some(first) } else { None }
}

/// Returns the verdict that is implied when a device sends nothing after `verdict`.
pub fn to_implicit(mut verdict: Verdict) -> Verdict {
    verdict.0.first_mut().into_iter().for_each(|first| *first &= OUTLIER_BIT);
    verdict
}

/// Whether `new` is so close to `reported` that it need not be sent.
pub fn is_equivalent(output_spec: OutputSpec, reported: &Verdict, new: &Verdict) -> bool {
    match (output_spec, &reported.0[..], &new.0[..]) {
        _ if is_outlier(reported) != is_outlier(new) => false,
        (
            OutputSpec::Classification(_),
            [_, first, _, margin],
            [_, new_first, second, new_margin],
        ) => {
            let is_tie = first == second && *new_margin == 0 && *margin <= 1;
            (first == new_first && margin.abs_diff(*new_margin) <= 2) || is_tie
        }
        (_, [_, old @ ..], [_, new @ ..]) => old == new,
        _ => false,
    }
}

/// Returns the number of sparse features. Those of a new class come last, so tables can be
/// extended.
pub fn count_sparse_features(output_spec: OutputSpec) -> usize {
    1 + match output_spec {
        OutputSpec::Classification(classes) => classes * FEATURES_PER_CLASS,
        OutputSpec::Regression(targets) => targets * FEATURES_PER_TARGET,
    }
}

/// Returns the sparse features of the classes `sources`, with `None` for those of a new class.
pub fn select_class_features(sources: &[Option<usize>]) -> Vec<Option<usize>> {
    let features = sources.iter().flat_map(|source| {
        (1..=FEATURES_PER_CLASS)
            .map(|offset| source.map(|class| class * FEATURES_PER_CLASS + offset))
    });
    std::iter::once(Some(0)).chain(features).collect()
}

/// Calls `visit` with the index and value of each sparse feature of `verdict`. Feature 0 means that
/// the device is absent, which also applies to an invalid verdict.
pub fn visit_sparse_features(
    output_spec: OutputSpec,
    verdict: Option<&Verdict>,
    mut visit: impl FnMut(usize, f32),
) {
    let digits = verdict.and_then(|verdict| verdict.0.get(1..)).unwrap_or_default();
    match (output_spec, digits) {
        (OutputSpec::Classification(classes), &[first, second, margin])
            if usize::from(first.max(second)) < classes =>
        {
            visit(1 + usize::from(first) * FEATURES_PER_CLASS + usize::from(margin.min(3)), 1.0);
            visit(1 + usize::from(second) * FEATURES_PER_CLASS + FEATURES_PER_CLASS - 1, 1.0);
        }
        (OutputSpec::Regression(targets), _) if digits.len() == 2 * targets => {
            for (target, &[mean, scale]) in digits.as_chunks().0.iter().enumerate() {
                let feature = 1 + target * FEATURES_PER_TARGET + 2 * usize::from(scale.min(3));
                visit(feature, 1.0);
                visit(feature + 1, (f32::from(mean) - MEAN_ZERO_POINT) * MEAN_STEP);
            }
        }
        _ => visit(0, 1.0),
    }
}
