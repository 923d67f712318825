//! Lowers a graph on row-major tensors to instructions on padded matrices.

mod activation_fusion;
mod layers;
mod layout;

use std::{collections::HashSet, iter::zip, sync::Arc};

use ndarray::Array1;

use self::{
    activation_fusion::ActivationMatcher,
    layers::{FilterCache, WindowOperands},
    layout::{Emitter, Layout, View},
};
use super::{
    operators::{self, Convolution, Extent, Operand},
    plan::Plan,
};
use crate::{
    activation::Activation,
    graph::{Dropout, Model, Node, Operator, Tensor},
    kernel::{Function, InstructionSet},
    limits::{LimitError, Quota},
};

pub fn lower_model(model: &Model, instruction_set: InstructionSet) -> Result<Plan, LimitError> {
    let mut emitter = Emitter::new(instruction_set);
    let input_count = model.iter_inputs().map(Node::element_count).sum();
    let layout = emitter.build_layout(&[input_count], |_| true)?;
    let input = emitter.emit(operators::Constant(Vec::new()), Vec::new(), layout.extent)?;
    let mut lowering = Lowering {
        model,
        emitter,
        views: Vec::new(),
        input: layout.to_view(input),
        used_input_count: 0,
        filters: FilterCache::new(),
        matcher: ActivationMatcher::new(instruction_set),
    };
    for node in &model.nodes {
        let view = lowering.lower_node(node)?;
        let view = match &node.dropout {
            Some(dropout) if dropout.rate > 0.0 => {
                lowering.lower_dropout(&view, &node.shape, dropout)?
            }
            _ => view,
        };
        lowering.views.push(view);
    }
    let Lowering { mut emitter, views, .. } = lowering;
    let output_count =
        model.outputs.iter().fold(0usize, |count, &id| count.saturating_add(views[id].len()));
    let layout = emitter.build_layout(&[output_count], |_| true)?;
    let view = Vec::from_iter(model.outputs.iter().flat_map(|&id| views[id].iter().copied()));
    let output = emitter.materialise(&view, &layout)?;
    let plan = Plan::new(instruction_set, emitter.instructions, output, output_count);
    check_packed_weights(&plan)?;
    Ok(plan)
}

/// Counts the weights that will be packed, including those of filters that folding duplicated.
fn check_packed_weights(plan: &Plan) -> Result<(), LimitError> {
    let (mut quota, mut filters) = (Quota::for_weights(), HashSet::new());
    let mut convolutions = plan
        .instructions
        .iter()
        .filter_map(|instruction| instruction.downcast_operator::<Convolution>());
    convolutions.try_for_each(|convolution| {
        match filters.insert(Arc::as_ptr(convolution.filter())) {
            true => quota.reserve(&[convolution.weight_count()]),
            false => Ok(()),
        }
    })
}

struct Lowering<'a> {
    model: &'a Model,
    emitter: Emitter,
    /// The view of each node lowered so far.
    views: Vec<View>,
    /// The whole input row, of which each input node takes the next part.
    input: View,
    used_input_count: usize,
    filters: FilterCache,
    matcher: ActivationMatcher,
}

