//! Places dropout in a graph. Exports in inference mode do not record it.

use std::iter::zip;

use super::{Dropout, Model, NodeId, Operator};
use crate::{error::Error, layer::check_dropout_rate};

/// Which elements of a tensor are dropped together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropoutMask {
    /// Each element is dropped independently.
    Elements,
    /// Each channel is dropped as a whole. The channel axis is inferred from the producing layer.
    Channels,
    /// Each index of this axis is dropped as a whole.
    Axis(usize),
}

impl Model {
    /// Whether any tensor has a dropout rate above zero.
    pub fn has_dropout(&self) -> bool {
        self.nodes.iter().flat_map(|node| &node.dropout).any(|dropout| dropout.rate > 0.0)
    }

    /// Replaces all dropout in a chain of dense layers, and returns the rate on each layer's input.
    ///
    /// A single rate applies after every hidden layer, or to the input if there is no hidden layer.
    /// Otherwise `rates` has one value per layer input.
    ///
    /// In any other graph the positions are ambiguous, so only `&[0.0]`, which removes all dropout,
    /// is accepted. Use [`set_dropout_at`](Self::set_dropout_at) there.
    pub fn set_dropout(&mut self, rates: &[f32]) -> Result<Vec<f32>, Error> {
        rates.iter().try_for_each(|&rate| check_dropout_rate(rate))?;
        let layers = match self.find_dense_layers() {
            Err(_) if rates == [0.0] => Vec::new(),
            layers => layers?,
        };
        let rates = match *rates {
            _ if rates.len() == layers.len() => rates.to_vec(),
            [rate] => (0..layers.len()).map(|index| if index == 0 { 0.0 } else { rate }).collect(),
            _ => {
                return Err(Error::RateCount {
                    rate_count: rates.len(),
                    layer_count: layers.len(),
                });
            }
        };
        self.nodes.iter_mut().for_each(|node| node.dropout = None);
        for (layer, &rate) in zip(layers, &rates).filter(|(_, rate)| **rate > 0.0) {
            let input = self.nodes[layer].inputs[0];
            let mask_shape = self.nodes[input].shape.clone();
            self.nodes[input].dropout = Some(Dropout { rate, mask_shape });
        }
        Ok(rates)
    }

    /// Applies dropout to the tensor `name`, for all of its consumers. If the tensor is the input or
    /// the output of an existing dropout, that dropout is replaced.
    pub fn set_dropout_at(
        &mut self,
        name: &str,
        rate: f32,
        mask: DropoutMask,
    ) -> Result<(), Error> {
        check_dropout_rate(rate)?;
        let id = self.nodes.iter().position(|node| node.name == name && !name.is_empty());
        let id = id.ok_or_else(|| Error::UnknownTensor(name.into()))?;
        let shape = &self.nodes[id].shape;
        let channel_axis = match mask {
            DropoutMask::Elements => None,
            DropoutMask::Axis(axis) if axis < shape.len() => Some(axis),
            DropoutMask::Axis(_) => {
                return Err(Error::ChannelAxis { name: name.into(), shape: shape.clone() });
            }
            DropoutMask::Channels => Some(
                self.infer_channel_axis(id)
                    .ok_or_else(|| Error::UnknownChannelAxis(name.into()))?,
            ),
        };
        let get_mask_size = |(axis, &size)| match channel_axis {
            Some(channel_axis) if channel_axis != axis => 1,
            _ => size,
        };
        let mask_shape = shape.iter().enumerate().map(get_mask_size).collect();
        let dropout_consumer = self.nodes.iter().position(|node| {
            matches!(node.operator, Operator::Reshape)
                && node.inputs == [id]
                && node.shape == *shape
                && node.dropout.is_some()
        });
        let target = dropout_consumer.filter(|_| self.nodes[id].dropout.is_none()).unwrap_or(id);
        self.nodes[target].dropout = Some(Dropout { rate, mask_shape });
        Ok(())
    }

    /// The number of inputs and of outputs of each layer to which
    /// [`set_dropout`](Self::set_dropout) assigns a rate.
    pub fn list_dense_shapes(&self) -> Result<Vec<(usize, usize)>, Error> {
        let get_shape = |id: NodeId| match &self.nodes[id].operator {
            Operator::Linear(linear) => Some(linear.weights.dim()),
            _ => None,
        };
        Ok(self.find_dense_layers()?.into_iter().filter_map(get_shape).collect())
    }

    /// Returns the dense layers, provided that they form one chain with no other kind of layer.
    fn find_dense_layers(&self) -> Result<Vec<NodeId>, Error> {
        let mut layers = Vec::new();
        // For each node, the number of dense layers between the input and its result.
        let mut depths = Vec::<Option<usize>>::new();
        for (id, node) in self.nodes.iter().enumerate() {
            let mut input_depths = node.inputs.iter().filter_map(|&input| depths[input]);
            let mut depth = input_depths.next();
            let is_merge = input_depths.any(|other| Some(other) != depth);
            let is_dense = match node.operator {
                Operator::Input => depth.replace(0).is_none() && id == 0,
                Operator::Linear(_) => {
                    layers.push(id);
                    depth.replace(layers.len()) == Some(layers.len() - 1)
                }
                Operator::Convolution { .. }
                | Operator::MaxPool(_)
                | Operator::AveragePool { .. }
                | Operator::Normalise { .. } => false,
                _ => !is_merge,
            };
            if !is_dense {
                let reason = format!(
                    "{} makes the model more than a chain of dense layers",
                    node.onnx_operator
                );
                return Err(Error::AmbiguousDropout(reason));
            }
            depths.push(depth);
        }
        (!layers.is_empty())
            .ok_or(Error::AmbiguousDropout("the model has no dense layer".into()))?;
        Ok(layers)
    }

    /// Finds the axis of tensor `id` that indexes the channels of the nearest preceding layer.
    fn infer_channel_axis(&self, id: NodeId) -> Option<usize> {
        // Track the first element, and its neighbour along each axis, back to that layer.
        let shape = &self.nodes[id].shape;
        let get_stride = |shape: &[usize], axis: usize| shape[axis + 1..].iter().product::<usize>();
        let axes = Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] > 1));
        let neighbours = axes.iter().map(|&axis| get_stride(shape, axis));
        let elements = [0].into_iter().chain(neighbours).map(|index| self.trace_channel(id, index));
        let channels = elements.collect::<Option<Vec<_>>>()?;
        let mut channel_axes =
            zip(axes, &channels[1..]).filter(|(_, channel)| **channel != channels[0]);
        channel_axes.next().filter(|_| channel_axes.next().is_none()).map(|(axis, _)| axis)
    }

    /// Returns the channel, in the nearest preceding layer, of element `index` of tensor `id`.
    fn trace_channel(&self, mut id: NodeId, mut index: usize) -> Option<usize> {
        loop {
            let node = &self.nodes[id];
            let mut inputs = node.inputs.iter().copied();
            id = match &node.operator {
                Operator::Linear(_) => return Some(index % node.shape.last()?),
                Operator::Convolution { .. }
                | Operator::MaxPool(_)
                | Operator::AveragePool { .. } => {
                    return Some(index / node.shape[2..].iter().product::<usize>() % node.shape[1]);
                }
                Operator::Gather(indices) => {
                    index = indices[index] as usize;
                    inputs.find(|&input| {
                        let remainder = index.checked_sub(self.nodes[input].element_count());
                        index = remainder.unwrap_or(index);
                        remainder.is_none()
                    })?
                }
                _ => inputs.next()?,
            };
        }
    }
}
