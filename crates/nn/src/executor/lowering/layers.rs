//! Lowers the operators that combine rows: dense layers, convolutions and pooling.

use std::{collections::HashMap, iter::zip, sync::Arc};

use ndarray::{ArcArray, Array1, Array3, Axis, Ix3, s};

use super::layout::{Address, Emitter, Layout, View};
use crate::{
    executor::operators::{Convolution, Depthwise, Elementwise, Extent, Filter, Max, Operand},
    graph::{Linear, Window},
    kernel::sparse::{Term, TermTable},
    limits::LimitError,
};

/// The input and the output of an operator on a [`Window`], with one column per channel.
pub struct WindowOperands {
    input: Operand,
    input_extent: Extent,
    output: Layout,
}

impl WindowOperands {
    pub fn new(
        emitter: &mut Emitter,
        view: &View,
        [input_shape, output_shape]: [&[usize]; 2],
    ) -> Result<Self, LimitError> {
        let layout = emitter.build_layout(input_shape, |axis| axis == 1)?;
        let output = emitter.build_layout(output_shape, |axis| axis == 1)?;
        Ok(Self { input: emitter.materialise(view, &layout)?, input_extent: layout.extent, output })
    }
}

/// The packed filters of the dense layers, by the address of their weights.
pub type FilterCache = HashMap<*const Linear, Arc<Filter>>;

pub fn lower_linear(
    emitter: &mut Emitter,
    cache: &mut FilterCache,
    linear: &Arc<Linear>,
    view: &View,
) -> Result<View, LimitError> {
    let (input_count, output_count) = linear.weights.dim();
    let (row_count, instruction_set) = (view.len() / input_count, emitter.instruction_set);
    let output = emitter.build_layout(&[row_count, output_count], |axis| axis == 1)?;
    // A flattened matrix stays in place: its rows become taps, and the weights are permuted.
    let flattened = emitter
        .find_stored_layout(view)
        .filter(|layout| row_count == 1 && layout.extent.row_count > 1);
    let (layout, filter) = if let Some(layout) = flattened {
        let Extent { row_count, column_count, stride } = layout.extent;
        emitter.quotas.weights.reserve(linear.weights.shape())?;
        let mut weights = Array3::zeros((row_count, column_count, output_count));
        for (&offset, row) in zip(&layout.offsets, linear.weights.rows()) {
            weights
                .slice_mut(s![offset as usize / stride, offset as usize % stride, ..])
                .assign(&row);
        }
        (layout, Arc::new(Filter::new(weights.into_shared(), linear.bias.clone(), instruction_set)))
    } else {
        let filter = cache.entry(Arc::as_ptr(linear)).or_insert_with(|| {
            let weights = linear.weights.clone().insert_axis(Axis(0));
            Arc::new(Filter::new(weights, linear.bias.clone(), instruction_set))
        });
        (emitter.build_layout(&[row_count, input_count], |axis| axis == 1)?, filter.clone())
    };
    let input = emitter.materialise(view, &layout)?;
    let tap_rows = (0..layout.extent.row_count).map(Some);
    let operator = Convolution::new(filter, tap_rows, [layout.extent, output.extent]);
    Ok(output.to_view(emitter.emit(operator, vec![input], output.extent)?))
}

/// `weights` has the axes output channel, input channel within the group, tap.
pub fn lower_convolution(
    emitter: &mut Emitter,
    weights: &ArcArray<f32, Ix3>,
    bias: &Array1<f32>,
    window: &Window,
    operands: WindowOperands,
) -> Result<View, LimitError> {
    let (output_count, group_width, tap_count) = weights.dim();
    let Extent { row_count: input_row_count, column_count: channel_count, stride } =
        operands.input_extent;
    if group_width == 1 && output_count == channel_count {
        emitter.quotas.weights.reserve(&[tap_count, stride])?;
        let mut rows = vec![0.0; tap_count * stride];
        for ((channel, _, tap), &weight) in weights.indexed_iter() {
            rows[tap * stride + channel] = weight;
        }
        return emit_depthwise(emitter, window, rows, bias.to_vec(), |_, tap| tap, &operands);
    }
    // Groups become the blocks of a block-diagonal filter.
    let WindowOperands { input, input_extent, output } = operands;
    emitter.quotas.weights.reserve(&[tap_count, channel_count, output_count])?;
    emitter.quotas.operations.reserve(&[window.taps.len(), channel_count, output_count])?;
    emitter.quotas.elements.reserve(&[input_row_count, tap_count])?;
    let outputs_per_group = output_count / (channel_count / group_width);
    let mut dense = Array3::zeros((tap_count, channel_count, output_count));
    for ((output, channel, tap), &weight) in weights.indexed_iter() {
        dense[(tap, output / outputs_per_group * group_width + channel, output)] = weight;
    }
    let filter = Arc::new(Filter::new(dense.into_shared(), bias.clone(), emitter.instruction_set));
    let tap_rows = window.taps.iter().map(|&row| (row != Window::PADDING).then_some(row as usize));
    let operator = Convolution::new(filter, tap_rows, [input_extent, output.extent]);
    Ok(output.to_view(emitter.emit(operator, vec![input], output.extent)?))
}

pub fn lower_average_pool(
    emitter: &mut Emitter,
    window: &Window,
    divisors: &[f32],
    operands: &WindowOperands,
) -> Result<View, LimitError> {
    let mut distinct = divisors.to_vec();
    distinct.sort_unstable_by(f32::total_cmp);
    distinct.dedup();
    let stride = operands.input_extent.stride;
    let weights = distinct.iter().flat_map(|divisor| std::iter::repeat_n(divisor.recip(), stride));
    let get_weight_row =
        |position: usize, _| distinct.partition_point(|&divisor| divisor < divisors[position]);
    emit_depthwise(emitter, window, weights.collect(), Vec::new(), get_weight_row, operands)
}

