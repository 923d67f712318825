//! Typed access to the inputs and attributes of one ONNX node.

use super::builder::Value;
use crate::{
    graph::Tensor,
    onnx::{
        error::{Rejection, reject, require},
        proto,
    },
};

/// Integers are clamped to this magnitude, so that sums and products of a few cannot overflow.
/// Every valid size is smaller, and ONNX clamps the bounds of a slice itself.
const MAX_INTEGER: i64 = 1 << 30;

/// An ONNX node with its resolved inputs.
pub struct Call<'a> {
    pub node: &'a proto::Node,
    /// `None` for an optional input that is omitted.
    pub inputs: Vec<Option<Value>>,
    /// The version of the default operator set.
    pub opset: i64,
}

impl Call<'_> {
    pub fn find_input(&self, index: usize) -> Option<&Value> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn get_input(&self, index: usize) -> Result<&Value, Rejection> {
        self.find_input(index).ok_or_else(|| Rejection(format!("input {index} is missing")))
    }

    /// Returns an optional input that must be a constant.
    pub fn find_constant(&self, index: usize) -> Result<Option<&Tensor>, Rejection> {
        match self.find_input(index) {
            None => Ok(None),
            Some(Value::Constant(constant)) => Ok(Some(&constant.values)),
            Some(_) => reject!(
                "input `{}` is computed at run time; expected a constant",
                self.node.inputs[index]
            ),
        }
    }

    pub fn get_constant(&self, index: usize) -> Result<&Tensor, Rejection> {
        self.find_constant(index)?.ok_or_else(|| Rejection(format!("input {index} is missing")))
    }

    pub fn find_attribute(&self, name: &str) -> Option<&proto::Attribute> {
        self.node.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub fn find_float(&self, name: &str) -> Option<f32> {
        self.find_attribute(name).map(|attribute| attribute.float.unwrap_or(0.0))
    }

    pub fn find_int(&self, name: &str) -> Option<i64> {
        self.find_attribute(name).map(|attribute| clamp_integer(attribute.int.unwrap_or(0)))
    }

    /// Whether the integer attribute `name` is present and not zero.
    pub fn has_flag(&self, name: &str) -> bool {
        self.find_int(name).is_some_and(|value| value != 0)
    }

    pub fn find_ints(&self, name: &str) -> Option<Vec<i64>> {
        self.find_attribute(name)
            .map(|attribute| attribute.ints.iter().copied().map(clamp_integer).collect())
    }

    pub fn find_string(&self, name: &str) -> Result<Option<&str>, Rejection> {
        Ok(self
            .find_attribute(name)
            .map(|attribute| str::from_utf8(&attribute.string))
            .transpose()?)
    }

    /// Returns a list that newer operator sets pass as input `index`, and older ones as attribute `name`.
    pub fn find_int_list(&self, index: usize, name: &str) -> Result<Option<Vec<i64>>, Rejection> {
        let Some(values) = self.find_constant(index)? else { return Ok(self.find_ints(name)) };
        crate::limits::check_tensor_size(values.shape())?;
        Ok(Some(values.iter().map(|&value| clamp_integer(value as i64)).collect()))
    }

    pub fn get_int_list(&self, index: usize, name: &str) -> Result<Vec<i64>, Rejection> {
        self.find_int_list(index, name)?.ok_or_else(|| Rejection(format!("`{name}` is missing")))
    }

    /// Returns a number that newer operator sets pass as input `index`, and older ones as attribute `name`.
    pub fn find_scalar(&self, index: usize, name: &str) -> Result<Option<f32>, Rejection> {
        let Some(values) = self.find_constant(index)? else { return Ok(self.find_float(name)) };
        require!(values.len() == 1, "`{name}` has shape {:?}; expected one value", values.shape());
        Ok(values.first().copied())
    }
}

fn clamp_integer(value: i64) -> i64 {
    value.clamp(-MAX_INTEGER, MAX_INTEGER)
}

/// Resolves an axis or an element `index` that may count from the end of `len`.
pub fn resolve_index(index: i64, len: usize) -> Result<usize, Rejection> {
    let resolved = if index < 0 { index + len as i64 } else { index };
    require!((0..len as i64).contains(&resolved), "index {index} is out of range for size {len}");
    Ok(resolved as usize)
}

/// Resolves a list of distinct `axes` of a tensor with this `rank`.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>, Rejection> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_index(axis, rank)?;
        require!(!resolved.contains(&axis), "axis {axis} is repeated");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// Converts a list of non-negative `sizes`.
pub fn to_sizes(sizes: &[i64]) -> Result<Vec<usize>, Rejection> {
    let to_size = |&size: &i64| {
        usize::try_from(size).map_err(|_| Rejection(format!("size {size} is negative")))
    };
    sizes.iter().map(to_size).collect()
}
