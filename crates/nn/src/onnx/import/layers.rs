//! Imports dense layers, normalisation and softmax.

use std::sync::Arc;

use ndarray::{ArcArray2, Array1, Axis, Ix2};

use super::{
    arithmetic::{add, multiply},
    builder::{GraphBuilder, Value, check_finite},
    call::{Call, resolve_index},
};
use crate::{
    classes::OutputTransform,
    graph::{Linear, Operator},
    onnx::error::{Rejection, reject, require},
};

/// Validates the parameters of a dense layer. `weights` has one row per input.
pub fn build_linear(
    builder: &mut GraphBuilder,
    weights: ArcArray2<f32>,
    bias: Array1<f32>,
) -> Result<Arc<Linear>, Rejection> {
    builder.layer_weights.reserve(weights.shape())?;
    check_finite(weights.iter().chain(&bias))?;
    Ok(Arc::new(Linear { weights, bias }))
}

/// Applies `linear` along the last axis of `input`.
pub fn apply_linear(
    builder: &mut GraphBuilder,
    input: &Value,
    linear: &Arc<Linear>,
) -> Result<Value, Rejection> {
    let (mut shape, (input_count, output_count)) = (builder.get_shape(input), linear.weights.dim());
    require!(
        shape.last() == Some(&input_count),
        "the input has shape {shape:?}; the weights expect {input_count} columns"
    );
    builder.quotas.operations.reserve(&[shape.iter().product(), output_count])?;
    shape.splice(shape.len() - 1.., [output_count]);
    builder.add_node(Operator::Linear(linear.clone()), &[input], shape)
}

pub fn import_gemm(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, weights) = (call.get_input(0)?, call.get_constant(1)?);
    let ranks = [builder.get_shape(input).len(), weights.ndim()];
    let is_valid = ranks[1] == 2 && (ranks[0] == 2 || !call.has_flag("transA"));
    require!(is_valid, "the inputs have {ranks:?} axes; expected two matrices");
    let input =
        builder.transpose(input, if call.has_flag("transA") { &[1, 0] } else { &[0, 1] })?;
    let mut weights = weights.clone().into_dimensionality::<Ix2>()?;
    if call.has_flag("transB") {
        weights.swap_axes(0, 1);
    }
    if let Some(alpha) = call.find_float("alpha").filter(|&alpha| alpha != 1.0) {
        weights *= alpha;
    }
    let beta = Value::from_scalar(call.find_float("beta").unwrap_or(1.0));
    let mut addend = call
        .find_input(2)
        .map(|addend| match beta.as_scalar() {
            Some(1.0) => Ok(addend.clone()),
            _ => multiply(builder, [addend, &beta]),
        })
        .transpose()?;
    let mut bias = Array1::zeros(weights.ncols());
    if let Some(Value::Constant(constant)) = &addend
        && let Some(row) = constant.values.broadcast((1, weights.ncols()))
    {
        bias.assign(&row.row(0));
        addend = None;
    }
    let linear = build_linear(builder, weights, bias)?;
    let product = apply_linear(builder, &input, &linear)?;
    addend.map_or(Ok(product.clone()), |addend| add(builder, [&product, &addend]))
}

pub fn import_matmul(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, weights) = (call.get_input(0)?, call.get_constant(1)?.clone());
    let is_vector = weights.ndim() == 1;
    let weights = match weights.ndim() {
        1 => weights.insert_axis(Axis(1)),
        2 => weights,
        _ => reject!("the weights have shape {:?}; expected a matrix or a vector", weights.shape()),
    };
    let weights = weights.into_dimensionality::<Ix2>()?;
    let bias = Array1::zeros(weights.ncols());
    let linear = build_linear(builder, weights, bias)?;
    let product = apply_linear(builder, input, &linear)?;
    let shape = builder.get_shape(&product);
    builder.reshape(&product, shape[..shape.len() - usize::from(is_vector)].to_vec())
}

/// `(x - mean) / sqrt(variance + epsilon) * gain + bias`, with the running statistics.
pub fn import_batch_normalization(
    builder: &mut GraphBuilder,
    call: &Call,
) -> Result<Value, Rejection> {
    require!(
        !call.has_flag("training_mode") && call.node.outputs.iter().skip(1).all(String::is_empty),
        "is in training mode, which normalises by the statistics of a batch; export it in inference mode"
    );
    require!(call.find_int("spatial") != Some(0), "`spatial` is 0; only 1 is supported");
    let input = call.get_input(0)?;
    let shape = builder.get_shape(input);
    let channel_count = shape.get(1).copied().unwrap_or(1);
    let get_statistic = |index| {
        let values = call.get_constant(index)?;
        require!(
            values.shape() == [channel_count],
            "input {index} has shape {:?}; expected [{channel_count}]",
            values.shape()
        );
        let broadcast_shape =
            [vec![channel_count], vec![1; shape.len().saturating_sub(2)]].concat();
        Ok(values.to_owned().into_shape_with_order(broadcast_shape)?)
    };
    let [gain, bias, mean, variance] = [1, 2, 3, 4].map(get_statistic);
    let scale = gain? / (variance? + call.find_float("epsilon").unwrap_or(1e-5)).sqrt();
    let shift = bias? - mean? * &scale;
    builder.add_affine(input, Some(scale.into_shared()), Some(shift.into_shared()))
}

/// Applies a row `operator` to `input`, with all axes from `axis` on merged into one.
fn apply_to_trailing_axes(
    builder: &mut GraphBuilder,
    input: &Value,
    axis: usize,
    operator: Operator,
) -> Result<Value, Rejection> {
    let shape = builder.get_shape(input);
    let rows =
        builder.reshape(input, [&shape[..axis], &[shape[axis..].iter().product()]].concat())?;
    let output = builder.add_elementwise(operator, &[&rows])?;
    builder.reshape(&output, shape)
}

pub fn import_layer_normalization(
    builder: &mut GraphBuilder,
    call: &Call,
) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let axis = resolve_index(call.find_int("axis").unwrap_or(-1), builder.get_shape(input).len())?;
    let operator = Operator::Normalise { epsilon: call.find_float("epsilon").unwrap_or(1e-5) };
    let normalised = apply_to_trailing_axes(builder, input, axis, operator)?;
    builder.add_affine(
        &normalised,
        Some(call.get_constant(1)?.clone()),
        call.find_constant(2)?.cloned(),
    )
}

/// Imports `Softmax` and `LogSoftmax`.
pub fn import_softmax(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let rank = builder.get_shape(input).len();
    let operator = Operator::Softmax(match &*call.node.operator {
        "Softmax" => OutputTransform::Softmax,
        _ => OutputTransform::LogSoftmax,
    });
    // Before operator set 13, a softmax spans all axes from `axis` on.
    if call.opset < 13 {
        let axis = resolve_index(call.find_int("axis").unwrap_or(1), rank)?;
        return apply_to_trailing_axes(builder, input, axis, operator);
    }
    let mut permutation = Vec::from_iter(0..rank);
    permutation.swap(resolve_index(call.find_int("axis").unwrap_or(-1), rank)?, rank - 1);
    let rows = builder.transpose(input, &permutation)?;
    let output = builder.add_elementwise(operator, &[&rows])?;
    builder.transpose(&output, &permutation)
}
