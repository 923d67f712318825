//! Imports the sliding-window operators: convolution, pooling and reductions.

use std::iter::zip;

use ndarray::Array1;

use super::{
    builder::{GraphBuilder, Value, check_finite},
    call::{Call, resolve_axes},
};
use crate::{
    graph::{Operator, Window},
    onnx::error::{Rejection, reject, require},
};

/// A sliding window along one axis.
#[derive(Clone, Copy)]
struct AxisWindow {
    input_size: i64,
    kernel_size: i64,
    stride: i64,
    dilation: i64,
    leading_pad: i64,
    trailing_pad: i64,
    output_size: i64,
}

impl AxisWindow {
    /// A window of `kernel_size` over an axis of `input_size`, with no padding.
    fn new(input_size: usize, kernel_size: usize) -> Self {
        let (input_size, kernel_size) = (input_size as i64, kernel_size as i64);
        let output_size = input_size - kernel_size + 1;
        Self {
            input_size,
            kernel_size,
            stride: 1,
            dilation: 1,
            leading_pad: 0,
            trailing_pad: 0,
            output_size,
        }
    }

    /// Iterates over the input indices that the taps read at `position`, including those outside.
    fn iter_taps(self, position: i64) -> impl Iterator<Item = i64> {
        (0..self.kernel_size)
            .map(move |tap| position * self.stride - self.leading_pad + tap * self.dilation)
    }
}

/// Reads the window attributes. The first result is for the batch axis, and the rest are spatial.
fn parse_windows(
    call: &Call,
    input_shape: &[usize],
    kernel_shape: &[i64],
) -> Result<Vec<AxisWindow>, Rejection> {
    let rank = kernel_shape.len();
    require!(
        rank > 0 && input_shape.len() == rank + 2,
        "the input has shape {input_shape:?}; expected {} axes",
        rank + 2
    );
    require!(
        kernel_shape.iter().all(|&size| size > 0),
        "the kernel has the empty shape {kernel_shape:?}"
    );
    let get_list = |name, len, minimum| {
        let list = call.find_ints(name).unwrap_or_else(|| vec![minimum; len]);
        require!(list.len() == len, "`{name}` has {} values; expected {len}", list.len());
        require!(
            list.iter().all(|&value| value >= minimum),
            "`{name}` is {list:?}; expected at least {minimum}"
        );
        Ok(list)
    };
    let (strides, dilations) = (get_list("strides", rank, 1)?, get_list("dilations", rank, 1)?);
    let (pads, auto_pad) =
        (get_list("pads", 2 * rank, 0)?, call.find_string("auto_pad")?.unwrap_or(""));
    let mut windows = vec![AxisWindow::new(input_shape[0], 1)];
    for axis in 0..rank {
        let (input_size, stride, dilation) =
            (input_shape[axis + 2] as i64, strides[axis], dilations[axis]);
        let span = (kernel_shape[axis] - 1) * dilation + 1;
        let same_pad = ((input_size - 1) / stride * stride + span - input_size).max(0);
        let (leading_pad, trailing_pad) = match auto_pad {
            "" | "NOTSET" => (pads[axis], pads[rank + axis]),
            "VALID" => (0, 0),
            "SAME_UPPER" => (same_pad / 2, same_pad - same_pad / 2),
            "SAME_LOWER" => (same_pad - same_pad / 2, same_pad / 2),
            other => reject!("`auto_pad` mode `{other}` is not supported"),
        };
        let slack = input_size + leading_pad + trailing_pad - span;
        let mut output_size = slack.div_euclid(stride) + 1;
        // `ceil_mode` adds a partial window, unless that starts in the trailing padding.
        if call.has_flag("ceil_mode")
            && slack % stride != 0
            && output_size * stride < input_size + leading_pad
        {
            output_size += 1;
        }
        require!(
            output_size > 0,
            "the kernel spans {span} values, but axis {} has {input_size}",
            axis + 2
        );
        let kernel_size = kernel_shape[axis];
        windows.push(AxisWindow {
            input_size,
            kernel_size,
            stride,
            dilation,
            leading_pad,
            trailing_pad,
            output_size,
        });
    }
    Ok(windows)
}

