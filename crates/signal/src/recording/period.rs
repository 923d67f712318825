//! Estimates the period of rows from their times, and numbers their rounds.

use std::time::Duration;

/// A step of at least this many periods is a gap. A shorter one is jitter.
const MIN_GAP_PERIODS: f64 = 1.75;
/// The steps are uneven if more than this fraction are gaps, or are under half of the median.
const MAX_IRREGULAR_FRACTION: f64 = 0.25;

#[derive(Clone, Copy)]
pub(super) struct PeriodEstimate {
    pub period: Duration,
    /// If true, `period` is `mean`. If false, it is the median step.
    pub is_uneven: bool,
    /// The mean of the steps that are not gaps, rounded. Unlike a median, it does not drift against
    /// the rows' clock when their jitter is skewed.
    pub mean: Duration,
}

/// Estimates the period of sorted `times` in nanoseconds. Returns `None` if they are all equal.
pub(super) fn estimate_period(times: &[i64]) -> Option<PeriodEstimate> {
    let steps = times.array_windows().map(|&[previous, time]| time.abs_diff(previous));
    let mut steps = Vec::from_iter(steps.filter(|&step| step > 0));
    steps.sort_unstable();
    let median = *steps.get(steps.len().checked_sub(1)? / 2)?;
    let is_irregular =
        |&&step: &&u64| !(0.5..MIN_GAP_PERIODS).contains(&(step as f64 / median as f64));
    let irregular_count = steps.iter().filter(is_irregular).count();
    let is_uneven = irregular_count as f64 > (MAX_IRREGULAR_FRACTION * steps.len() as f64).max(2.0);
    // Readings that arrive in bursts have a tiny median step, so only outages count as gaps there.
    let max_step = match is_uneven {
        true => steps[steps.len() * 9 / 10].saturating_mul(10),
        false => median.max((median as f64 * MIN_GAP_PERIODS) as u64),
    };
    steps.retain(|&step| step <= max_step);
    let mean = steps.iter().map(|&step| step as f64).sum::<f64>() / steps.len() as f64;
    let mean = round_period(Duration::from_nanos(mean as u64));
    let period = if is_uneven { mean } else { Duration::from_nanos(median) };
    Some(PeriodEstimate { period, is_uneven, mean })
}

/// Rounds `period` to two significant digits, or to whole seconds above 10 s.
fn round_period(period: Duration) -> Duration {
    let nanos = period.as_nanos().max(1);
    let precision = 10_u128.pow(nanos.ilog10().saturating_sub(1).min(9));
    Duration::from_nanos_u128((nanos + precision / 2) / precision * precision)
}

/// Numbers the rounds of `times` step by step, so that jitter and drift never add up to a gap.
pub(super) fn number_rounds(times: &[i64], period: Duration) -> Vec<u64> {
    let later = times.array_windows().scan(0_u64, |round, &[previous, time]| {
        let periods = Duration::from_nanos(time.abs_diff(previous)).div_duration_f64(period);
        *round = round.saturating_add(if periods < MIN_GAP_PERIODS {
            1
        } else {
            periods.round() as u64
        });
        Some(*round)
    });
    std::iter::once(0).chain(later).collect()
}
