//! Imports the operators that rearrange elements, and those that compute shapes.

use std::iter::zip;

use super::{
    builder::{Constant, GraphBuilder, Value, broadcast_shapes},
    call::{Call, resolve_axes, resolve_index, to_sizes},
};
use crate::{
    graph::Tensor,
    limits::MAX_RANK,
    onnx::error::{Rejection, reject, require},
};

pub fn import_identity(_: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    call.get_input(0).cloned()
}

pub fn import_reshape(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, requested) = (call.get_input(0)?, call.get_int_list(1, "shape")?);
    require!(
        requested.len() <= MAX_RANK,
        "the shape has {} axes; the limit is {MAX_RANK}",
        requested.len()
    );
    let input_shape = builder.get_shape(input);
    let resolve_size = |(axis, &size): (usize, &i64)| match size {
        0 if !call.has_flag("allowzero") => input_shape.get(axis).map_or(-1, |&size| size as i64),
        -1 => 1,
        _ => size,
    };
    let mut shape = to_sizes(&Vec::from_iter(requested.iter().enumerate().map(resolve_size)))?;
    if let Some(axis) = requested.iter().position(|&size| size == -1) {
        let known_count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        shape[axis] = input_shape.iter().product::<usize>() / known_count.max(1);
    }
    builder.reshape(input, shape)
}

pub fn import_flatten(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, axis) = (call.get_input(0)?, call.find_int("axis").unwrap_or(1));
    let shape = builder.get_shape(input);
    let axis =
        if axis == shape.len() as i64 { shape.len() } else { resolve_index(axis, shape.len())? };
    builder.reshape(input, vec![shape[..axis].iter().product(), shape[axis..].iter().product()])
}

pub fn import_squeeze(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let shape = builder.get_shape(input);
    let axes = resolve_axes(&call.find_int_list(1, "axes")?.unwrap_or_default(), shape.len())?;
    let is_removed =
        |axis: usize| if axes.is_empty() { shape[axis] == 1 } else { axes.contains(&axis) };
    builder.reshape(
        input,
        (0..shape.len()).filter(|&axis| !is_removed(axis)).map(|axis| shape[axis]).collect(),
    )
}

pub fn import_unsqueeze(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, axes) = (call.get_input(0)?, call.get_int_list(1, "axes")?);
    let mut shape = builder.get_shape(input);
    let rank = shape.len() + axes.len();
    require!(rank <= MAX_RANK, "the result has {rank} axes; the limit is {MAX_RANK}");
    let mut axes = resolve_axes(&axes, rank)?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    builder.reshape(input, shape)
}

pub fn import_transpose(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let rank = builder.get_shape(input).len();
    let permutation = call.find_ints("perm").unwrap_or_else(|| (0..rank as i64).rev().collect());
    require!(permutation.len() == rank, "`perm` has {} axes; expected {rank}", permutation.len());
    builder.transpose(input, &resolve_axes(&permutation, rank)?)
}

pub fn import_concat(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let rank = builder.get_shape(call.get_input(0)?).len();
    let Some(axis) = call.find_int("axis") else { reject!("`axis` is missing") };
    builder.concatenate(&Vec::from_iter(call.inputs.iter().flatten()), resolve_index(axis, rank)?)
}

pub fn import_split(builder: &mut GraphBuilder, call: &Call) -> Result<Vec<Value>, Rejection> {
    let (input, part_count) = (call.get_input(0)?, call.node.outputs.len());
    let shape = builder.get_shape(input);
    let axis = resolve_index(call.find_int("axis").unwrap_or(0), shape.len())?;
    let lens = match call.find_int_list(1, "split")? {
        Some(lens) => to_sizes(&lens)?,
        None => {
            let len = shape[axis].div_ceil(part_count);
            (0..part_count).map(|part| len.min(shape[axis].saturating_sub(part * len))).collect()
        }
    };
    let total = lens.iter().fold(0usize, |total, &len| total.saturating_add(len));
    require!(
        lens.len() == part_count && total == shape[axis],
        "cannot split size {} into {part_count} parts of total size {total}",
        shape[axis]
    );
    let starts = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
    zip(starts, &lens).map(|(start, &len)| builder.slice(input, axis, start, len)).collect()
}