impl Lowering<'_> {
    fn lower_node(&mut self, node: &Node) -> Result<View, LimitError> {
        if let Some((function, root)) = self.matcher.match_node(node) {
            return self.lower_function(node, function, &self.views[root].clone());
        }
        let Self { model, emitter, views, .. } = self;
        let inputs = Vec::from_iter(node.inputs.iter().map(|&id| &views[id]));
        let shape = &node.shape[..];
        let get_window_operands = |emitter: &mut Emitter| {
            WindowOperands::new(emitter, inputs[0], [&model.nodes[node.inputs[0]].shape, shape])
        };
        let build_row_layout =
            |emitter: &Emitter| emitter.build_layout(shape, |axis| axis + 1 == shape.len());
        match &node.operator {
            Operator::Input => {
                let start = self.used_input_count;
                self.used_input_count += node.element_count();
                Ok(self.input[start..self.used_input_count].into())
            }
            Operator::Constant(values) => {
                let layout = emitter.build_layout(shape, |_| true)?;
                emit_operator(emitter, operators::Constant(layout.arrange(values)), &[], &layout)
            }
            Operator::Reshape | Operator::Function(Function::Activation(Activation::Identity)) => {
                Ok(inputs[0].clone())
            }
            Operator::Gather(indices) => Ok(gather_addresses(&inputs, indices)),
            Operator::Linear(linear) => {
                layers::lower_linear(emitter, &mut self.filters, linear, inputs[0])
            }
            Operator::Convolution { weights, bias, window } => {
                let operands = get_window_operands(emitter)?;
                layers::lower_convolution(emitter, weights, bias, window, operands)
            }
            Operator::MaxPool(window) => {
                let operands = get_window_operands(emitter)?;
                layers::lower_max_pool(emitter, window, operands)
            }
            Operator::AveragePool { window, divisors } => {
                let operands = get_window_operands(emitter)?;
                layers::lower_average_pool(emitter, window, divisors, &operands)
            }
            Operator::Affine { scale, shift } => {
                lower_affine(emitter, inputs[0], shape, [scale, shift])
            }
            &Operator::Function(function) => {
                let input = inputs[0].clone();
                self.lower_function(node, function, &input)
            }
            Operator::Add => emit_elementwise(emitter, operators::Add, &inputs, shape),
            Operator::Multiply => {
                let has_common_source = self.matcher.has_common_root(node);
                emit_elementwise(emitter, operators::Multiply { has_common_source }, &inputs, shape)
            }
            Operator::Interpolate => {
                emit_elementwise(emitter, operators::Interpolate, &inputs, shape)
            }
            &Operator::Normalise { epsilon } => {
                let layout = build_row_layout(emitter)?;
                emit_operator(
                    emitter,
                    operators::Normalise::new(layout.extent, epsilon),
                    &inputs,
                    &layout,
                )
            }
            &Operator::Softmax(transform) => {
                let layout = build_row_layout(emitter)?;
                emit_operator(
                    emitter,
                    operators::Softmax { extent: layout.extent, transform },
                    &inputs,
                    &layout,
                )
            }
        }
    }

    fn lower_function(
        &mut self,
        node: &Node,
        function: Function,
        input: &View,
    ) -> Result<View, LimitError> {
        let layout = self.emitter.choose_layout(&[input], &node.shape)?;
        let operator = operators::Elementwise {
            function,
            extent: layout.extent,
            onnx_operator: node.onnx_operator,
        };
        emit_operator(&mut self.emitter, operator, &[input], &layout)
    }

    fn lower_dropout(
        &mut self,
        input: &View,
        shape: &[usize],
        dropout: &Dropout,
    ) -> Result<View, LimitError> {
        let drops_columns = dropout.mask_shape.iter().product::<usize>() < input.len();
        let layout = match drops_columns {
            true => self.emitter.build_layout(shape, |axis| dropout.mask_shape[axis] > 1)?,
            false => self.emitter.choose_layout(&[input], shape)?,
        };
        let odds = dropout.rate / (1.0 - dropout.rate);
        let operator = operators::Dropout { odds, extent: layout.extent, drops_columns };
        emit_operator(&mut self.emitter, operator, &[input], &layout)
    }
}

/// Selects `indices` from the concatenation of `inputs`.
fn gather_addresses(inputs: &[&View], indices: &[u32]) -> View {
    let starts = Vec::from_iter(
        inputs.iter().scan(0, |end, view| Some(std::mem::replace(end, *end + view.len()))),
    );
    let get_address = |&index: &u32| {
        let input = starts.partition_point(|&start| start <= index as usize) - 1;
        inputs[input][index as usize - starts[input]]
    };
    indices.iter().map(get_address).collect()
}

/// Emits `operator` with all `inputs` and the result in `layout`.
fn emit_operator(
    emitter: &mut Emitter,
    operator: impl operators::Operator,
    inputs: &[&View],
    layout: &Layout,
) -> Result<View, LimitError> {
    let operands = inputs.iter().map(|view| emitter.materialise(view, layout));
    let operands = operands.collect::<Result<Vec<Operand>, _>>()?;
    Ok(layout.to_view(emitter.emit(operator, operands, layout.extent)?))
}

fn emit_elementwise(
    emitter: &mut Emitter,
    operator: impl operators::Operator,
    inputs: &[&View],
    shape: &[usize],
) -> Result<View, LimitError> {
    let layout = emitter.choose_layout(inputs, shape)?;
    emit_operator(emitter, operator, inputs, &layout)
}

/// Folds per-channel `constants` (scale and shift) into a preceding convolution, if there is one.
fn lower_affine(
    emitter: &mut Emitter,
    input: &View,
    shape: &[usize],
    constants: [&Tensor; 2],
) -> Result<View, LimitError> {
    let layout = emitter.choose_layout(&[input], shape)?;
    let operand = emitter.materialise(input, &layout)?;
    let [scale, shift] = constants.map(|values| {
        layout
            .arrange(values.broadcast(shape).expect("the constants broadcast to the node's shape"))
    });
    let Extent { column_count, stride, .. } = layout.extent;
    let is_per_channel = |values: &[f32]| zip(values, &values[stride..]).all(|(a, b)| a == b);
    let convolution = emitter.get_producer::<Convolution>(operand, layout.extent);
    let result = match convolution.filter(|_| is_per_channel(&scale) && is_per_channel(&shift)) {
        Some(convolution) => {
            let [scale, shift] =
                [scale, shift].map(|values| Array1::from(values[..column_count].to_vec()));
            let folded = convolution.fold_affine(&scale, &shift);
            let operands = emitter.instructions[operand.source].operands.clone();
            emitter.emit(folded, operands, layout.extent)?
        }
        None => emitter.emit(operators::Affine::new(scale, shift), vec![operand], layout.extent)?,
    };
    Ok(layout.to_view(result))
}
