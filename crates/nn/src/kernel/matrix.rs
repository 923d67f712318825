//! The matrix product: for means, for means and variances together, and for convolution patches.
//!
//! Variances are multiplied by the squared weights, which are computed in registers.

use fearless_simd::{dispatch, prelude::*};
use ndarray::{Array2, ArrayView1, ArrayView2};

use super::{
    padded_matrix::{Gaussians, PaddedMatrix},
    panels::{Panels, Precision, Values, Word},
    simd::InstructionSet,
};

// The planes of a product. Means are multiplied by the weights, and variances by their squares.
const MEANS: usize = 0;
const VARIANCES: usize = 1;

/// An offset in [`Patches`] that is beyond every tensor, and therefore reads as zeros.
pub(crate) const PADDING_OFFSET: u32 = 1 << 30;

/// Weights and biases, packed for one instruction set.
#[derive(Clone, Debug)]
pub(crate) struct PackedMatrix {
    panels: Panels,
    /// Padded with zeros to the output stride.
    bias: Vec<f32>,
    input_count: usize,
    output_count: usize,
    instruction_set: InstructionSet,
}

impl PackedMatrix {
    pub fn new(
        weights: ArrayView2<f32>,
        bias: Option<ArrayView1<f32>>,
        precision: Precision,
        instruction_set: InstructionSet,
    ) -> Self {
        let (input_count, output_count) = weights.dim();
        let mut bias = bias.map_or_else(Vec::new, |bias| bias.to_vec());
        bias.resize(output_count.next_multiple_of(instruction_set.lane_count()), 0.0);
        let panels = Panels::new(weights, precision, instruction_set);
        Self { panels, bias, input_count, output_count, instruction_set }
    }

    pub fn output_count(&self) -> usize {
        self.output_count
    }

    pub fn unpack_weights(&self) -> Array2<f32> {
        self.panels.unpack(self.input_count, self.output_count)
    }

    /// `output = input W + b`.
    pub fn apply(&self, input: &PaddedMatrix, output: &mut PaddedMatrix) {
        self.multiply(input, output, 1.0);
    }

    /// `output = input W`.
    pub fn project(&self, input: &PaddedMatrix, output: &mut PaddedMatrix) {
        self.multiply(input, output, 0.0);
    }

    fn multiply(&self, input: &PaddedMatrix, output: &mut PaddedMatrix, bias_factor: f32) {
        let output = self.reshape_output(input, output);
        match input.row_count() {
            1 => self.run(SingleRow([input], [output]), bias_factor),
            _ => self.run(MultiRow::<MEANS, _>(input, output), bias_factor),
        }
    }

    /// `mean' = mean W + b` and `variance' = variance W^2`.
    pub fn propagate(&self, input: &Gaussians, output: &mut Gaussians) {
        let mean = self.reshape_output(&input.mean, &mut output.mean);
        let variance = self.reshape_output(&input.variance, &mut output.variance);
        if input.mean.row_count() == 1 {
            self.run(SingleRow([&input.mean, &input.variance], [mean, variance]), 1.0);
        } else {
            self.run(MultiRow::<MEANS, _>(&input.mean, mean), 1.0);
            self.run(MultiRow::<VARIANCES, _>(&input.variance, variance), 0.0);
        }
    }

    /// The weights, as [`Panels`] arranges them.
    ///
    /// # Panics
    /// Unless they were packed with [`Precision::Exact`].
    pub(super) fn exact_panels(&self) -> &[f32] {
        let Values::Exact(values) = &self.panels.values else {
            panic!("convolution requires `Precision::Exact`");
        };
        values
    }

    /// `output = patches W + b`. Requires [`Precision::Exact`].
    pub fn convolve(&self, patches: &Patches, output: &mut [f32]) {
        let values = self.exact_panels();
        match patches.row_count {
            1 => self.run_on(values, SingleRow([patches], [output]), 1.0),
            _ => self.run_on(values, MultiRow::<MEANS, _>(patches, output), 1.0),
        }
    }

    #[inline]
    fn reshape_output<'a>(
        &self,
        input: &PaddedMatrix,
        output: &'a mut PaddedMatrix,
    ) -> &'a mut [f32] {
        output.reshape(input.row_count(), self.bias.len());
        output.values_mut()
    }

    fn run(&self, tiling: impl Tiling, bias_factor: f32) {
        match &self.panels.values {
            Values::Exact(values) => self.run_on(values, tiling, bias_factor),
            Values::Quantised(values) => self.run_on(values, tiling, bias_factor),
        }
    }

    #[inline]
    fn run_on<W: Word>(&self, values: &[W], tiling: impl Tiling, bias_factor: f32) {
        dispatch!(self.instruction_set.0, simd => {
            tiling.compute_tiles(Product { simd, matrix: self, values, bias_factor })
        });
    }
}

