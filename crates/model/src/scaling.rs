//! Each feature's robust range, which scales it for the network.

use serde::{Deserialize, Serialize};

use crate::Quantiser;
use crate::statistics::{self, RobustStats};

/// Standardises a device's features.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    /// Each feature's robust mean.
    #[serde(rename = "centres")]
    pub centres: Vec<f32>,
    /// Each feature's robust standard deviation.
    #[serde(rename = "spreads")]
    pub spreads: Vec<f32>,
    /// The codec of compact slices.
    #[serde(rename = "quantiser")]
    pub quantiser: Quantiser,
}

impl Scaling {
    /// The bound on scaled values, which limits the effect of a spike on the network.
    pub const CLIP_LIMIT: f32 = 8.0;
    /// The spread of a feature that had no values. It is ignored by the network and sent exactly.
    pub const UNFITTED_SPREAD: f32 = statistics::UNFITTED_SPREAD;

    /// Fits to `slices` of `width` features, ignoring missing values and the outer percentiles.
    pub fn fit<'a>(width: usize, slices: impl Iterator<Item = &'a [f32]> + Clone) -> Self {
        let (mut centres, mut spreads) = (Vec::new(), Vec::new());
        for feature in 0..width {
            let values = slices.clone().map(|slice| slice[feature]).filter(|v| v.is_finite());
            let stats = RobustStats::new(values.collect());
            centres.push(stats.mean);
            spreads.push(stats.spread());
        }
        Scaling { centres, spreads, quantiser: Quantiser::fit(width, slices) }
    }

    /// Creates the scaling of an imported model. The quantiser covers three spreads on either side
    /// of each centre.
    pub fn from_moments(centres: Vec<f32>, spreads: Vec<f32>) -> Self {
        let ranges = centres.iter().zip(&spreads);
        let ranges =
            ranges.map(|(centre, spread)| (centre - 3.0 * spread.abs(), 6.0 * spread.abs()));
        Scaling { quantiser: Quantiser::from_ranges(ranges), centres, spreads }
    }

    /// The number of features.
    pub fn width(&self) -> usize {
        self.centres.len()
    }

    /// Scales and clips `slice`. A missing value becomes 0.
    pub fn apply(&self, slice: &[f32]) -> impl Iterator<Item = f32> {
        slice.iter().zip(&self.centres).zip(&self.spreads).map(|((value, centre), spread)| {
            let scaled = (value - centre) / spread;
            if scaled.is_nan() { 0.0 } else { scaled.clamp(-Self::CLIP_LIMIT, Self::CLIP_LIMIT) }
        })
    }

    /// Counts, for each feature, the values in `slices` that are clipped or ignored as unfitted.
    pub fn count_lost_values<'a>(&self, slices: impl Iterator<Item = &'a [f32]>) -> Vec<usize> {
        let mut counts = vec![0; self.width()];
        for slice in slices {
            let features = slice.iter().zip(self.apply(slice)).zip(&self.spreads);
            for (count, ((value, scaled), &spread)) in counts.iter_mut().zip(features) {
                let is_lost = scaled.abs() >= Self::CLIP_LIMIT || spread == Self::UNFITTED_SPREAD;
                *count += usize::from(is_lost && value.is_finite());
            }
        }
        counts
    }

    /// Returns the scaling of the features `sources`, with an unfitted one for `None`.
    pub fn select_features(&self, sources: &[Option<usize>]) -> Self {
        let select = |values: &[f32], unfitted| {
            sources.iter().map(|source| source.map_or(unfitted, |index| values[index])).collect()
        };
        Scaling {
            centres: select(&self.centres, 0.0),
            spreads: select(&self.spreads, Self::UNFITTED_SPREAD),
            quantiser: self.quantiser.select_features(sources),
        }
    }

    pub(crate) fn is_consistent(&self) -> bool {
        self.spreads.len() == self.width() && self.quantiser.width() == self.width()
    }
}
