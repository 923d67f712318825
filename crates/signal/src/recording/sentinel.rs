//! Detects a value that probably marks a failed reading, such as -127 or -9999.

use crate::value::Value;

/// The minimum number of distinct other values from which to judge the normal range.
const MIN_DISTINCT_VALUES: usize = 8;
/// A sentinel is at least this many times the normal range away from that range.
const MIN_RELATIVE_DISTANCE: f64 = 2.0;
/// In a column that is otherwise not negative, an integer up to this is a sentinel.
const MAX_NEGATIVE_SENTINEL: f64 = -99.0;

/// Returns the extremes of `column` that repeat and lie far from all other values.
pub(super) fn find_sentinels(column: impl Iterator<Item = Value> + Clone) -> Vec<f64> {
    let numbers = column.filter_map(Value::number);
    let (min, max) = compute_range(numbers.clone());
    let inner = numbers.clone().filter(|&number| min < number && number < max);
    let (low, high) = compute_range(inner.clone());
    let min_distance = MIN_RELATIVE_DISTANCE * (high - low);
    let is_low = low - min > min_distance
        || low >= 0.0 && min <= MAX_NEGATIVE_SENTINEL && min.fract() == 0.0;
    let candidates = [(min, is_low), (max, max - high > min_distance)].into_iter();
    let has_enough_values = || {
        let mut distinct = std::collections::HashSet::new();
        inner.clone().any(|number| {
            distinct.insert(number.to_bits()) && distinct.len() == MIN_DISTINCT_VALUES
        })
    };
    let is_repeated =
        |extreme: f64| numbers.clone().filter(|&number| number == extreme).nth(1).is_some();
    // Zero is a normal reading of a machine that is off.
    let sentinels =
        candidates.filter(|&(extreme, is_far)| is_far && extreme != 0.0 && is_repeated(extreme));
    sentinels.map(|(extreme, _)| extreme).filter(|_| has_enough_values()).collect()
}

fn compute_range(numbers: impl Iterator<Item = f64>) -> (f64, f64) {
    numbers.fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), number| {
        (min.min(number), max.max(number))
    })
}
