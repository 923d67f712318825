//! Convolution. A dense layer is the special case of one tap, or of one output position.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use ndarray::{ArcArray, Array1, Array2, Array3, Axis, Ix3, s};

use super::{Adjoint, Extent, Inputs, MomentOutputs, Operator, OperatorKind};
use crate::kernel::{
    Batch, InstructionSet, PADDING_OFFSET, PackedMatrix, Patches, Precision, elementwise,
    shared_variance::{compute_buffer_len, convolve_shared_variance},
};

/// Weights and a bias. Each packed form is built on first use.
#[derive(Debug)]
pub struct Filter {
    /// The axes are tap, input channel, output channel.
    weights: ArcArray<f32, Ix3>,
    /// A factor per output channel, which is applied during packing.
    scale: Array1<f32>,
    bias: Array1<f32>,
    instruction_set: InstructionSet,
    forward: OnceLock<PackedMatrix>,
    squared: OnceLock<PackedMatrix>,
    transposed: OnceLock<PackedMatrix>,
}

impl Filter {
    pub fn new(
        weights: ArcArray<f32, Ix3>,
        bias: Array1<f32>,
        instruction_set: InstructionSet,
    ) -> Self {
        Self {
            weights,
            scale: Array1::ones(bias.len()),
            bias,
            instruction_set,
            forward: OnceLock::new(),
            squared: OnceLock::new(),
            transposed: OnceLock::new(),
        }
    }

    /// Computes the weights with `scale` applied, in row-major order.
    fn compute_weights(&self) -> Array3<f32> {
        self.weights.as_standard_layout().into_owned() * &self.scale
    }

    /// Packs `weights`, merging their first two axes into the rows of a matrix.
    fn pack(&self, weights: &Array3<f32>, bias: Option<&Array1<f32>>) -> PackedMatrix {
        let (tap_count, channel_count, output_count) = weights.dim();
        let matrix = weights.to_shape((tap_count * channel_count, output_count));
        let matrix = matrix.expect("the element count is unchanged");
        PackedMatrix::new(
            matrix.view(),
            bias.map(|bias| bias.view()),
            Precision::Exact,
            self.instruction_set,
        )
    }
}

/// For each output row, the offsets of the input rows that its taps read.
#[derive(Clone, Debug)]
struct TapTable {
    offsets: Arc<[u32]>,
    tap_count: usize,
    channel_count: usize,
}

