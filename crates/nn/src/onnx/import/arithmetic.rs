//! Imports the elementwise operators, and the dropout that exporters write with them.

use std::iter::zip;

use super::{
    builder::{Constant, GraphBuilder, Mask, RandomSource, Value, broadcast_shapes},
    call::{Call, to_sizes},
};
use crate::{
    activation::Activation,
    graph::{Dropout, Operator, Tensor},
    kernel::{Function, InstructionSet, ScalarFunction, SmoothFunction},
    layer::check_dropout_rate,
    onnx::{
        error::{Rejection, reject, require},
        proto::{BOOL, DOUBLE, FLOAT, INT32, INT64, format_data_type},
    },
};

/// Applies `function` to `input`, at import time if that is a constant.
pub fn apply_function(
    builder: &mut GraphBuilder,
    input: &Value,
    function: Function,
) -> Result<Value, Rejection> {
    if let Function::Activation(activation) = function {
        require!(
            activation.is_valid(),
            "{activation:?} is invalid; expected a finite slope, or min < max"
        );
    }
    let Value::Constant(Constant { values, is_integer }) = input else {
        return builder.add_elementwise(Operator::Function(function), &[input]);
    };
    builder.reserve_result(&[], values.shape())?;
    let mut results = vec![0.0; values.len()];
    if let Some(values) = values.as_slice().filter(|values| !values.is_empty()) {
        function.evaluate(InstructionSet::detect(), values.into(), &mut results);
    }
    Ok(Value::Constant(Constant {
        values: Tensor::from_shape_vec(values.shape(), results)?,
        is_integer: *is_integer,
    }))
}

/// Imports an operator with one data input.
pub fn import_function(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let get_alpha = |default| call.find_float("alpha").unwrap_or(default);
    let function = match &*call.node.operator {
        "Relu" => Function::Activation(Activation::Relu),
        "LeakyRelu" => Function::Activation(Activation::LeakyRelu(get_alpha(0.01))),
        "Abs" => Function::Activation(Activation::LeakyRelu(-1.0)),
        "Tanh" => Function::Activation(Activation::Tanh),
        "Sigmoid" => Function::Activation(Activation::Sigmoid),
        "Clip" => Function::Activation(Activation::Clip {
            min: call.find_scalar(1, "min")?.unwrap_or(f32::NEG_INFINITY),
            max: call.find_scalar(2, "max")?.unwrap_or(f32::INFINITY),
        }),
        "Gelu" => match call.find_string("approximate")? {
            None | Some("none") => Function::Smooth(SmoothFunction::Gelu),
            Some("tanh") => Function::Smooth(SmoothFunction::GeluTanh),
            Some(other) => reject!("approximation `{other}` is not supported"),
        },
        "Swish" if get_alpha(1.0) == 1.0 => Function::Smooth(SmoothFunction::Silu),
        "Elu" => Function::Smooth(SmoothFunction::Elu { alpha: get_alpha(1.0) }),
        "HardSwish" => Function::Smooth(SmoothFunction::HardSwish),
        "Erf" => Function::Smooth(SmoothFunction::Erf),
        "Sqrt" => Function::Scalar(ScalarFunction::Power(0.5)),
        "Reciprocal" => Function::Scalar(ScalarFunction::Power(-1.0)),
        "Exp" => Function::Scalar(ScalarFunction::Exp),
        "Log" => Function::Scalar(ScalarFunction::Log),
        "Softplus" => Function::Scalar(ScalarFunction::Softplus),
        _ => reject!("`alpha` is {}; only 1 is supported", get_alpha(1.0)),
    };
    apply_function(builder, call.get_input(0)?, function)
}

pub fn import_pow(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, Some(exponent)) = (call.get_input(0)?, call.find_scalar(1, "exponent")?) else {
        reject!("input 1 is missing");
    };
    let shape = broadcast_shapes(&builder.get_shape(input), call.get_constant(1)?.shape())?;
    let input = builder.reshape(input, shape)?;
    apply_function(builder, &input, Function::Scalar(ScalarFunction::Power(exponent)))
}