/// The left operand of a product. Each row is a concatenation of equally long segments.
pub(super) trait RowSource {
    /// What [`segment`](Self::segment) needs to know about a row, which a tile looks up once.
    type Row<'a>: Copy + Default
    where
        Self: 'a;

    fn row_count(&self) -> usize;
    fn segment_count(&self) -> usize;
    fn segment_len(&self, row_len: usize) -> usize;
    fn row(&self, index: usize) -> Self::Row<'_>;
    fn segment<'a>(&'a self, row: Self::Row<'a>, index: usize, len: usize) -> &'a [f32];
}

impl RowSource for PaddedMatrix {
    type Row<'a> = &'a [f32];

    #[inline(always)]
    fn row_count(&self) -> usize {
        self.row_count()
    }

    #[inline(always)]
    fn segment_count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn segment_len(&self, row_len: usize) -> usize {
        row_len
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        self.row(index)
    }

    #[inline(always)]
    fn segment<'a>(&'a self, row: &'a [f32], _: usize, len: usize) -> &'a [f32] {
        &row[..len]
    }
}

/// The im2col matrix of a convolution, addressed through an offset table instead of being copied.
///
/// Tap `t` of row `r` starts at `values[r * value_step + offsets[r * offset_step + t]]`.
pub(crate) struct Patches<'a> {
    pub values: &'a [f32],
    pub offsets: &'a [u32],
    /// One zero per input channel, read in place of [`PADDING_OFFSET`].
    pub zeros: &'a [f32],
    pub row_count: usize,
    pub tap_count: usize,
    pub value_step: usize,
    pub offset_step: usize,
}

impl RowSource for Patches<'_> {
    /// The values, and the offset in them of each tap.
    type Row<'a>
        = (&'a [f32], &'a [u32])
    where
        Self: 'a;

    #[inline(always)]
    fn row_count(&self) -> usize {
        self.row_count
    }

    #[inline(always)]
    fn segment_count(&self) -> usize {
        self.tap_count
    }

    #[inline(always)]
    fn segment_len(&self, _: usize) -> usize {
        self.zeros.len()
    }

    #[inline(always)]
    fn row(&self, index: usize) -> Self::Row<'_> {
        let offsets = &self.offsets[index * self.offset_step..][..self.tap_count];
        (&self.values[index * self.value_step..], offsets)
    }

    #[inline(always)]
    fn segment<'a>(
        &'a self,
        (values, offsets): Self::Row<'a>,
        tap: usize,
        len: usize,
    ) -> &'a [f32] {
        let start = offsets[tap] as usize;
        &values.get(start..start + len).unwrap_or(self.zeros)[..len]
    }
}

/// A partition of a product into tiles whose accumulators fit the registers.
trait Tiling {
    fn compute_tiles<S: Simd, W: Word>(self, product: Product<S, W>);
}

/// One row of each of `N` planes, so that each weight is loaded once for all of them. Four vectors
/// of columns give enough independent accumulators to hide the latency of the additions.
struct SingleRow<'a, const N: usize, I>([&'a I; N], [&'a mut [f32]; N]);

impl<const N: usize, I: RowSource> Tiling for SingleRow<'_, N, I> {
    #[inline(always)]
    fn compute_tiles<S: Simd, W: Word>(self, product: Product<S, W>) {
        let Self(inputs, mut outputs) = self;
        let vector_count = product.matrix.bias.len() / S::f32s::LEN;
        for first in (0..vector_count).step_by(4) {
            match vector_count - first {
                1 => product.compute_tile::<MEANS, N, 1, 1>(inputs, &mut outputs, 0, first),
                2 => product.compute_tile::<MEANS, N, 1, 2>(inputs, &mut outputs, 0, first),
                3 => product.compute_tile::<MEANS, N, 1, 3>(inputs, &mut outputs, 0, first),
                _ => product.compute_tile::<MEANS, N, 1, 4>(inputs, &mut outputs, 0, first),
            };
        }
    }
}

/// All rows of plane `P`. A tile with more rows reuses each weight more often; the sixteen
/// registers of SSE and AVX2 hold at most twelve accumulators. Twice as many gain little with
/// AVX-512, and their loops may not be unrolled in the agent, which is optimised for size.
struct MultiRow<'a, const P: usize, I>(&'a I, &'a mut [f32]);