fn to_size(value: i64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

/// Builds the tap table, and the output shape for `channel_count` channels.
fn build_window(
    builder: &mut GraphBuilder,
    axes: &[AxisWindow],
    channel_count: usize,
) -> Result<(Window, Vec<usize>), Rejection> {
    let table_sizes = axes.iter().flat_map(|axis| [axis.output_size, axis.kernel_size]);
    builder.quotas.elements.reserve(&Vec::from_iter(table_sizes.map(to_size)))?;
    let (mut taps, mut tap_count) = (vec![0], 1);
    for &axis in axes {
        let mut extended = Vec::new();
        for outer_taps in taps.chunks_exact(tap_count) {
            for position in 0..axis.output_size {
                for &outer in outer_taps {
                    extended.extend(axis.iter_taps(position).map(|index| {
                        let is_inside =
                            outer != Window::PADDING && (0..axis.input_size).contains(&index);
                        if is_inside {
                            outer * axis.input_size as u32 + index as u32
                        } else {
                            Window::PADDING
                        }
                    }));
                }
            }
        }
        (taps, tap_count) = (extended, tap_count * axis.kernel_size as usize);
    }
    let mut shape = Vec::from_iter(axes.iter().map(|axis| axis.output_size as usize));
    shape.insert(1, channel_count);
    Ok((Window { taps: taps.into(), tap_count }, shape))
}

pub fn import_conv(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, weights) = (call.get_input(0)?, call.get_constant(1)?);
    let input_shape = builder.get_shape(input);
    let &[output_count, group_width, ref kernel_shape @ ..] = weights.shape() else {
        reject!("the weights have shape {:?}; expected at least 3 axes", weights.shape());
    };
    let axes = parse_windows(
        call,
        &input_shape,
        &Vec::from_iter(kernel_shape.iter().map(|&size| size as i64)),
    )?;
    let group_count = to_size(call.find_int("group").unwrap_or(1));
    require!(
        group_count > 0
            && group_width.checked_mul(group_count) == Some(input_shape[1])
            && output_count.is_multiple_of(group_count),
        "weights of shape {:?} in {group_count} groups do not match an input of shape {input_shape:?}",
        weights.shape()
    );
    let bias = call
        .find_constant(2)?
        .map_or_else(|| Array1::zeros(output_count), |bias| bias.iter().copied().collect());
    require!(
        bias.len() == output_count,
        "the bias has {} values; expected {output_count}",
        bias.len()
    );
    builder.layer_weights.reserve(weights.shape())?;
    check_finite(weights.iter().chain(&bias))?;
    let (window, shape) = build_window(builder, &axes, output_count)?;
    builder.quotas.operations.reserve(&[window.taps.len(), group_width, output_count])?;
    let weights =
        weights.clone().into_shape_with_order((output_count, group_width, window.tap_count))?;
    builder.add_node(Operator::Convolution { weights, bias, window }, &[input], shape)
}

#[derive(Clone, Copy)]
enum Pooling {
    Max,
    Average { includes_padding: bool },
    Sum,
}