/// Resolves the optional list of axes at input `index`, which defaults to the first `count` axes.
fn get_axes(call: &Call, index: usize, count: usize, rank: usize) -> Result<Vec<usize>, Rejection> {
    let axes = call.find_int_list(index, "axes")?.unwrap_or_else(|| (0..count as i64).collect());
    resolve_axes(&axes, rank)
}

pub fn import_slice(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let mut shape = builder.get_shape(input);
    let (starts, ends) = (call.get_int_list(1, "starts")?, call.get_int_list(2, "ends")?);
    let axes = get_axes(call, 3, starts.len(), shape.len())?;
    let steps = call.find_int_list(4, "steps")?.unwrap_or_else(|| vec![1; axes.len()]);
    let is_consistent = [&starts, &ends, &steps].iter().all(|list| list.len() == axes.len());
    require!(
        is_consistent && !steps.contains(&0),
        "expected one start, end and non-zero step per axis"
    );
    let (mut first_indices, mut axis_steps) = (vec![0; shape.len()], vec![1; shape.len()]);
    for (i, &axis) in axes.iter().enumerate() {
        let (size, step) = (shape[axis] as i64, steps[i]);
        let [start, end] =
            [starts[i], ends[i]].map(|bound| if bound < 0 { bound + size } else { bound });
        let (start, end) = match step {
            1.. => (start.clamp(0, size), end.clamp(0, size)),
            _ => (start.max(0).min(size - 1), end.clamp(-1, size - 1)),
        };
        shape[axis] =
            (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        (first_indices[axis], axis_steps[axis]) = (start, step);
    }
    builder.map_indices(input, shape, None, |axis, index| {
        Some((first_indices[axis] + index as i64 * axis_steps[axis]) as usize)
    })
}

pub fn import_gather(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let mut shape = builder.get_shape(input);
    let axis = resolve_index(call.find_int("axis").unwrap_or(0), shape.len())?;
    let selection = select_indices(builder, call, axis)?;
    shape.splice(axis..=axis, call.get_constant(1)?.shape().iter().copied());
    builder.reshape(&selection, shape)
}

/// scikit-learn's column selection.
pub fn import_array_feature_extractor(
    builder: &mut GraphBuilder,
    call: &Call,
) -> Result<Value, Rejection> {
    let rank = builder.get_shape(call.get_input(0)?).len();
    select_indices(builder, call, resolve_index(-1, rank)?)
}

/// Selects the flattened indices of input 1 along `axis` of input 0.
fn select_indices(
    builder: &mut GraphBuilder,
    call: &Call,
    axis: usize,
) -> Result<Value, Rejection> {
    let input = call.get_input(0)?;
    let mut shape = builder.get_shape(input);
    let indices =
        call.get_int_list(1, "indices")?.into_iter().map(|index| resolve_index(index, shape[axis]));
    let indices = indices.collect::<Result<Vec<_>, _>>()?;
    shape[axis] = indices.len();
    builder.map_indices(input, shape, None, |other, index| {
        Some(if other == axis { indices[index] } else { index })
    })
}

pub fn import_pad(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, pads) = (call.get_input(0)?, call.get_int_list(1, "pads")?);
    let input_shape = builder.get_shape(input);
    let axes = get_axes(call, 3, input_shape.len(), input_shape.len())?;
    require!(
        pads.len() == 2 * axes.len(),
        "`pads` has {} values; expected {}",
        pads.len(),
        2 * axes.len()
    );
    let mode = call.find_string("mode")?.unwrap_or("constant");
    let map_outside: fn(i64, i64) -> Option<i64> = match mode {
        "constant" => |_, _| None,
        "edge" => |index, size| Some(index.clamp(0, size - 1)),
        "wrap" => |index, size| Some(index.rem_euclid(size)),
        "reflect" => |index, size| {
            Some(size - 1 - (index.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs())
        },
        _ => reject!("mode `{mode}` is not supported"),
    };
    let is_padding_only = pads.iter().all(|&pad| pad >= 0) && !input_shape.contains(&0);
    require!(
        mode == "constant" || is_padding_only,
        "mode `{mode}` requires non-negative pads and a non-empty input"
    );
    let mut sizes = Vec::from_iter(input_shape.iter().map(|&size| size as i64));
    let mut leading_pads = vec![0; sizes.len()];
    for (i, &axis) in axes.iter().enumerate() {
        leading_pads[axis] = pads[i];
        sizes[axis] += pads[i] + pads[axes.len() + i];
    }
    let fill = call.find_scalar(2, "value")?.unwrap_or(0.0);
    builder.map_indices(input, to_sizes(&sizes)?, Some(fill), |axis, index| {
        let (index, size) = (index as i64 - leading_pads[axis], input_shape[axis] as i64);
        let index = if (0..size).contains(&index) { index } else { map_outside(index, size)? };
        Some(index as usize)
    })
}

pub fn import_tile(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, repeats) = (call.get_input(0)?, to_sizes(&call.get_int_list(1, "repeats")?)?);
    let input_shape = builder.get_shape(input);
    let rank = input_shape.len();
    require!(repeats.len() == rank, "`repeats` has {} values; expected {rank}", repeats.len());
    let shape =
        zip(&input_shape, repeats).map(|(size, count)| size.saturating_mul(count)).collect();
    builder.map_indices(input, shape, None, |axis, index| Some(index % input_shape[axis]))
}