/// `get_weight_row(position, tap)` selects a row of `weights`.
fn emit_depthwise(
    emitter: &mut Emitter,
    window: &Window,
    weights: Vec<f32>,
    mut bias: Vec<f32>,
    get_weight_row: impl Fn(usize, usize) -> usize,
    WindowOperands { input, input_extent, output }: &WindowOperands,
) -> Result<View, LimitError> {
    let (mut terms, stride) = (TermTable::default(), input_extent.stride);
    for (position, rows) in window.iter_positions().enumerate() {
        let taps = rows.iter().enumerate().filter(|(_, row)| **row != Window::PADDING);
        terms.push_row(taps.map(|(tap, row)| Term {
            input: row * stride as u32,
            weight: (get_weight_row(position, tap) * stride) as u32,
        }));
    }
    bias.resize(stride, 0.0);
    let operator = Depthwise::new(terms, weights, bias, *input_extent);
    Ok(output.to_view(emitter.emit(operator, vec![*input], output.extent)?))
}

/// Lowers max pooling to a tree of pairwise maxima.
///
/// A monotonic activation is moved after the pooling. That is cheaper, and leaves the pooling with
/// inputs that are closer to Gaussian.
pub fn lower_max_pool(
    emitter: &mut Emitter,
    window: &Window,
    WindowOperands { mut input, input_extent, output }: WindowOperands,
) -> Result<View, LimitError> {
    let activation = emitter.get_producer::<Elementwise>(input, input_extent);
    let activation = activation.filter(|activation| activation.function.is_monotonic());
    let activation =
        activation.map(|activation| Elementwise { extent: output.extent, ..*activation });
    if activation.is_some() {
        input = emitter.instructions[input.source].operands[0];
    }
    let convolution = emitter.get_producer::<Convolution>(input, input_extent).cloned();
    let mut stage = PoolingStage::new(window);
    while stage.windows.iter().any(|rows| rows.len() > 1) {
        input = stage.emit_maxima(emitter, input, input_extent, convolution.as_ref())?;
    }
    // Only a window of one tap leaves rows that are not already in output order.
    let rows = Vec::from_iter(stage.windows.iter().map(|rows| rows[0].current));
    let mut result = select_rows(emitter, input, input_extent, &rows)?;
    if let Some(activation) = activation {
        result = emitter.emit(activation, vec![result], output.extent)?;
    }
    Ok(output.to_view(result))
}

#[derive(Clone, Copy)]
struct PoolingRow {
    /// The row in the latest stage's result.
    current: usize,
    /// The first row of the pooling's input that it covers.
    original: usize,
}

/// For each output position, the rows whose maximum is still to be taken.
struct PoolingStage {
    windows: Vec<Vec<PoolingRow>>,
    tap_count: usize,
}

impl PoolingStage {
    fn new(window: &Window) -> Self {
        let list_rows = |taps: &[u32]| {
            let rows = taps.iter().filter(|&&row| row != Window::PADDING);
            rows.map(|&row| PoolingRow { current: row as usize, original: row as usize }).collect()
        };
        Self {
            windows: window.iter_positions().map(list_rows).collect(),
            tap_count: window.tap_count,
        }
    }

    /// Halves every window. An unpaired row is paired with itself.
    fn emit_maxima(
        &mut self,
        emitter: &mut Emitter,
        input: Operand,
        input_extent: Extent,
        convolution: Option<&Convolution>,
    ) -> Result<Operand, LimitError> {
        let central_window = &self.windows[self.windows.len() / 2];
        let neighbour_correlations = match (convolution, &central_window[..]) {
            (Some(convolution), [a, b, ..]) => {
                emitter.quotas.operations.reserve(&[convolution.weight_count()])?;
                convolution.compute_correlations([a.original, b.original])
            }
            _ => Array1::zeros(input_extent.column_count),
        };
        let (mut first_rows, mut second_rows) = (Vec::new(), Vec::new());
        for rows in &mut self.windows {
            let merge_pair = |pair: &[PoolingRow]| {
                first_rows.push(pair[0].current);
                second_rows.push(pair[pair.len() - 1].current);
                PoolingRow { current: first_rows.len() - 1, original: pair[0].original }
            };
            *rows = rows.chunks(2).map(merge_pair).collect();
        }
        let operands = vec![
            select_rows(emitter, input, input_extent, &first_rows)?,
            select_rows(emitter, input, input_extent, &second_rows)?,
        ];
        let extent = Extent { row_count: first_rows.len(), ..input_extent };
        let mut correlations = vec![1.0; extent.len()];
        for (row, (first, second)) in
            zip(correlations.chunks_mut(extent.stride), zip(first_rows, second_rows))
        {
            if first != second {
                zip(row, &neighbour_correlations).for_each(|(output, input)| *output = *input);
            }
        }
        emitter.emit(Max { correlations, tap_count: self.tap_count }, operands, extent)
    }
}

/// Returns an operand that holds these `rows` of `input`.
fn select_rows(
    emitter: &mut Emitter,
    input: Operand,
    Extent { column_count, stride, .. }: Extent,
    rows: &[usize],
) -> Result<Operand, LimitError> {
    let layout = emitter.build_layout(&[rows.len(), column_count], |axis| axis == 1)?;
    let offsets = rows.iter().flat_map(|row| row * stride..row * stride + column_count);
    let to_address = |offset: usize| Address {
        source: input.source as u32,
        offset: (input.offset + offset) as u32,
    };
    emitter.materialise(&Vec::from_iter(offsets.map(to_address)), &layout)
}
