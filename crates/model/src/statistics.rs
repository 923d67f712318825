//! Robust statistics of one feature.

/// The spread of a feature without values. It scales any value to about 0.
pub const UNFITTED_SPREAD: f32 = 1e20;

/// The location and scale of a feature's values, excluding outliers.
pub struct RobustStats {
    pub low: f32,
    /// 0 if there were no values.
    pub range: f32,
    pub mean: f32,
    deviation: f32,
}

/// A value is discarded if it is this many interdecile ranges outside the interdecile range.
const OUTLIER_FENCE: f32 = 50.0;

/// Returns the range of `values` without the lowest and highest one in each `period`.
fn compute_trimmed_range(values: &mut [f32], period: usize) -> (f32, f32) {
    let last = values.len() - 1;
    let trim_count = values.len().div_ceil(period).min(last / 3);
    let mut select_rank = |rank| *values.select_nth_unstable_by(rank, f32::total_cmp).1;
    (select_rank(trim_count), select_rank(last - trim_count))
}

impl RobustStats {
    /// The larger of the standard deviation and a quarter of the range. A nearly constant feature has
    /// a tiny deviation, which would amplify its rare changes.
    pub fn spread(&self) -> f32 {
        if self.range > 0.0 {
            self.deviation.max(self.range / 4.0).max(f32::MIN_POSITIVE)
        } else {
            UNFITTED_SPREAD
        }
    }

    /// Computes the statistics of `values`, which must be finite.
    pub fn new(mut values: Vec<f32>) -> Self {
        if values.is_empty() {
            return RobustStats { low: 0.0, range: 0.0, mean: 0.0, deviation: 0.0 };
        }
        // Sentinel values such as -9999 can be much more frequent than one in a hundred.
        let (low, high) = compute_trimmed_range(&mut values, 10);
        let fence = OUTLIER_FENCE * (high - low);
        values.retain(|value| low == high || (low - fence..=high + fence).contains(value));
        let (mut low, mut high) = compute_trimmed_range(&mut values, 100);
        if low == high {
            (low, high) = (
                values.iter().fold(low, |a, b| a.min(*b)),
                values.iter().fold(high, |a, b| a.max(*b)),
            );
        }
        let winsorised = || values.iter().map(|value| f64::from(value.clamp(low, high)));
        let mean = winsorised().sum::<f64>() / values.len() as f64;
        let variance = winsorised().map(|v| (v - mean).powi(2)).sum::<f64>() / values.len() as f64;
        // The variation of a constant feature is unknown, so its magnitude is used.
        let range = if high > low { (high - low).min(f32::MAX) } else { low.abs().max(1.0) };
        RobustStats { low, range, mean: mean as f32, deviation: variance.sqrt() as f32 }
    }
}
