//! Builds the graph, infers shapes, and folds constants.
//!
//! Every data movement operator is an index map. The same map either folds a constant or becomes a
//! `Gather` node.

use std::{cell::Cell, iter::zip, rc::Rc};

use ndarray::{arr0, arr1};

use crate::{
    graph::{Node, NodeId, Operator, Tensor},
    layer::are_finite,
    limits::{GraphQuotas, MAX_RANK, Quota, check_tensor_size},
    onnx::error::{Rejection, reject, require},
};

/// A tensor that is known at import time, in row-major order. Integers are stored as floats, which
/// is exact up to 2^24 and so for every valid size and index of a run-time tensor.
#[derive(Clone, Debug)]
pub struct Constant {
    pub values: Tensor,
    pub is_integer: bool,
}

/// What an ONNX name refers to.
#[derive(Clone, Debug)]
pub enum Value {
    Constant(Constant),
    Node(NodeId),
    /// Uniform random numbers in `[0, 1)`, from which exporters compute dropout masks.
    Uniform {
        shape: Vec<usize>,
        source: RandomSource,
    },
    Mask(Mask),
}

/// Identifies one draw of random numbers. The flag is set once a dropout uses them.
pub type RandomSource = Rc<Cell<bool>>;

/// Random entries that are `scale` with probability `keep_probability`, and zero otherwise.
#[derive(Clone, Debug)]
pub struct Mask {
    pub shape: Vec<usize>,
    pub keep_probability: f32,
    pub scale: f32,
    pub source: RandomSource,
}

impl Value {
    pub fn from_scalar(value: f32) -> Self {
        Self::Constant(Constant { values: arr0(value).into_dyn().into_shared(), is_integer: false })
    }

    pub fn from_list(values: &[f32], is_integer: bool) -> Self {
        Self::Constant(Constant { values: arr1(values).into_dyn().into_shared(), is_integer })
    }

    /// The only element of a constant.
    pub fn as_scalar(&self) -> Option<f32> {
        match self {
            Self::Constant(Constant { values, .. }) if values.len() == 1 => values.first().copied(),
            _ => None,
        }
    }
}

/// In [`sum_axis_offsets`], an offset that makes every sum that contains it `OUTSIDE`.
pub const OUTSIDE: u32 = u32::MAX;

/// Computes the flat index of every combination of one offset per axis, in row-major order.
pub fn sum_axis_offsets(axes: impl IntoIterator<Item = Vec<u32>>) -> Vec<u32> {
    axes.into_iter().fold(vec![0], |bases, offsets| {
        let add_offsets =
            |base: u32| offsets.iter().map(move |offset| base.saturating_add(*offset));
        bases.into_iter().flat_map(add_offsets).collect()
    })
}

/// Computes the distance between neighbours along `axis` of a row-major tensor.
pub fn compute_stride(shape: &[usize], axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}

/// Computes the shape that NumPy broadcasting gives.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>, Rejection> {
    let mut shape = if a.len() > b.len() { a } else { b }.to_vec();
    for (size, (&m, &n)) in zip(shape.iter_mut().rev(), zip(a.iter().rev(), b.iter().rev())) {
        require!(m == n || m == 1 || n == 1, "shapes {a:?} and {b:?} do not broadcast");
        *size = if m == 1 { n } else { m };
    }
    Ok(shape)
}

pub struct GraphBuilder {
    pub nodes: Vec<Node>,
    /// `quotas.weights` counts the constants that folding creates.
    pub quotas: GraphQuotas,
    /// The weights of all layers. A constant counts once per use, because each use is packed.
    pub layer_weights: Quota,
    /// The ONNX operator that is being imported.
    pub onnx_operator: &'static str,
}

