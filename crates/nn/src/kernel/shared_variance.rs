//! The convolution of variance that is shared by all positions of a channel.
//!
//! Within an input channel, the taps are perfectly correlated, so their standard deviations add
//! before squaring: `output = sum over channels of (sum over taps of weight sd)^2`.

use std::{array::from_fn, iter::zip};

use fearless_simd::{dispatch, prelude::*};

use super::{
    matrix::{PackedMatrix, Patches, RowSource},
    panels::Word,
    simd::InstructionSet,
};

/// With two vectors per row, and a sum and a total for each, three rows take twelve registers.
const TILE_ROWS: usize = 3;

/// The length of the `buffer` that [`convolve_shared_variance`] needs for `patches` with this many
/// taps and channels.
pub fn compute_buffer_len(tap_count: usize, channel_count: usize) -> usize {
    TILE_ROWS * tap_count * channel_count
}

/// Convolves the standard deviations in `patches` with the weights of `matrix`.
pub fn convolve_shared_variance(
    instruction_set: InstructionSet,
    matrix: &PackedMatrix,
    patches: &Patches,
    mut buffer: &mut [f32],
    output: &mut [f32],
) {
    let (weights, channel_count) = (matrix.exact_panels(), patches.zeros.len());
    let (stride, patch_len) = (output.len() / patches.row_count, patches.tap_count * channel_count);
    let mut tile = from_fn(|_| buffer.split_off_mut(..patch_len).expect("`buffer` holds a tile"));
    for (index, output) in output.chunks_mut(TILE_ROWS * stride).enumerate() {
        for (row, patch) in zip(index * TILE_ROWS..patches.row_count, &mut tile) {
            for (tap, sds) in patch.chunks_mut(channel_count).enumerate() {
                sds.copy_from_slice(patches.segment(patches.row(row), tap, channel_count));
            }
        }
        dispatch!(instruction_set.0, simd => {
            compute_tile(simd, weights, &tile, channel_count, output, stride)
        });
    }
}

/// Fills the rows of `output`, one per patch in `tile`. Further patches are ignored.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn compute_tile<S: Simd>(
    simd: S,
    weights: &[f32],
    [a, b, c]: &[&mut [f32]; TILE_ROWS],
    channel_count: usize,
    output: &mut [f32],
    stride: usize,
) {
    let (lane_count, panel_width, len) = (S::f32s::LEN, 2 * S::f32s::LEN, a.len());
    let patches = [&a[..len], &b[..len], &c[..len]];
    let zeros = [[S::f32s::splat(simd, 0.0); 2]; TILE_ROWS];
    for first_column in (0..stride).step_by(panel_width) {
        let panel = &weights[first_column * len..][..panel_width * len];
        let mut totals = zeros;
        for channel in 0..channel_count {
            let (mut sums, mut index) = (zeros, channel);
            while index < len {
                let weights = f32::load(simd, &panel[index * panel_width..][..panel_width]);
                for r in 0..TILE_ROWS {
                    for v in 0..2 {
                        sums[r][v] = weights[v].mul_add(patches[r][index], sums[r][v]);
                    }
                }
                index += channel_count;
            }
            for r in 0..TILE_ROWS {
                for v in 0..2 {
                    totals[r][v] = sums[r][v].mul_add(sums[r][v], totals[r][v]);
                }
            }
        }
        for r in 0..TILE_ROWS {
            for v in 0..2 {
                let column = first_column + v * lane_count;
                if column < stride && r * stride < output.len() {
                    totals[r][v].store_slice(&mut output[r * stride + column..][..lane_count]);
                }
            }
        }
    }
}
