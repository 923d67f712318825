//! Weights in the order in which the matrix product reads them: column panels, two vectors wide.
//!
//! With fused multiply-add, the product with a large matrix is bound by memory bandwidth. Such a
//! matrix may be quantised to 16 bits per weight, with one step size per column.

use std::iter::zip;

use aligned_vec::AVec;
use fearless_simd::prelude::*;
use ndarray::{Array2, ArrayView2};

use super::simd::InstructionSet;

/// Smaller matrices are not quantised.
const MIN_QUANTISED_WEIGHTS: usize = 1 << 16;
/// A matrix is not quantised if the median magnitude in some row is below this many steps. That
/// row's input may be much larger than the others, and would amplify the quantisation error.
const MIN_MEDIAN_STEPS: f32 = 1_024.0;
/// The magnitude of a column's largest weight, in steps.
const MAX_STEPS: f32 = 32_767.0;

/// How weights may be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    /// Always in `f32`.
    Exact,
    /// In 16 bits where that is faster. The error grows with the norm of the input, so this is
    /// only accurate for standardised inputs.
    Reduced,
}

/// The storage unit of packed weights.
pub trait Word: Copy + Default {
    /// The number of vectors of words in one row of a panel.
    const VECTORS: usize;

    /// Loads the two vectors of weights in `row`.
    fn load<S: Simd>(simd: S, row: &[Self]) -> [S::f32s; 2];
}

impl Word for f32 {
    const VECTORS: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[f32]) -> [S::f32s; 2] {
        let (left, right) = row.split_at(S::f32s::LEN);
        [S::f32s::from_slice(simd, left), S::f32s::from_slice(simd, right)]
    }
}

/// A left weight is the low half of a word minus `ZERO_POINT`. A right weight is the whole word,
/// whose high half compensates for the low half. Unpacking then needs no shift or shuffle, which
/// would compete with the multiplications for execution ports.
impl Word for i32 {
    const VECTORS: usize = 1;

    #[inline(always)]
    fn load<S: Simd>(simd: S, row: &[i32]) -> [S::f32s; 2] {
        let words = S::i32s::from_slice(simd, row);
        [(words & LOW_MASK).to_float::<S::f32s>() - ZERO_POINT as f32, words.to_float()]
    }
}

const LOW_MASK: i32 = 0xFFFF;
const ZERO_POINT: i32 = 0x8000;
const HIGH_UNIT: f32 = 65_536.0;

/// Packs two weights, both in steps, into one word.
fn pack_word(left: f32, right: f32) -> i32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    let round = |x: f32| (x + 12_582_912.0).to_bits() as i32;
    let low = (round(left) + ZERO_POINT) & LOW_MASK;
    round(right - low as f32 / HIGH_UNIT) << 16 | low
}

/// The panels of a matrix, stored contiguously.
#[derive(Clone, Debug)]
pub struct Panels {
    pub values: Values,
    /// The scale factor of each column, including padding columns.
    pub scales: Vec<f32>,
    lanes: usize,
}

#[derive(Clone, Debug)]
pub enum Values {
    Exact(AVec<f32>),
    Quantised(AVec<i32>),
}

impl Panels {
    pub fn new(
        weights: ArrayView2<f32>,
        precision: Precision,
        instruction_set: InstructionSet,
    ) -> Self {
        let ((row_count, column_count), lanes) = (weights.dim(), instruction_set.lane_count());
        let weights = weights.as_standard_layout();
        let weights = weights.as_slice().expect("the layout is standard");
        if precision == Precision::Reduced
            && weights.len() >= MIN_QUANTISED_WEIGHTS
            && instruction_set.has_fma()
            && let Some(quantised) = Self::quantise(weights, column_count, lanes)
        {
            return quantised;
        }
        let (width, padded_width) = (2 * lanes, column_count.next_multiple_of(2 * lanes));
        let mut values = allocate_zeros(row_count * padded_width);
        for (i, row) in weights.chunks(column_count).enumerate() {
            for (panel, part) in zip(values.chunks_mut(row_count * width), row.chunks(width)) {
                panel[i * width..][..part.len()].copy_from_slice(part);
            }
        }
        Self { values: Values::Exact(values), scales: vec![1.0; padded_width], lanes }
    }

    fn quantise(weights: &[f32], column_count: usize, lanes: usize) -> Option<Self> {
        let (row_count, padded_width) =
            (weights.len() / column_count, column_count.next_multiple_of(2 * lanes));
        let mut steps = vec![0f32; padded_width];
        for row in weights.chunks(column_count) {
            zip(&mut steps, row).for_each(|(step, w)| *step = step.max(w.abs() / MAX_STEPS));
        }
        let (mut words, mut counts) =
            (allocate_zeros(row_count * padded_width / 2), vec![0.0; padded_width]);
        for (i, row) in weights.chunks(column_count).enumerate() {
            for (count, (weight, step)) in zip(&mut counts, zip(row, &steps)) {
                *count = weight / step.max(f32::MIN_POSITIVE);
            }
            if 2 * counts.iter().filter(|count| count.abs() >= MIN_MEDIAN_STEPS).count()
                < column_count
            {
                return None;
            }
            for (panel, counts) in
                zip(words.chunks_mut(row_count * lanes), counts.chunks(2 * lanes))
            {
                let pairs = zip(&counts[..lanes], &counts[lanes..]);
                zip(&mut panel[i * lanes..], pairs)
                    .for_each(|(word, (&left, &right))| *word = pack_word(left, right));
            }
        }
        steps.chunks_mut(lanes).skip(1).step_by(2).flatten().for_each(|right| *right /= HIGH_UNIT);
        Some(Self { values: Values::Quantised(words), scales: steps, lanes })
    }

    /// Reconstructs the weight matrix.
    pub fn unpack(&self, row_count: usize, column_count: usize) -> Array2<f32> {
        Array2::from_shape_fn((row_count, column_count), |(row, column)| {
            let (vector, lane) = (column / self.lanes, column % self.lanes);
            let (start, side) = ((vector / 2 * row_count + row) * self.lanes, vector % 2);
            let value = match &self.values {
                Values::Exact(values) => values[2 * start + side * self.lanes + lane],
                Values::Quantised(words) if side == 0 => {
                    ((words[start + lane] & LOW_MASK) - ZERO_POINT) as f32
                }
                Values::Quantised(words) => words[start + lane] as f32,
            };
            value * self.scales[column]
        })
    }
}

fn allocate_zeros<W: Word>(count: usize) -> AVec<W> {
    let mut words = AVec::with_capacity(0, count);
    words.resize(count, W::default());
    words
}