impl GraphBuilder {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            quotas: GraphQuotas::new(),
            layer_weights: Quota::for_weights(),
            onnx_operator: "Input",
        }
    }

    pub fn get_shape(&self, value: &Value) -> Vec<usize> {
        match value {
            Value::Constant(constant) => constant.values.shape().to_vec(),
            Value::Node(id) => self.nodes[*id].shape.clone(),
            Value::Uniform { shape, .. } | Value::Mask(Mask { shape, .. }) => shape.clone(),
        }
    }

    /// Appends a node that applies `operator` to `inputs`.
    pub fn add_node(
        &mut self,
        operator: Operator,
        inputs: &[&Value],
        shape: Vec<usize>,
    ) -> Result<Value, Rejection> {
        require!(
            shape.len() <= MAX_RANK,
            "the result has {} axes; the limit is {MAX_RANK}",
            shape.len()
        );
        require!(!shape.contains(&0), "the result has the empty shape {shape:?}");
        self.quotas.reserve_node(&shape)?;
        let inputs =
            inputs.iter().map(|input| self.resolve_node(input)).collect::<Result<_, _>>()?;
        let onnx_operator = self.onnx_operator;
        self.nodes.push(Node {
            name: String::new(),
            onnx_operator,
            operator,
            inputs,
            shape,
            dropout: None,
        });
        Ok(Value::Node(self.nodes.len() - 1))
    }

    /// Appends a node that has the shape of its first input.
    pub fn add_elementwise(
        &mut self,
        operator: Operator,
        inputs: &[&Value],
    ) -> Result<Value, Rejection> {
        self.add_node(operator, inputs, self.get_shape(inputs[0]))
    }

    /// Returns the node that computes `value`. A constant gets a new node.
    pub fn resolve_node(&mut self, value: &Value) -> Result<NodeId, Rejection> {
        match value {
            Value::Node(id) => Ok(*id),
            Value::Constant(Constant { values, .. }) => {
                check_finite(values)?;
                self.add_node(Operator::Constant(values.clone()), &[], values.shape().to_vec())?;
                Ok(self.nodes.len() - 1)
            }
            Value::Uniform { .. } | Value::Mask(_) => {
                reject!("random values are only supported as dropout masks")
            }
        }
    }

    /// Checks that a result with this `shape` is within the limits, before its indices are computed.
    pub fn reserve_result(&mut self, inputs: &[&Value], shape: &[usize]) -> Result<(), Rejection> {
        require!(
            shape.len() <= MAX_RANK,
            "the result has {} axes; the limit is {MAX_RANK}",
            shape.len()
        );
        if inputs.iter().all(|input| matches!(input, Value::Constant(_))) {
            Ok(self.quotas.weights.reserve(shape)?)
        } else {
            Ok(check_tensor_size(shape)?)
        }
    }

    /// `shape` must have as many elements as `input`.
    pub fn reshape(&mut self, input: &Value, shape: Vec<usize>) -> Result<Value, Rejection> {
        let input_shape = self.get_shape(input);
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        let is_valid = count == Some(input_shape.iter().product()) && shape.len() <= MAX_RANK;
        require!(is_valid, "cannot reshape {input_shape:?} to {shape:?}");
        match input {
            _ if shape == input_shape => Ok(input.clone()),
            Value::Constant(Constant { values, is_integer }) => {
                // An empty constant may have any other sizes, so they are checked.
                if values.is_empty() {
                    self.quotas.weights.reserve(&shape)?;
                }
                let values = values.clone().into_shape_with_order(shape)?;
                Ok(Value::Constant(Constant { values, is_integer: *is_integer }))
            }
            Value::Node(_) => self.add_node(Operator::Reshape, &[input], shape),
            Value::Uniform { source, .. } => Ok(Value::Uniform { shape, source: source.clone() }),
            Value::Mask(mask) => Ok(Value::Mask(Mask { shape, ..mask.clone() })),
        }
    }

    /// Selects `indices` from the concatenation of the flattened `inputs`.
    /// [`reserve_result`](Self::reserve_result) must have been called.
    pub fn gather(
        &mut self,
        inputs: &[&Value],
        indices: Vec<u32>,
        shape: Vec<usize>,
    ) -> Result<Value, Rejection> {
        let get_constant = |input: &&Value| {
            if let Value::Constant(constant) = input { Some(constant.clone()) } else { None }
        };
        if let Some(constants) = inputs.iter().map(get_constant).collect::<Option<Vec<_>>>() {
            let slices = constants
                .iter()
                .map(|constant| constant.values.as_slice().expect("constants are row-major"));
            let values = match Vec::from_iter(slices)[..] {
                [values] => indices.iter().map(|&index| values[index as usize]).collect(),
                ref slices => {
                    self.quotas
                        .weights
                        .reserve(&[slices.iter().map(|values| values.len()).sum()])?;
                    let values = slices.concat();
                    indices.iter().map(|&index| values[index as usize]).collect()
                }
            };
            let is_integer = constants[0].is_integer;
            return Ok(Value::Constant(Constant {
                values: Tensor::from_shape_vec(shape, values)?,
                is_integer,
            }));
        }
        let input_count = self.get_shape(inputs[0]).iter().product::<usize>() as u32;
        if indices.iter().copied().eq(0..input_count) {
            return self.reshape(inputs[0], shape);
        }
        let inputs = Vec::from_iter(
            inputs.iter().copied().filter(|input| !self.get_shape(input).contains(&0)),
        );
        self.add_node(Operator::Gather(indices.into()), &inputs, shape)
    }

    /// Builds a tensor whose axis `a` has size `shape[a]`, and whose index `i` along that axis reads
    /// index `map_index(a, i)` of `input`. Where that is `None`, the element is `fill`.
    pub fn map_indices(
        &mut self,
        input: &Value,
        shape: Vec<usize>,
        fill: Option<f32>,
        map_index: impl Fn(usize, usize) -> Option<usize>,
    ) -> Result<Value, Rejection> {
        self.reserve_result(&[input], &shape)?;
        let input_shape = self.get_shape(input);
        let list_offsets = |(axis, &size): (usize, &usize)| {
            let stride = compute_stride(&input_shape, axis);
            (0..size)
                .map(|index| {
                    map_index(axis, index).map_or(OUTSIDE, |index| (index * stride) as u32)
                })
                .collect()
        };
        let mut indices = sum_axis_offsets(shape.iter().enumerate().map(list_offsets));
        let Some(fill) = fill else { return self.gather(&[input], indices, shape) };
        let fill_index = input_shape.iter().product::<usize>() as u32;
        indices.iter_mut().for_each(|index| *index = fill_index.min(*index));
        self.gather(&[input, &Value::from_scalar(fill)], indices, shape)
    }

    /// Takes `len` indices along `axis`, from `start` on.
    pub fn slice(
        &mut self,
        input: &Value,
        axis: usize,
        start: usize,
        len: usize,
    ) -> Result<Value, Rejection> {
        let mut shape = self.get_shape(input);
        shape[axis] = len;
        self.map_indices(input, shape, None, |other, index| {
            Some(if other == axis { start + index } else { index })
        })
    }

    /// Output axis `a` is input axis `permutation[a]`.
    pub fn transpose(&mut self, input: &Value, permutation: &[usize]) -> Result<Value, Rejection> {
        if permutation.is_sorted() {
            return Ok(input.clone());
        }
        let input_shape = self.get_shape(input);
        let shape = Vec::from_iter(permutation.iter().map(|&axis| input_shape[axis]));
        self.reserve_result(&[input], &shape)?;
        let list_offsets = |&axis: &usize| {
            let stride = compute_stride(&input_shape, axis);
            (0..input_shape[axis]).map(|index| (index * stride) as u32).collect()
        };
        self.gather(&[input], sum_axis_offsets(permutation.iter().map(list_offsets)), shape)
    }

    pub fn concatenate(&mut self, inputs: &[&Value], axis: usize) -> Result<Value, Rejection> {
        let shapes = Vec::from_iter(inputs.iter().map(|input| self.get_shape(input)));
        let mut shape = shapes[0].clone();
        for other in &shapes[1..] {
            let is_compatible = other.len() == shape.len()
                && (0..shape.len())
                    .all(|other_axis| other_axis == axis || other[other_axis] == shape[other_axis]);
            require!(
                is_compatible,
                "cannot concatenate {:?} and {other:?} along axis {axis}",
                shapes[0]
            );
            shape[axis] = shape[axis].saturating_add(other[axis]);
        }
        self.reserve_result(inputs, &shape)?;
        let (outer_count, stride) = (shape[..axis].iter().product(), compute_stride(&shape, axis));
        let mut indices = vec![0; shape.iter().product()];
        let (mut input_start, mut block_start) = (0, 0);
        for block_len in shapes.iter().map(|shape| shape[axis] * stride).filter(|&len| len > 0) {
            for outer in 0..outer_count {
                let block = &mut indices[outer * shape[axis] * stride + block_start..][..block_len];
                zip(block, input_start + outer * block_len..)
                    .for_each(|(index, value)| *index = value as u32);
            }
            (input_start, block_start) =
                (input_start + outer_count * block_len, block_start + block_len);
        }
        self.gather(inputs, indices, shape)
    }

    /// Broadcasts `input` to exactly `shape`.
    pub fn broadcast(&mut self, input: &Value, shape: &[usize]) -> Result<Value, Rejection> {
        let mut input_shape = self.get_shape(input);
        if input_shape == shape {
            return Ok(input.clone());
        }
        require!(
            broadcast_shapes(&input_shape, shape)? == shape,
            "cannot broadcast {input_shape:?} to {shape:?}"
        );
        input_shape.splice(..0, vec![1; shape.len() - input_shape.len()]);
        let input = self.reshape(input, input_shape.clone())?;
        self.map_indices(&input, shape.to_vec(), None, |axis, index| {
            Some(index % input_shape[axis])
        })
    }

    /// `input scale + shift`, with NumPy broadcasting. An absent constant has no effect.
    pub fn add_affine(
        &mut self,
        input: &Value,
        scale: Option<Tensor>,
        shift: Option<Tensor>,
    ) -> Result<Value, Rejection> {
        let scale = scale.unwrap_or_else(|| arr0(1.0).into_dyn().into_shared());
        let shift = shift.unwrap_or_else(|| arr0(0.0).into_dyn().into_shared());
        let shape = broadcast_shapes(
            &broadcast_shapes(scale.shape(), shift.shape())?,
            &self.get_shape(input),
        )?;
        let input = self.broadcast(input, &shape)?;
        check_finite(&scale)?;
        check_finite(&shift)?;
        self.add_node(Operator::Affine { scale, shift }, &[&input], shape)
    }

    /// `input scale + shift`, with scalar constants.
    pub fn add_scalar_affine(
        &mut self,
        input: &Value,
        scale: f32,
        shift: f32,
    ) -> Result<Value, Rejection> {
        let [scale, shift] = [scale, shift].map(|value| Some(arr0(value).into_dyn().into_shared()));
        self.add_affine(input, scale, shift)
    }
}

pub fn check_finite<'a>(values: impl IntoIterator<Item = &'a f32>) -> Result<(), Rejection> {
    require!(are_finite(values), "a weight is not finite");
    Ok(())
}