impl TapTable {
    /// The patches of one sample of `values`.
    fn build_patches<'a>(&'a self, values: &'a [f32], zeros: &'a [f32]) -> Patches<'a> {
        let Self { ref offsets, tap_count, channel_count } = *self;
        Patches {
            values,
            offsets,
            zeros: &zeros[..channel_count],
            row_count: offsets.len() / tap_count,
            tap_count,
            value_step: 0,
            offset_step: tap_count,
        }
    }

    /// Multiplies the patches of each sample of `input` by `matrix`.
    fn convolve(&self, matrix: &PackedMatrix, input: Batch, zeros: &[f32], output: &mut [f32]) {
        let patches = self.build_patches(input.values, zeros);
        if self.offsets.len() == self.tap_count {
            // With one output row per sample, the samples are the rows of one product.
            let (row_count, value_step) = (input.count, input.stride);
            let patches = Patches { row_count, value_step, offset_step: 0, ..patches };
            return matrix.convolve(&patches, output);
        }
        for (index, output) in output.chunks_exact_mut(output.len() / input.count).enumerate() {
            matrix.convolve(&Patches { values: input.sample(index), ..patches }, output);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Convolution {
    filter: Arc<Filter>,
    taps: TapTable,
    transposed_taps: TapTable,
    input: Extent,
    /// Whether the only output row has the input rows, in order, as its taps.
    is_dense: bool,
}

impl Convolution {
    /// `tap_rows` has, for each output row and tap, an input row or `None` for padding.
    pub fn new(
        filter: Arc<Filter>,
        tap_rows: impl Iterator<Item = Option<usize>>,
        [input, output]: [Extent; 2],
    ) -> Self {
        let tap_count = filter.weights.len_of(Axis(0));
        let to_offset =
            |row: Option<usize>| row.map_or(PADDING_OFFSET, |row| (row * input.stride) as u32);
        let offsets: Arc<[u32]> = tap_rows.map(to_offset).collect();
        let is_dense = output.row_count == 1
            && offsets.iter().copied().eq((0..input.row_count).map(Some).map(to_offset));
        let transposed_taps = if is_dense {
            TapTable { offsets: [0].into(), tap_count: 1, channel_count: output.column_count }
        } else {
            let mut transposed = vec![PADDING_OFFSET; input.row_count * tap_count];
            for (index, &offset) in
                offsets.iter().enumerate().filter(|(_, offset)| **offset != PADDING_OFFSET)
            {
                transposed[offset as usize / input.stride * tap_count + index % tap_count] =
                    (index / tap_count * output.stride) as u32;
            }
            TapTable { offsets: transposed.into(), tap_count, channel_count: output.column_count }
        };
        let taps = TapTable { offsets, tap_count, channel_count: input.column_count };
        Self { filter, taps, transposed_taps, input, is_dense }
    }

    /// The filter, which several instructions may share.
    pub fn filter(&self) -> &Arc<Filter> {
        &self.filter
    }

    pub fn weight_count(&self) -> usize {
        self.filter.weights.len()
    }

    /// Returns this convolution followed by `x scale + shift` on each output channel.
    pub fn fold_affine(&self, scale: &Array1<f32>, shift: &Array1<f32>) -> Self {
        let Filter { weights, bias, instruction_set, .. } = &*self.filter;
        let mut filter = Filter::new(weights.clone(), bias * scale + shift, *instruction_set);
        filter.scale = &self.filter.scale * scale;
        Self { filter: Arc::new(filter), ..self.clone() }
    }

    /// Returns the convolution that computes only these `rows` of this one, in the extent `output`.
    pub fn select_rows(&self, rows: Range<usize>, output: Extent) -> Self {
        let TapTable { offsets, tap_count, .. } = &self.taps;
        let tap_rows =
            offsets[rows.start * tap_count..rows.end * tap_count].iter().map(|&offset| {
                (offset != PADDING_OFFSET).then_some(offset as usize / self.input.stride)
            });
        Self::new(self.filter.clone(), tap_rows, [self.input, output])
    }

    /// Computes, per output channel, the correlation between two output `rows` when the inputs are
    /// independent and have equal variances. It is caused by the input rows that both read.
    pub fn compute_correlations(&self, rows: [usize; 2]) -> Array1<f32> {
        let (weights, tap_count) = (&self.filter.weights, self.taps.tap_count);
        let [first, second] = rows.map(|row| &self.taps.offsets[row * tap_count..][..tap_count]);
        let mut covariances = Array1::zeros(self.filter.bias.len());
        // The offsets within a row increase, apart from padding.
        let mut candidates =
            second.iter().enumerate().filter(|(_, offset)| **offset != PADDING_OFFSET).peekable();
        for (tap, offset) in
            first.iter().enumerate().filter(|(_, offset)| **offset != PADDING_OFFSET)
        {
            while candidates.next_if(|(_, candidate)| *candidate < offset).is_some() {}
            if let Some((other_tap, _)) = candidates.next_if(|(_, candidate)| *candidate == offset)
            {
                let products =
                    &weights.index_axis(Axis(0), tap) * &weights.index_axis(Axis(0), other_tap);
                covariances += &products.sum_axis(Axis(0));
            }
        }
        covariances / (weights.pow2().sum_axis(Axis(0)).sum_axis(Axis(0)) + f32::MIN_POSITIVE)
    }

    fn get_forward_matrix(&self) -> &PackedMatrix {
        let filter = &self.filter;
        filter.forward.get_or_init(|| filter.pack(&filter.compute_weights(), Some(&filter.bias)))
    }

    fn pack_transposed(&self) -> PackedMatrix {
        let weights = self.filter.compute_weights().permuted_axes([0, 2, 1]);
        if !self.is_dense {
            return self.filter.pack(&weights, None);
        }
        // The whole input is one row of the result, so each tap's columns include its padding.
        let (tap_count, output_count, channel_count) = weights.dim();
        let mut matrix = Array2::zeros((output_count, tap_count * self.input.stride));
        for (tap, weights) in weights.outer_iter().enumerate() {
            let start = tap * self.input.stride;
            matrix.slice_mut(s![.., start..start + channel_count]).assign(&weights);
        }
        self.filter.pack(&matrix.insert_axis(Axis(0)), None)
    }
}

impl Operator for Convolution {
    fn kind(&self) -> OperatorKind {
        OperatorKind::Mixing
    }

    fn evaluate(&self, inputs: &Inputs, output: &mut [f32]) {
        self.taps.convolve(self.get_forward_matrix(), inputs.samples(0), inputs.zeros, output);
    }

    fn propagate(&self, inputs: &Inputs, outputs: MomentOutputs) {
        let MomentOutputs { mean, variance, shared, scratch, .. } = outputs;
        let (filter, instruction_set) = (&self.filter, inputs.instruction_set);
        let [input_mean, input_variance, input_shared] = inputs.moments(0);
        let squared =
            filter.squared.get_or_init(|| filter.pack(&filter.compute_weights().pow2(), None));
        self.taps.convolve(self.get_forward_matrix(), input_mean.into(), inputs.zeros, mean);
        let Some(shared) = shared else {
            return self.taps.convolve(squared, input_variance.into(), inputs.zeros, variance);
        };
        let (input_len, len) = (input_mean.len(), mean.len());
        let buffer_len = compute_buffer_len(self.taps.tap_count, self.taps.channel_count);
        let [independent, shared_sd, buffer] =
            scratch.allocate_rows(input_len.max(len).max(buffer_len));
        let (independent, shared_sd) = (&mut independent[..input_len], &mut shared_sd[..input_len]);
        let parts = [&mut *independent, &mut *shared_sd];
        elementwise::split_variance(instruction_set, [input_variance, input_shared], parts);
        let patches = self.taps.build_patches(shared_sd, inputs.zeros);
        convolve_shared_variance(
            instruction_set,
            self.get_forward_matrix(),
            &patches,
            buffer,
            shared,
        );
        self.taps.convolve(squared, (&*independent).into(), inputs.zeros, &mut buffer[..len]);
        elementwise::add(instruction_set, buffer[..len].into(), (&*shared).into(), variance);
    }

    fn backpropagate(&self, adjoint: &Adjoint, _: usize, output: &mut [f32]) {
        let matrix = self.filter.transposed.get_or_init(|| self.pack_transposed());
        self.transposed_taps.convolve(matrix, adjoint.jacobian.into(), adjoint.zeros, output);
    }
}