pub fn import_hard_sigmoid(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (alpha, beta) =
        (call.find_float("alpha").unwrap_or(0.2), call.find_float("beta").unwrap_or(0.5));
    let line = builder.add_scalar_affine(call.get_input(0)?, alpha, beta)?;
    apply_function(builder, &line, Function::Activation(Activation::Clip { min: 0.0, max: 1.0 }))
}

pub fn import_selu(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let alpha = call.find_float("alpha").unwrap_or(1.673_263_2);
    let elu = apply_function(
        builder,
        call.get_input(0)?,
        Function::Smooth(SmoothFunction::Elu { alpha }),
    )?;
    builder.add_scalar_affine(&elu, call.find_float("gamma").unwrap_or(1.050_701), 0.0)
}

/// Folds two constants with broadcasting. Returns `None` unless both are constants.
fn fold_binary(
    builder: &mut GraphBuilder,
    [a, b]: [&Value; 2],
    function: impl Fn(f32, f32) -> f32,
) -> Result<Option<Value>, Rejection> {
    let (Value::Constant(a), Value::Constant(b)) = (a, b) else { return Ok(None) };
    let shape = broadcast_shapes(a.values.shape(), b.values.shape())?;
    builder.reserve_result(&[], &shape)?;
    let [first, second] =
        [a, b].map(|constant| constant.values.broadcast(&shape[..]).into_iter().flatten());
    let round = |value: f32| if a.is_integer { value.trunc() } else { value };
    let values = zip(first, second).map(|(&a, &b)| round(function(a, b))).collect();
    Ok(Some(Value::Constant(Constant {
        values: Tensor::from_shape_vec(&shape[..], values)?,
        is_integer: a.is_integer,
    })))
}

fn get_operands<'a>(call: &'a Call) -> Result<[&'a Value; 2], Rejection> {
    require!(call.inputs.len() == 2, "has {} inputs; expected 2", call.inputs.len());
    Ok([call.get_input(0)?, call.get_input(1)?])
}

/// Applies a binary `operator` to two run-time tensors, with broadcasting.
fn add_binary(
    builder: &mut GraphBuilder,
    operator: Operator,
    [a, b]: [&Value; 2],
) -> Result<Value, Rejection> {
    let shape = broadcast_shapes(&builder.get_shape(a), &builder.get_shape(b))?;
    let (a, b) = (builder.broadcast(a, &shape)?, builder.broadcast(b, &shape)?);
    builder.add_node(operator, &[&a, &b], shape)
}

pub fn add(builder: &mut GraphBuilder, operands: [&Value; 2]) -> Result<Value, Rejection> {
    match (fold_binary(builder, operands, |a, b| a + b)?, operands) {
        (Some(sum), _) => Ok(sum),
        (None, [input, Value::Constant(shift)] | [Value::Constant(shift), input]) => {
            builder.add_affine(input, None, Some(shift.values.clone()))
        }
        (None, _) => add_binary(builder, Operator::Add, operands),
    }
}

pub fn multiply(builder: &mut GraphBuilder, operands: [&Value; 2]) -> Result<Value, Rejection> {
    match (fold_binary(builder, operands, |a, b| a * b)?, operands) {
        (Some(product), _) => Ok(product),
        (None, [Value::Mask(mask), other] | [other, Value::Mask(mask)]) => {
            match other.as_scalar() {
                // tf2onnx writes `Where(mask, x, 0)` as `mask x + (not mask) 0`.
                Some(0.0) => builder.broadcast(other, &mask.shape),
                Some(factor) => {
                    Ok(Value::Mask(Mask { scale: mask.scale * factor, ..mask.clone() }))
                }
                None => apply_mask(builder, other, mask),
            }
        }
        (None, [input, Value::Constant(scale)] | [Value::Constant(scale), input]) => {
            builder.add_affine(input, Some(scale.values.clone()), None)
        }
        (None, _) => add_binary(builder, Operator::Multiply, operands),
    }
}

fn negate(builder: &mut GraphBuilder, input: &Value) -> Result<Value, Rejection> {
    multiply(builder, [input, &Value::from_scalar(-1.0)])
}

