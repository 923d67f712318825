//! A borrowed batch of equally long vectors, and the elementwise map over such batches.

use std::{array::from_fn, iter::zip, slice};

use fearless_simd::prelude::*;

use super::{
    padded_matrix::PaddedMatrix,
    simd::{WIDE, Wide},
};

/// `count` samples of `len` values each, `stride` values apart. Any further sample reads as
/// `fallback`, so a batch of one broadcasts without a copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch<'a> {
    pub values: &'a [f32],
    pub fallback: &'a [f32],
    pub len: usize,
    pub stride: usize,
    pub count: usize,
}

impl<'a> Batch<'a> {
    #[inline(always)]
    pub fn sample(&self, index: usize) -> &'a [f32] {
        &self.unbounded_sample(index)[..self.len]
    }

    /// The sample at `index`, followed by the rest of the underlying buffer.
    #[inline(always)]
    fn unbounded_sample(&self, index: usize) -> &'a [f32] {
        if index < self.count { &self.values[index * self.stride..] } else { self.fallback }
    }
}

impl<'a> From<&'a [f32]> for Batch<'a> {
    #[inline]
    fn from(values: &'a [f32]) -> Self {
        Self { values, fallback: values, len: values.len(), stride: values.len(), count: 1 }
    }
}

impl<'a> From<&'a PaddedMatrix> for Batch<'a> {
    #[inline]
    fn from(matrix: &'a PaddedMatrix) -> Self {
        let (values, stride) = (matrix.values(), matrix.stride());
        Self { values, fallback: values, len: stride, stride, count: matrix.row_count() }
    }
}

/// Fills `outputs`, which hold whole samples contiguously, with `function` of the `inputs`.
///
/// The last vector of a sample may extend into the next sample, which then overwrites it. A vector
/// that would extend past a buffer is copied, so the inner loop needs no bounds checks.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
pub(super) fn map_vectors<S: Simd, const I: usize, const O: usize>(
    simd: S,
    inputs: [Batch; I],
    mut outputs: [&mut [f32]; O],
    function: impl Fn([Wide<S>; I]) -> [Wide<S>; O],
) {
    let (len, output_len) = (inputs[0].len, outputs[0].len());
    let (mut partial_inputs, mut partial_outputs) = ([[0.0; WIDE]; I], [[0.0; WIDE]; O]);
    let (mut sample, mut offset) = (0, 0);
    while sample * len < output_len {
        let start = sample * len + offset;
        let mut count = (len - offset).div_ceil(WIDE).min((output_len - start) / WIDE);
        let mut sources = [&[][..]; I];
        for i in 0..I {
            sources[i] = &inputs[i].unbounded_sample(sample)[offset..];
            count = count.min(sources[i].len() / WIDE);
        }
        let is_partial = count == 0;
        if is_partial {
            for (source, vector) in zip(&mut sources, &mut partial_inputs) {
                copy_prefix(source, vector);
                *source = vector;
            }
            count = 1;
        }
        let mut arguments = [&[][..]; I];
        for i in 0..I {
            arguments[i] = &sources[i].as_chunks::<WIDE>().0[..count];
        }
        let mut results: [&mut [[f32; WIDE]]; O] = from_fn(|_| Default::default());
        for (result, (output, vector)) in zip(&mut results, zip(&mut outputs, &mut partial_outputs))
        {
            let vectors = if is_partial {
                slice::from_mut(vector)
            } else {
                output[start..].as_chunks_mut().0
            };
            *result = &mut vectors[..count];
        }
        for index in 0..count {
            let mut vectors = [Wide::splat(simd, 0.0); I];
            for i in 0..I {
                vectors[i] = Wide::from_slice(simd, &arguments[i][index]);
            }
            let vectors = function(vectors);
            for o in 0..O {
                vectors[o].store_slice(&mut results[o][index]);
            }
        }
        if is_partial {
            for o in 0..O {
                copy_prefix(&partial_outputs[o], &mut outputs[o][start..]);
            }
        }
        offset += count * WIDE;
        if offset >= len {
            (sample, offset) = (sample + 1, 0);
        }
    }
}

/// Copies as many values as the shorter slice has.
#[cold]
#[inline(never)]
fn copy_prefix(source: &[f32], destination: &mut [f32]) {
    let len = source.len().min(destination.len());
    destination[..len].copy_from_slice(&source[..len]);
}

/// Runs [`map_vectors`] on `instruction_set`. Each input is anything that converts to a [`Batch`].
macro_rules! map_batches {
    ($instruction_set:expr, [$($input:ident),+] => $outputs:expr, $body:expr) => {{
        let (inputs, outputs) = ([$(Batch::from($input)),+], $outputs);
        fearless_simd::dispatch!($instruction_set.0, simd => $crate::kernel::batch::map_vectors(
            simd,
            inputs,
            outputs,
            #[inline(always)]
            |[$($input),+]| $body,
        ))
    }};
}
pub(super) use map_batches;
