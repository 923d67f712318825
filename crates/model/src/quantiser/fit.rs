//! Fits a [`Quantiser`] to a device's slices.
//!
//! A linear expert reads small differences between correlated features, so a feature's step follows
//! its standard deviation given the others. Prediction recovers most of the bits that this costs.

use faer::Mat;

use super::{FRACTION_BITS, FeatureQuantiser, Grid, Prediction, Quantiser};
use crate::linalg::{compute_gram, invert_cholesky_factor, multiply};
use crate::statistics::RobustStats;
use crate::transform::try_logarithm;

/// The most slices that a fit reads.
const SAMPLE_SIZE: usize = 768;
/// Features are modelled jointly in blocks of at most this many.
const BLOCK_WIDTH: usize = 64;
/// A feature's step, in standard deviations given the other features of its block.
const STEP_DEVIATIONS: f64 = 0.8;
/// The most terms of a [`Prediction`].
const MAX_TERMS: usize = 4;
/// A term must explain this fraction of the remaining variance.
const MIN_TERM_GAIN: f64 = 0.05;
/// The variance of the rounding error, in squared steps.
const ROUNDING_VARIANCE: f64 = 1.0 / 12.0;

/// One feature's sample, after its logarithm.
struct Column {
    log_scale: Option<f32>,
    stats: RobustStats,
    /// A missing value is replaced by the mean, and an outlier is clipped.
    values: Vec<f32>,
}

impl Quantiser {
    /// Fits to `slices` of `width` features, which are in the order of their rounds.
    pub fn fit<'a>(width: usize, slices: impl Iterator<Item = &'a [f32]>) -> Self {
        let mut slices = Vec::from_iter(slices);
        slices.dedup();
        let stride = slices.len().div_ceil(SAMPLE_SIZE).max(1);
        let read_column = |feature: usize| {
            Column::new(slices.iter().step_by(stride).map(|slice| slice[feature]).collect())
        };
        let columns = Vec::from_iter((0..width).map(read_column));
        let block_width = width.div_ceil(width.div_ceil(BLOCK_WIDTH).max(1)).max(1);
        Quantiser(columns.chunks(block_width).flat_map(|block| fit_block(block, width)).collect())
    }
}

impl Column {
    fn new(mut values: Vec<f32>) -> Self {
        let finite = Vec::from_iter(values.iter().copied().filter(|value| value.is_finite()));
        let (log_scale, finite) = match try_logarithm(&finite) {
            Some((log_scale, logarithms)) => (Some(log_scale), logarithms),
            None => (None, finite),
        };
        let stats = RobustStats::new(finite);
        let (low, high) = (stats.low - stats.range, stats.low + 2.0 * stats.range);
        for value in &mut values {
            let transformed = Grid { log_scale, ..Grid::UNFITTED }.transform(*value);
            *value = if value.is_finite() { transformed.clamp(low, high) } else { stats.mean };
        }
        Column { log_scale, stats, values }
    }

    /// Returns the grid whose step is the fraction `relative_step` of the range. It has a point at
    /// 0, so that zeros stay zeros and no value changes its sign.
    fn build_grid(&self, relative_step: f32) -> Grid {
        let step = (relative_step * self.stats.range).max(f32::MIN_POSITIVE);
        let low = (self.stats.low / step).round() * step;
        let low = if low.is_finite() { low } else { self.stats.low };
        Grid { low, step, log_scale: self.log_scale }
    }
}

/// Fits the features `columns` of a slice that has `width` in all.
fn fit_block(columns: &[Column], width: usize) -> Vec<FeatureQuantiser> {
    // A narrow slice gets more steps in each range. Its rounding errors do not average out, and its
    // bytes are few beside the overhead of a message.
    let max_step_count = (100_000 / (width * width)).clamp(32, 1_024) as f32;
    let min_step_count = f32::from(Quantiser::count_min_steps(width));
    let steps = compute_conditional_deviations(columns).into_iter().map(|deviation| {
        ((STEP_DEVIATIONS * deviation) as f32).max(1.0 / max_step_count).min(1.0 / min_step_count)
    });
    let grids = Vec::from_iter(columns.iter().zip(steps).map(|(c, step)| c.build_grid(step)));

    let rows = Vec::from_iter((0..columns[0].values.len()).map(|row| {
        let find_index = |(column, grid): (&Column, &Grid)| {
            ((column.values[row] - grid.low) / grid.step).round() as i16
        };
        Vec::from_iter(columns.iter().zip(&grids).map(find_index))
    }));
    let mut covariance =
        compute_covariance(rows.len(), columns.len(), |row, column| rows[row][column].into());
    (0..columns.len()).for_each(|index| covariance[(index, index)] += ROUNDING_VARIANCE);
    let fit_feature = |(feature, grid)| {
        // A regression would turn the zeros of a sparse feature into small residuals.
        let candidates = [Vec::new(), select_terms(&covariance, feature).unwrap_or_default()];
        let [constant, linear] = candidates.map(|terms| fit_intercept(terms, &rows, feature));
        let prediction = if linear.0 < constant.0 - MIN_TERM_GAIN { linear.1 } else { constant.1 };
        FeatureQuantiser { grid, prediction }
    };
    grids.into_iter().enumerate().map(fit_feature).collect()
}