pub fn import_add(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let first = call.get_input(0)?.clone();
    call.inputs[1..].iter().flatten().try_fold(first, |sum, input| add(builder, [&sum, input]))
}

pub fn import_mul(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    multiply(builder, get_operands(call)?)
}

pub fn import_neg(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    negate(builder, call.get_input(0)?)
}

pub fn import_sub(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let [a, b] = get_operands(call)?;
    let negated = negate(builder, b)?;
    add(builder, [a, &negated])
}

pub fn import_div(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let [a, b] = get_operands(call)?;
    if let Some(quotient) = fold_binary(builder, [a, b], |a, b| a / b)? {
        return Ok(quotient);
    }
    let reciprocal = apply_function(builder, b, Function::Scalar(ScalarFunction::Power(-1.0)))?;
    multiply(builder, [a, &reciprocal])
}

/// Imports `Max` and `Min`, of constants or of a tensor and a scalar bound.
pub fn import_extremum(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let ([a, b], is_max) = (get_operands(call)?, call.node.operator == "Max");
    if let Some(extremum) = fold_binary(builder, [a, b], if is_max { f32::max } else { f32::min })?
    {
        return Ok(extremum);
    }
    let (input, bound) = if b.as_scalar().is_some() { (a, b) } else { (b, a) };
    let shape = broadcast_shapes(&builder.get_shape(input), &builder.get_shape(bound))?;
    let Some(bound) = bound.as_scalar() else { reject!("one input must be a constant scalar") };
    let (min, max) = if is_max { (bound, f32::INFINITY) } else { (f32::NEG_INFINITY, bound) };
    let input = builder.reshape(input, shape)?;
    apply_function(builder, &input, Function::Activation(Activation::Clip { min, max }))
}

/// Imports a comparison of constants, or of uniform random numbers with a threshold.
pub fn import_comparison(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let compare: fn(&f32, &f32) -> bool = match &*call.node.operator {
        "Less" => f32::lt,
        "LessOrEqual" => f32::le,
        "Greater" => f32::gt,
        "GreaterOrEqual" => f32::ge,
        _ => f32::eq,
    };
    let [a, b] = get_operands(call)?;
    if let (Value::Uniform { shape, source }, Some(threshold)) = (a, b.as_scalar()) {
        let [below, above] = [-1.0, 1.0].map(|sign| f32::from(compare(&sign, &0.0)));
        let keep_probability = below * threshold + above * (1.0 - threshold);
        return Ok(Value::Mask(Mask {
            shape: shape.clone(),
            keep_probability,
            scale: 1.0,
            source: source.clone(),
        }));
    }
    let result = fold_binary(builder, [a, b], |a, b| f32::from(compare(&a, &b)))?;
    result.ok_or_else(|| Rejection("is only supported on constants and in dropout masks".into()))
}

/// Imports the complement of a constant or of a dropout mask.
pub fn import_not(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    if let Value::Mask(mask) = input {
        return Ok(Value::Mask(Mask {
            keep_probability: 1.0 - mask.keep_probability,
            ..mask.clone()
        }));
    }
    let result = fold_binary(builder, [input, &Value::from_scalar(0.0)], |a, b| f32::from(a == b))?;
    result.ok_or_else(|| Rejection("is only supported on constants and in dropout masks".into()))
}

/// Imports a selection by a constant condition, or by a dropout mask between a tensor and zero.
pub fn import_where(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (condition, a, b) = (call.get_input(0)?, call.get_input(1)?, call.get_input(2)?);
    if let Value::Mask(mask) = condition {
        let is_zero = matches!(b, Value::Constant(b) if b.values.iter().all(|&value| value == 0.0));
        require!(is_zero, "a dropout mask must select between a tensor and zero");
        return apply_mask(builder, a, mask);
    }
    let shape = broadcast_shapes(&builder.get_shape(a), &builder.get_shape(b))?;
    let shape = broadcast_shapes(&shape, call.get_constant(0)?.shape())?;
    builder.reserve_result(&[a, b], &shape)?;
    let (a, b) = (builder.broadcast(a, &shape)?, builder.broadcast(b, &shape)?);
    let count = shape.iter().product::<usize>() as u32;
    let conditions = call.get_constant(0)?.broadcast(&shape[..]).into_iter().flatten();
    let indices = zip(0.., conditions)
        .map(|(index, &is_true)| if is_true != 0.0 { index } else { count + index });
    builder.gather(&[&a, &b], indices.collect(), shape.clone())
}