pub fn import_expand(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let (input, requested) = (call.get_input(0)?, to_sizes(&call.get_int_list(1, "shape")?)?);
    let shape = broadcast_shapes(&builder.get_shape(input), &requested)?;
    builder.broadcast(input, &shape)
}

pub fn import_shape(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let shape = builder.get_shape(call.get_input(0)?);
    let rank = shape.len() as i64;
    let resolve_bound =
        |bound: i64| if bound < 0 { bound + rank } else { bound }.clamp(0, rank) as usize;
    let [start, end] = [call.find_int("start").unwrap_or(0), call.find_int("end").unwrap_or(rank)]
        .map(resolve_bound);
    Ok(Value::from_list(
        &Vec::from_iter(shape[start..end.max(start)].iter().map(|&size| size as f32)),
        true,
    ))
}

pub fn import_constant_of_shape(
    builder: &mut GraphBuilder,
    call: &Call,
) -> Result<Value, Rejection> {
    let shape = to_sizes(&call.get_int_list(0, "input")?)?;
    // The importer passes the decoded `value` attribute as an extra input.
    let Value::Constant(Constant { values, is_integer }) =
        call.find_input(1).cloned().unwrap_or(Value::from_scalar(0.0))
    else {
        reject!("`value` is not a constant");
    };
    require!(values.len() == 1, "`value` has shape {:?}; expected one value", values.shape());
    builder.reserve_result(&[], &shape)?;
    Ok(Value::Constant(Constant { values: Tensor::from_elem(shape, values.sum()), is_integer }))
}

pub fn import_constant(builder: &mut GraphBuilder, call: &Call) -> Result<Value, Rejection> {
    let [attribute] = &call.node.attributes[..] else { reject!("expected exactly one attribute") };
    let list = match &*attribute.name {
        // The importer passes the decoded attribute as an extra input.
        "value" => return call.get_input(0).cloned(),
        "value_float" => return Ok(Value::from_scalar(attribute.float.unwrap_or(0.0))),
        "value_floats" => return Ok(Value::from_list(&attribute.floats, false)),
        "value_int" => vec![attribute.int.unwrap_or(0)],
        _ => attribute.ints.clone(),
    };
    let value = Value::from_list(&Vec::from_iter(list.into_iter().map(|value| value as f32)), true);
    if attribute.name == "value_int" { builder.reshape(&value, Vec::new()) } else { Ok(value) }
}