impl<const P: usize, I: RowSource> Tiling for MultiRow<'_, P, I> {
    #[inline(always)]
    fn compute_tiles<S: Simd, W: Word>(self, product: Product<S, W>) {
        let (input, output) = ([self.0], &mut [self.1]);
        let row_count = self.0.row_count();
        let vector_count = product.matrix.bias.len() / S::f32s::LEN;
        // Unpacking and squaring 16-bit weights takes two more of AVX2's registers.
        let needs_registers = const { P == VARIANCES && W::VECTORS == 1 && S::f32s::LEN == 8 };
        let mut first = 0;
        while first < vector_count {
            // A last single vector would be latency-bound, so it joins the pair before it. With
            // three vectors of weights, a fourth row would spill accumulators.
            let width = match vector_count - first {
                3 if P == MEANS && W::VECTORS == 2 => 3,
                remaining => remaining.min(2),
            };
            let mut row = 0;
            while row < row_count {
                row += match (row_count - row, width) {
                    (3.., 3) => product.compute_tile::<P, 1, 3, 3>(input, output, row, first),
                    (_, 3) => product.compute_tile::<P, 1, 1, 3>(input, output, row, first),
                    (5.., 2) if needs_registers => {
                        product.compute_tile::<P, 1, 5, 2>(input, output, row, first)
                    }
                    (6.., 2) => product.compute_tile::<P, 1, 6, 2>(input, output, row, first),
                    (6.., _) => product.compute_tile::<P, 1, 6, 1>(input, output, row, first),
                    (4.., 2) => product.compute_tile::<P, 1, 4, 2>(input, output, row, first),
                    (2.., 2) => product.compute_tile::<P, 1, 2, 2>(input, output, row, first),
                    (_, 2) => product.compute_tile::<P, 1, 1, 2>(input, output, row, first),
                    _ => product.compute_tile::<P, 1, 1, 1>(input, output, row, first),
                };
            }
            first += width;
        }
    }
}

struct Product<'a, S, W> {
    simd: S,
    matrix: &'a PackedMatrix,
    values: &'a [W],
    bias_factor: f32,
}

impl<S: Simd, W: Word> Product<'_, S, W> {
    /// Computes `N` planes from `P` on, `R` rows from `row` on, and `V` vectors of columns from
    /// `first` on. Returns `R`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn compute_tile<const P: usize, const N: usize, const R: usize, const V: usize>(
        &self,
        inputs: [&impl RowSource; N],
        outputs: &mut [&mut [f32]; N],
        row: usize,
        first: usize,
    ) -> usize {
        let (simd, lanes, matrix) = (self.simd, S::f32s::LEN, self.matrix);
        let (len, panel_width) = (inputs[0].segment_len(matrix.input_count), W::VECTORS * lanes);
        let mut sums = [[[S::f32s::splat(simd, 0.0); V]; R]; N];
        let mut rows = [[Default::default(); R]; N];
        for n in 0..N {
            for r in 0..R {
                rows[n][r] = inputs[n].row(row + r);
            }
        }
        let get_panel =
            |vector: usize| &self.values[vector / 2 * matrix.input_count * panel_width..];
        let (mut left_panel, mut right_panel) = (get_panel(first), get_panel(first + V - 1));
        for segment in 0..inputs[0].segment_count() {
            let mut factors = [[&[][..]; R]; N];
            for n in 0..N {
                for r in 0..R {
                    factors[n][r] = inputs[n].segment(rows[n][r], segment, len);
                }
            }
            let (left, right);
            (left, left_panel) = left_panel.split_at(len * panel_width);
            (right, right_panel) = right_panel.split_at(len * panel_width);
            let panel_rows = left.chunks_exact(panel_width).zip(right.chunks_exact(panel_width));
            for (i, (left, right)) in (0..len).zip(panel_rows) {
                let weights = [W::load(simd, left), W::load(simd, right)];
                for n in 0..N {
                    for r in 0..R {
                        for v in 0..V {
                            let w = weights[v / 2][v % 2];
                            let w = if P + n == VARIANCES { w * w } else { w };
                            sums[n][r][v] = w.mul_add(factors[n][r][i], sums[n][r][v]);
                        }
                    }
                }
            }
        }
        let columns = first * lanes..(first + V) * lanes;
        let (scales, bias) = (&matrix.panels.scales[columns.clone()], &matrix.bias[columns]);
        for v in 0..V {
            let scale = S::f32s::from_slice(simd, &scales[v * lanes..][..lanes]);
            let bias = S::f32s::from_slice(simd, &bias[v * lanes..][..lanes]) * self.bias_factor;
            for n in 0..N {
                for sums in &mut sums[n] {
                    sums[v] = match P + n {
                        MEANS => sums[v].mul_add(scale, bias),
                        _ => sums[v] * (scale * scale),
                    };
                }
            }
        }
        for n in 0..N {
            for r in 0..R {
                let start = (row + r) * matrix.bias.len() + first * lanes;
                let output = &mut outputs[n][start..start + V * lanes];
                for v in 0..V {
                    sums[n][r][v].store_slice(&mut output[v * lanes..][..lanes]);
                }
            }
        }
        R
    }
}