fn compute_covariance(
    row_count: usize,
    width: usize,
    get_value: impl Fn(usize, usize) -> f64,
) -> Mat<f64> {
    let mut deviations = Mat::from_fn(row_count, width, get_value);
    for column in 0..width {
        let values = deviations.col_as_slice_mut(column);
        let mean = values.iter().sum::<f64>() / row_count as f64;
        values.iter_mut().for_each(|value| *value = (*value - mean) / (row_count as f64).sqrt());
    }
    compute_gram(deviations.as_ref())
}

/// Returns each column's standard deviation given the others, as a fraction of its range. That of a
/// constant column is 1, because nothing is known to depend on its small changes.
fn compute_conditional_deviations(columns: &[Column]) -> Vec<f64> {
    let mut covariance =
        compute_covariance(columns[0].values.len(), columns.len(), |row, index| {
            let Column { stats, values, .. } = &columns[index];
            (f64::from(values[row]) - f64::from(stats.mean))
                / f64::from(stats.range.max(f32::MIN_POSITIVE))
        });
    for index in 0..columns.len() {
        let variance = &mut covariance[(index, index)];
        *variance += if *variance < 1e-12 { 1.0 } else { 1e-9 };
    }
    let Some(factor) = invert_cholesky_factor(covariance.as_ref()) else {
        return vec![0.0; columns.len()];
    };
    factor.col_iter().map(|column| column.iter().map(|x| x * x).sum::<f64>().powf(-0.5)).collect()
}

/// Regresses `feature` on earlier features, which it selects greedily.
fn select_terms(covariance: &Mat<f64>, feature: usize) -> Option<Vec<(u8, i16)>> {
    // The covariances that the selected features leave unexplained.
    let mut remainder = covariance.submatrix(0, 0, feature + 1, feature + 1).to_owned();
    let mut selected = Vec::new();
    while selected.len() < MAX_TERMS {
        let candidates = (0..feature).filter(|index| !selected.contains(index));
        let gains = candidates
            .map(|index| (index, remainder[(index, feature)].powi(2) / remainder[(index, index)]));
        let best = gains.max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((index, _)) =
            best.filter(|(_, gain)| *gain >= MIN_TERM_GAIN * remainder[(feature, feature)])
        else {
            break;
        };
        remainder = Mat::from_fn(feature + 1, feature + 1, |row, column| {
            remainder[(row, column)]
                - remainder[(row, index)] * remainder[(index, column)] / remainder[(index, index)]
        });
        selected.push(index);
    }
    let count = selected.len();
    let system =
        Mat::from_fn(count, count, |row, column| covariance[(selected[row], selected[column])]);
    let targets = Mat::from_fn(count, 1, |row, _| covariance[(selected[row], feature)]);
    let inverse = compute_gram(invert_cholesky_factor(system.as_ref())?.as_ref());
    let weights = multiply(inverse.as_ref(), targets.as_ref());
    let terms = selected.iter().zip(weights.col(0).iter()).map(|(index, weight)| {
        ((feature - index) as u8, (weight * f64::from(1 << FRACTION_BITS)).round() as i16)
    });
    Some(terms.collect())
}

/// Returns the prediction with `terms` whose median residual in `rows` is 0, after its cost: the
/// mean logarithm of the residuals' magnitudes.
fn fit_intercept(terms: Vec<(u8, i16)>, rows: &[Vec<i16>], feature: usize) -> (f64, Prediction) {
    let prediction = Prediction { intercept: 0, terms };
    let mut residuals = Vec::from_iter(
        rows.iter().map(|row| row[feature].wrapping_sub(prediction.predict_index(&row[..feature]))),
    );
    if residuals.is_empty() {
        return (0.0, prediction);
    }
    let median = *residuals.select_nth_unstable(rows.len() / 2).1;
    let costs = residuals.iter().map(|residual| (0.3 + f64::from(residual.abs_diff(median))).ln());
    (costs.sum::<f64>() / rows.len() as f64, Prediction { intercept: median, ..prediction })
}