fn add_pool(
    builder: &mut GraphBuilder,
    input: &Value,
    axes: &[AxisWindow],
    pooling: Pooling,
) -> Result<Value, Rejection> {
    let (window, shape) = build_window(builder, axes, builder.get_shape(input)[1])?;
    builder.quotas.operations.reserve(&[window.taps.len(), shape[1]])?;
    let is_padding_only = |taps: &[u32]| taps.iter().all(|&tap| tap == Window::PADDING);
    let compute_divisors = |includes_padding: bool| {
        axes.iter().fold(vec![1.0], |divisors, &axis| {
            let (start, end) =
                if includes_padding { (-axis.leading_pad, axis.trailing_pad) } else { (0, 0) };
            let range = start..axis.input_size + end;
            let count_taps = |position| {
                axis.iter_taps(position).filter(|index| range.contains(index)).count() as f32
            };
            let counts = Vec::from_iter((0..axis.output_size).map(count_taps));
            divisors
                .iter()
                .flat_map(|divisor| counts.iter().map(move |count| divisor * count))
                .collect()
        })
    };
    let position_count = window.iter_positions().len();
    let allows_padding_only = matches!(pooling, Pooling::Average { includes_padding: true });
    require!(
        allows_padding_only || !window.iter_positions().any(is_padding_only),
        "a window covers only padding"
    );
    let operator = match pooling {
        Pooling::Max => Operator::MaxPool(window),
        Pooling::Average { includes_padding } => {
            Operator::AveragePool { divisors: compute_divisors(includes_padding), window }
        }
        Pooling::Sum => Operator::AveragePool { divisors: vec![1.0; position_count], window },
    };
    builder.add_node(operator, &[input], shape)
}

fn parse_pooling(call: &Call) -> Pooling {
    match &*call.node.operator {
        "MaxPool" | "GlobalMaxPool" | "ReduceMax" => Pooling::Max,
        "ReduceSum" => Pooling::Sum,
        _ => Pooling::Average { includes_padding: call.has_flag("count_include_pad") },
    }
}

/// Imports `MaxPool` and `AveragePool`.
pub fn import_pool(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, kernel_shape) =
        (call.get_input(0)?, call.find_ints("kernel_shape").unwrap_or_default());
    let axes = parse_windows(call, &builder.get_shape(input), &kernel_shape)?;
    // For this combination, the standard's tests and ONNX Runtime use different divisors.
    let is_ambiguous = call.has_flag("ceil_mode")
        && call.has_flag("count_include_pad")
        && axes.iter().any(|axis| axis.dilation > 1);
    require!(!is_ambiguous, "dilations with `ceil_mode` and `count_include_pad` are not supported");
    add_pool(builder, input, &axes, parse_pooling(call))
}

/// Imports `GlobalMaxPool` and `GlobalAveragePool`.
pub fn import_global_pool(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let axes = Vec::from_iter(2..builder.get_shape(input).len());
    reduce_axes(builder, input, &axes, parse_pooling(call), true)
}

/// Imports `ReduceMean`, `ReduceSum` and `ReduceMax`.
pub fn import_reduce(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let rank = builder.get_shape(input).len();
    let mut axes = resolve_axes(&call.find_int_list(1, "axes")?.unwrap_or_default(), rank)?;
    if axes.is_empty() && !call.has_flag("noop_with_empty_axes") {
        axes.extend(0..rank);
    }
    reduce_axes(builder, input, &axes, parse_pooling(call), call.find_int("keepdims") != Some(0))
}

/// Pools globally over the reduced `axes`, with all other axes as the channels.
fn reduce_axes(
    builder: &mut GraphBuilder,
    input: &Value,
    axes: &[usize],
    pooling: Pooling,
    keeps_axes: bool,
) -> Result<Value, Rejection> {
    let input_shape = builder.get_shape(input);
    require!(!input_shape.contains(&0), "the input has the empty shape {input_shape:?}");
    let (reduced, kept): (Vec<_>, Vec<_>) =
        (0..input_shape.len()).partition(|axis| axes.contains(axis));
    let [channel_count, tap_count] =
        [&kept, &reduced].map(|axes| axes.iter().map(|&axis| input_shape[axis]).product());
    let transposed = builder.transpose(input, &[kept, reduced].concat())?;
    let channels = builder.reshape(&transposed, vec![1, channel_count, tap_count])?;
    let windows = [AxisWindow::new(1, 1), AxisWindow::new(tap_count, tap_count)];
    let pooled = add_pool(builder, &channels, &windows, pooling)?;
    let get_size =
        |(axis, size)| if axes.contains(&axis) { keeps_axes.then_some(1) } else { Some(size) };
    builder.reshape(&pooled, zip(0.., input_shape).filter_map(get_size).collect())
}
