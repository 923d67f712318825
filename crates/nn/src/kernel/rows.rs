//! Kernels that combine every row of a matrix with the same vector.

use fearless_simd::{dispatch, prelude::*};
use rand::Rng;

use super::{
    padded_matrix::{Gaussians, PaddedMatrix},
    simd::{InstructionSet, WIDE, Wide},
};

/// `output = input * factors`.
pub fn scale(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: &[f32],
    output: &mut PaddedMatrix,
) {
    output.reshape(input.row_count(), input.stride());
    dispatch!(instruction_set.0, simd => scale_rows::<_, false>(simd, input, factors, output));
}

/// `output += input * factors`.
pub fn add_scaled(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: &[f32],
    output: &mut PaddedMatrix,
) {
    dispatch!(instruction_set.0, simd => scale_rows::<_, true>(simd, input, factors, output));
}

/// Adds each row's sum of `input^2 * factors` to its element of `totals`.
pub fn add_squares(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: &[f32],
    totals: &mut [f32],
) {
    dispatch!(instruction_set.0, simd => reduce_rows::<_, true>(simd, input, factors, totals));
}

/// Adds each row's sum of `input * factors` to its element of `totals`.
pub fn add_products(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: &[f32],
    totals: &mut [f32],
) {
    dispatch!(instruction_set.0, simd => reduce_rows::<_, false>(simd, input, factors, totals));
}

/// Writes one row of `sums` per row of `input`. Each row of `input * factors` is read as a matrix
/// with `column_count` columns, a whole number of vectors, and its columns are summed.
pub fn sum_column_products(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: &[f32],
    column_count: usize,
    sums: &mut PaddedMatrix,
) {
    #[inline(always)]
    fn sum_columns<S: Simd>(simd: S, row: &[f32], factors: &[f32], sums: &mut [f32]) {
        let (lane_count, column_count, factors) = (S::f32s::LEN, sums.len(), &factors[..row.len()]);
        for (index, sums) in sums.chunks_exact_mut(lane_count).enumerate() {
            let [mut a, mut b, mut c] = [S::f32s::splat(simd, 0.0); 3];
            let mut start = index * lane_count;
            while let Some(values) = row.get(start..start + lane_count) {
                let factor = S::f32s::from_slice(simd, &factors[start..start + lane_count]);
                (a, b, c) = (b, c, factor.mul_add(S::f32s::from_slice(simd, values), a));
                start += column_count;
            }
            (a + b + c).store_slice(sums);
        }
    }
    sums.reshape(input.row_count(), column_count);
    for (index, row) in input.iter_rows().enumerate() {
        dispatch!(instruction_set.0, simd => sum_columns(simd, row, factors, sums.row_mut(index)));
    }
}

/// Raises each element of `maxima` to the maximum over the rows of `input^2 * factor`, with one
/// factor per row.
pub fn max_scaled_squares(
    instruction_set: InstructionSet,
    input: &PaddedMatrix,
    factors: impl Iterator<Item = f32>,
    maxima: &mut [f32],
) {
    #[inline(always)]
    fn update_maxima<S: Simd>(simd: S, row: &[f32], factor: f32, maxima: &mut [f32]) {
        for (x, maxima) in iter_vectors(simd, row).zip(maxima.chunks_exact_mut(S::f32s::LEN)) {
            (x * factor * x).max(S::f32s::from_slice(simd, maxima)).store_slice(maxima);
        }
    }
    for (row, factor) in input.iter_rows().zip(factors) {
        dispatch!(instruction_set.0, simd => update_maxima(simd, row, factor, maxima));
    }
}

/// Computes the dot product of two padded rows.
pub fn dot(instruction_set: InstructionSet, a: &[f32], b: &[f32]) -> f32 {
    dispatch!(instruction_set.0, simd => reduce_row::<_, false>(simd, a, b))
}

/// Writes the moments of inputs after dropout with these `odds`. An empty `variance` means zero.
pub fn apply_dropout(
    instruction_set: InstructionSet,
    mean: &[f32],
    variance: &[f32],
    odds: f32,
    output: &mut Gaussians,
) {
    output.mean.values_mut().copy_from_slice(mean);
    let (means, variances) = (output.mean.pad_to_wide(), output.variance.pad_to_wide());
    dispatch!(instruction_set.0, simd => {
        let variances = variances.as_chunks_mut::<WIDE>().0;
        for (mean, variance) in means.as_chunks::<WIDE>().0.iter().zip(variances) {
            let mean = Wide::from_slice(simd, mean);
            (mean * odds * mean).store_slice(variance);
        }
    });
    for (output, input) in variances.iter_mut().zip(variance) {
        *output += (1.0 + odds) * input;
    }
}

/// Applies inverted dropout with these `odds` to `values`, in place.
pub fn apply_random_mask(values: &mut [f32], odds: f32, rng: &mut impl Rng) {
    let gain = 1.0 + odds;
    let keep_threshold = (u32::MAX as f32 / gain) as u32;
    for value in values {
        *value *= gain * f32::from(rng.next_u32() < keep_threshold);
    }
}

#[inline(always)]
fn scale_rows<S: Simd, const ADD: bool>(
    simd: S,
    input: &PaddedMatrix,
    factors: &[f32],
    output: &mut PaddedMatrix,
) {
    for (index, row) in input.iter_rows().enumerate() {
        let outputs = output.row_mut(index).chunks_exact_mut(S::f32s::LEN);
        let operands = iter_vectors(simd, row).zip(iter_vectors(simd, factors));
        for ((x, factor), output) in operands.zip(outputs) {
            let y =
                if ADD { x.mul_add(factor, S::f32s::from_slice(simd, output)) } else { x * factor };
            y.store_slice(output);
        }
    }
}

#[inline(always)]
fn reduce_rows<S: Simd, const SQUARE: bool>(
    simd: S,
    input: &PaddedMatrix,
    factors: &[f32],
    totals: &mut [f32],
) {
    for (row, total) in input.iter_rows().zip(totals) {
        *total += reduce_row::<S, SQUARE>(simd, row, factors);
    }
}

#[inline(always)]
fn reduce_row<S: Simd, const SQUARE: bool>(simd: S, row: &[f32], factors: &[f32]) -> f32 {
    // Rotating through the accumulators hides the latency of the additions.
    let [mut a, mut b, mut c] = [S::f32s::splat(simd, 0.0); 3];
    for (x, factor) in iter_vectors(simd, row).zip(iter_vectors(simd, factors)) {
        (a, b, c) = (b, c, if SQUARE { x * factor } else { factor }.mul_add(x, a));
    }
    (a + b + c).reduce_sum()
}

#[inline(always)]
fn iter_vectors<S: Simd>(simd: S, values: &[f32]) -> impl Iterator<Item = S::f32s> {
    values.chunks_exact(S::f32s::LEN).map(move |vector| S::f32s::from_slice(simd, vector))
}