pub fn import_cast(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, data_type) = (call.get_input(0)?, call.find_int("to").unwrap_or(0) as i32);
    let convert: fn(f32) -> f32 = match (input, data_type) {
        (Value::Constant(constant), FLOAT | DOUBLE) => {
            return Ok(Value::Constant(Constant { is_integer: false, ..constant.clone() }));
        }
        (_, FLOAT | DOUBLE) | (Value::Mask(Mask { scale: 1.0, .. }), BOOL) => {
            return Ok(input.clone());
        }
        (Value::Constant(_), INT32 | INT64) => f32::trunc,
        (Value::Constant(_), BOOL) => |value| f32::from(value != 0.0),
        _ => reject!("casts to {}; expected float32", format_data_type(data_type)),
    };
    let values = call.get_constant(0)?;
    builder.reserve_result(&[], values.shape())?;
    Ok(Value::Constant(Constant { values: values.mapv(convert).into_shared(), is_integer: true }))
}

/// Imports `RandomUniform` and `RandomUniformLike`.
pub fn import_random_uniform(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let range = [call.find_float("low").unwrap_or(0.0), call.find_float("high").unwrap_or(1.0)];
    require!(range == [0.0, 1.0], "has the range {range:?}; a dropout mask requires [0.0, 1.0]");
    let shape = match call.find_input(0) {
        Some(input) => builder.get_shape(input),
        None => to_sizes(&call.find_ints("shape").unwrap_or_default())?,
    };
    builder.reserve_result(&[], &shape)?;
    Ok(Value::Uniform { shape, source: RandomSource::default() })
}

/// The `training_mode` input is ignored: dropout in inference mode still records its position.
pub fn import_dropout(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, rate) = (call.get_input(0)?, call.find_scalar(1, "ratio")?.unwrap_or(0.5));
    add_dropout(builder, input, Dropout { rate, mask_shape: builder.get_shape(input) })
}

/// Rewrites a product with `mask` as inverted dropout and a constant factor.
fn apply_mask(builder: &mut GraphBuilder, input: &Value, mask: &Mask) -> Result<Value, Rejection> {
    require!(
        !mask.source.replace(true),
        "the same random numbers mask two tensors; expected independent masks"
    );
    let shape = broadcast_shapes(&builder.get_shape(input), &mask.shape)?;
    let mut input = builder.broadcast(input, &shape)?;
    let expected_value = mask.scale * mask.keep_probability;
    if (expected_value - 1.0).abs() > 1e-6 {
        input = builder.add_scalar_affine(&input, expected_value, 0.0)?;
    }
    let mask_shape = [&vec![1; shape.len() - mask.shape.len()][..], &mask.shape].concat();
    // Rounding removes the error of the subtraction, which would show when the rate is printed.
    let rate = ((1.0 - mask.keep_probability) * 1e6).round() / 1e6;
    add_dropout(builder, &input, Dropout { rate, mask_shape })
}

fn add_dropout(
    builder: &mut GraphBuilder,
    input: &Value,
    dropout: Dropout,
) -> Result<Value, Rejection> {
    check_dropout_rate(dropout.rate)?;
    let output = builder.add_elementwise(Operator::Reshape, &[input])?;
    let id = builder.resolve_node(&output)?;
    builder.nodes[id].dropout = Some(dropout);
    Ok(output)
}

/// scikit-learn's `(x - offset) * scale`.
pub fn import_scaler(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let get_list = |name| match call.find_attribute(name) {
        Some(attribute) => Ok(Value::from_list(&attribute.floats, false)),
        None => Err(Rejection(format!("`{name}` is missing"))),
    };
    let shift = negate(builder, &get_list("offset")?)?;
    let centred = add(builder, [call.get_input(0)?, &shift])?;
    multiply(builder, [&centred, &get_list("scale")?])
}
