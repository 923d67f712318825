//! Kernels that are driven by index tables: copies of runs, and depthwise convolution.

use std::iter::zip;

use fearless_simd::{dispatch, prelude::*};

use super::{batch::Batch, simd::InstructionSet};

/// `len` consecutive values, and their offsets in a source and in a destination.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub source: u32,
    pub destination: u32,
    pub len: u32,
}

impl Run {
    pub fn reverse(self) -> Self {
        Self { source: self.destination, destination: self.source, len: self.len }
    }
}

/// Adds the `runs` of each sample of `input` to the same sample of `output`, whose samples are
/// `output_stride` values long.
pub fn add_runs(
    instruction_set: InstructionSet,
    runs: &[Run],
    input: Batch,
    output: &mut [f32],
    output_stride: usize,
) {
    #[inline(always)]
    fn add_run<S: Simd>(simd: S, source: &[f32], destination: &mut [f32]) {
        let (lane_count, mut offset) = (S::f32s::LEN, 0);
        while offset + lane_count <= source.len() {
            let vector = &mut destination[offset..offset + lane_count];
            let addend = S::f32s::from_slice(simd, &source[offset..offset + lane_count]);
            (S::f32s::from_slice(simd, vector) + addend).store_slice(vector);
            offset += lane_count;
        }
        zip(&mut destination[offset..], &source[offset..]).for_each(|(sum, x)| *sum += x);
    }
    dispatch!(instruction_set.0, simd => {
        for (index, output) in output.chunks_exact_mut(output_stride).enumerate() {
            let input = input.sample(index);
            for &Run { source, destination, len } in runs {
                let (source, destination) = (source as usize, destination as usize);
                match len as usize {
                    1 => output[destination] += input[source],
                    len => add_run(simd, &input[source..][..len], &mut output[destination..][..len]),
                }
            }
        }
    });
}

/// The offsets of an input row and of the row of weights that multiplies it.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    pub input: u32,
    pub weight: u32,
}

/// For each output row, the terms that it sums, in compressed sparse row form.
#[derive(Clone, Debug, Default)]
pub struct TermTable {
    terms: Vec<Term>,
    row_ends: Vec<u32>,
}

impl TermTable {
    pub fn push_row(&mut self, terms: impl IntoIterator<Item = Term>) {
        self.terms.extend(terms);
        self.row_ends.push(self.terms.len() as u32);
    }

    /// The table of the adjoint operator.
    pub fn transpose(&self, input_row_count: usize, stride: usize) -> Self {
        let mut rows = vec![Vec::new(); input_row_count];
        for (output_row, terms) in self.iter_rows().enumerate() {
            for term in terms {
                let input = (output_row * stride) as u32;
                rows[term.input as usize / stride].push(Term { input, weight: term.weight });
            }
        }
        let mut table = Self::default();
        rows.into_iter().for_each(|terms| table.push_row(terms));
        table
    }

    #[inline(always)]
    fn iter_rows(&self) -> impl Iterator<Item = &[Term]> {
        let mut start = 0;
        self.row_ends
            .iter()
            .map(move |&end| &self.terms[std::mem::replace(&mut start, end as usize)..end as usize])
    }
}

/// For each sample, `output[row] = bias + sum(input[term.input] * weights[term.weight])` over the
/// row's terms. Every row has the length of `bias`.
pub fn convolve_depthwise(
    instruction_set: InstructionSet,
    table: &TermTable,
    input: Batch,
    [weights, bias]: [&[f32]; 2],
    output: &mut [f32],
) {
    dispatch!(instruction_set.0, simd => {
        for (index, output) in output.chunks_exact_mut(table.row_ends.len() * bias.len()).enumerate() {
            let operands = [input.sample(index), weights, bias];
            for (terms, output) in zip(table.iter_rows(), output.chunks_exact_mut(bias.len())) {
                sum_row(simd, terms, operands, output);
            }
        }
    });
}

#[inline(always)]
fn sum_row<S: Simd>(simd: S, terms: &[Term], operands: [&[f32]; 3], output: &mut [f32]) {
    let mut column = 0;
    while column < output.len() {
        column += match (output.len() - column) / S::f32s::LEN {
            8.. => sum_tile::<S, 8>(simd, terms, operands, column, output),
            6.. => sum_tile::<S, 6>(simd, terms, operands, column, output),
            4.. => sum_tile::<S, 4>(simd, terms, operands, column, output),
            3 => sum_tile::<S, 3>(simd, terms, operands, column, output),
            2 => sum_tile::<S, 2>(simd, terms, operands, column, output),
            _ => sum_tile::<S, 1>(simd, terms, operands, column, output),
        };
    }
}

/// Computes `V` vectors of one output row, from `column` on. Returns the number of columns.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn sum_tile<S: Simd, const V: usize>(
    simd: S,
    terms: &[Term],
    [input, weights, bias]: [&[f32]; 3],
    column: usize,
    output: &mut [f32],
) -> usize {
    let (lane_count, width) = (S::f32s::LEN, V * S::f32s::LEN);
    let (input, weights, bias) = (&input[column..], &weights[column..], &bias[column..][..width]);
    let mut sums = [S::f32s::splat(simd, 0.0); V];
    for v in 0..V {
        sums[v] = S::f32s::from_slice(simd, &bias[v * lane_count..][..lane_count]);
    }
    for term in terms {
        let (input_offset, weight_offset) = (term.input as usize, term.weight as usize);
        let input = &input[input_offset..input_offset + width];
        let weights = &weights[weight_offset..weight_offset + width];
        for v in 0..V {
            let x = S::f32s::from_slice(simd, &input[v * lane_count..][..lane_count]);
            let weight = S::f32s::from_slice(simd, &weights[v * lane_count..][..lane_count]);
            sums[v] = x.mul_add(weight, sums[v]);
        }
    }
    let output = &mut output[column..][..width];
    for v in 0..V {
        sums[v].store_slice(&mut output[v * lane_count..][..lane_count]);
    }
    width
}
