//! Imports `RNN`, `GRU` and `LSTM` by unrolling them into dense layers and elementwise operators.
//!
//! The reverse sweep through the unrolled graph is backpropagation through time.

use std::{ops::Range, sync::Arc};

use ndarray::{ArcArray2, Array1, Axis, Ix2, s};

use super::{
    arithmetic::{add, apply_function, multiply},
    builder::{GraphBuilder, Value},
    call::Call,
    layers::{apply_linear, build_linear},
};
use crate::{
    activation::Activation,
    graph::{Linear, Operator},
    kernel::Function,
    onnx::error::{Rejection, reject, require},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum CellKind {
    Rnn,
    Gru { is_linear_before_reset: bool },
    Lstm,
}

impl CellKind {
    fn gate_count(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm => 4,
        }
    }

    fn default_activations(self) -> &'static [Activation] {
        match self {
            Self::Rnn => &[Activation::Tanh],
            Self::Gru { .. } => &[Activation::Sigmoid, Activation::Tanh],
            Self::Lstm => &[Activation::Sigmoid, Activation::Tanh, Activation::Tanh],
        }
    }
}

/// The hidden state and, for an LSTM, the cell state. Each has the shape `[1, batch, hidden]`.
#[derive(Clone)]
struct State {
    hidden: Value,
    cell: Value,
}

/// The parameters of one direction. The gate orders are `zrh` for a GRU and `iofc` for an LSTM.
struct Cell {
    kind: CellKind,
    hidden_size: usize,
    activations: Vec<Activation>,
    input_projection: Arc<Linear>,
    /// One projection, except in a GRU: for its two gates, and for its candidate state.
    state_projections: Vec<Arc<Linear>>,
}

impl Cell {
    fn new(
        builder: &mut GraphBuilder,
        call: &Call,
        kind: CellKind,
        direction: usize,
        activations: Vec<Activation>,
    ) -> Result<Self, Rejection> {
        let get_matrix = |index| -> Result<ArcArray2<f32>, Rejection> {
            let weights = call.get_constant(index)?.clone().index_axis_move(Axis(0), direction);
            Ok(weights.into_dimensionality::<Ix2>()?.reversed_axes())
        };
        let (input_weights, state_weights) = (get_matrix(1)?, get_matrix(2)?);
        let (hidden_size, width) = state_weights.dim();
        let biases = match call.find_constant(3)? {
            Some(biases) => biases.index_axis(Axis(0), direction).iter().copied().collect(),
            None => Array1::zeros(2 * width),
        };
        let boundaries = match kind {
            CellKind::Gru { .. } => vec![0, 2 * hidden_size, width],
            CellKind::Rnn | CellKind::Lstm => vec![0, width],
        };
        let input_projection =
            build_linear(builder, input_weights, biases.slice(s![..width]).to_owned())?;
        let build_projection = |&[start, end]: &[usize; 2]| {
            let weights = state_weights.clone().slice_move(s![.., start..end]);
            build_linear(builder, weights, biases.slice(s![width + start..width + end]).to_owned())
        };
        let state_projections =
            boundaries.array_windows().map(build_projection).collect::<Result<_, _>>()?;
        Ok(Self { kind, hidden_size, activations, input_projection, state_projections })
    }

    /// Computes the next state from the `projected` input of one time step.
    fn unroll_step(
        &self,
        builder: &mut GraphBuilder,
        projected: &Value,
        state: &State,
    ) -> Result<State, Rejection> {
        let select = |builder: &mut GraphBuilder, value: &Value, gates: Range<usize>| {
            builder.slice(value, 2, gates.start * self.hidden_size, gates.len() * self.hidden_size)
        };
        let activate = |builder: &mut GraphBuilder, value: &Value, index: usize| {
            apply_function(builder, value, Function::Activation(self.activations[index]))
        };
        let recurrence = apply_linear(builder, &state.hidden, &self.state_projections[0])?;
        let CellKind::Gru { is_linear_before_reset } = self.kind else {
            let sums = add(builder, [projected, &recurrence])?;
            if self.kind == CellKind::Rnn {
                return Ok(State {
                    hidden: activate(builder, &sums, 0)?,
                    cell: state.cell.clone(),
                });
            }
            let (gates, candidate) = (select(builder, &sums, 0..3)?, select(builder, &sums, 3..4)?);
            let (gates, candidate) =
                (activate(builder, &gates, 0)?, activate(builder, &candidate, 1)?);
            let [input, output, forget] =
                [0, 1, 2].map(|gate| select(builder, &gates, gate..gate + 1));
            let retained = multiply(builder, [&forget?, &state.cell])?;
            let written = multiply(builder, [&input?, &candidate])?;
            let cell = add(builder, [&retained, &written])?;
            let activated_cell = activate(builder, &cell, 2)?;
            return Ok(State { hidden: multiply(builder, [&output?, &activated_cell])?, cell });
        };
        let (gates, candidate) =
            (select(builder, projected, 0..2)?, select(builder, projected, 2..3)?);
        let gates = add(builder, [&gates, &recurrence])?;
        let gates = activate(builder, &gates, 0)?;
        let (update, reset) = (select(builder, &gates, 0..1)?, select(builder, &gates, 1..2)?);
        let recurrence = if is_linear_before_reset {
            let recurrence = apply_linear(builder, &state.hidden, &self.state_projections[1])?;
            multiply(builder, [&reset, &recurrence])?
        } else {
            let reset_state = multiply(builder, [&reset, &state.hidden])?;
            apply_linear(builder, &reset_state, &self.state_projections[1])?
        };
        let candidate = add(builder, [&candidate, &recurrence])?;
        let candidate = activate(builder, &candidate, 1)?;
        let hidden = builder
            .add_elementwise(Operator::Interpolate, &[&update, &state.hidden, &candidate])?;
        Ok(State { hidden, cell: state.cell.clone() })
    }
}

/// Returns the outputs `Y`, `Y_h` and `Y_c`.
pub fn import_recurrent(builder: &mut GraphBuilder, call: &Call) -> Result<Vec<Value>, Rejection> {
    let kind = match &*call.node.operator {
        "RNN" => CellKind::Rnn,
        "GRU" => CellKind::Gru { is_linear_before_reset: call.has_flag("linear_before_reset") },
        _ => CellKind::Lstm,
    };
    let reversals: &[bool] = match call.find_string("direction")?.unwrap_or("forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => reject!("direction `{other}` is not supported"),
    };
    // With `layout = 1`, the batch is the first axis of every input and output.
    let is_batch_first = call.has_flag("layout");
    let swap_batch_axis = |builder: &mut GraphBuilder, value: &Value| {
        let shape = builder.get_shape(value);
        require!(shape.len() == 3, "an input has shape {shape:?}; expected 3 axes");
        builder.transpose(value, if is_batch_first { &[1, 0, 2] } else { &[0, 1, 2] })
    };
    let input = swap_batch_axis(builder, call.get_input(0)?)?;
    let input_shape = builder.get_shape(&input);
    let hidden_size = check_parameters(call, kind, reversals.len(), &input_shape)?;
    let (step_count, state_shape) =
        (input_shape[0], [reversals.len(), input_shape[1], hidden_size]);
    let [initial_hidden, initial_cell] = [5, 6].map(|index| match call.find_input(index) {
        Some(state) => swap_batch_axis(builder, state)
            .and_then(|state| builder.broadcast(&state, &state_shape)),
        None => builder.broadcast(&Value::from_scalar(0.0), &state_shape),
    });
    let (initial_hidden, initial_cell) = (initial_hidden?, initial_cell?);
    let activations = parse_activations(call, kind, reversals.len())?;

    let (mut sequences, mut final_states) = (Vec::new(), Vec::new());
    for (direction, activations) in activations.chunks(kind.default_activations().len()).enumerate()
    {
        let cell = Cell::new(builder, call, kind, direction, activations.to_vec())?;
        let projected = apply_linear(builder, &input, &cell.input_projection)?;
        let mut state = State {
            hidden: builder.slice(&initial_hidden, 0, direction, 1)?,
            cell: builder.slice(&initial_cell, 0, direction, 1)?,
        };
        let mut hidden_states = Vec::new();
        for step in 0..step_count {
            let time = if reversals[direction] { step_count - 1 - step } else { step };
            let step_input = builder.slice(&projected, 0, time, 1)?;
            state = cell.unroll_step(builder, &step_input, &state)?;
            hidden_states.push(state.hidden.clone());
        }
        if reversals[direction] {
            hidden_states.reverse();
        }
        let sequence = builder.concatenate(&Vec::from_iter(&hidden_states), 0)?;
        sequences
            .push(builder.reshape(&sequence, vec![step_count, 1, input_shape[1], hidden_size])?);
        final_states.push(state);
    }

    let sequence = builder.concatenate(&Vec::from_iter(&sequences), 1)?;
    let mut outputs = vec![
        builder.transpose(&sequence, if is_batch_first { &[2, 0, 1, 3] } else { &[0, 1, 2, 3] })?,
    ];
    let hidden_states = Vec::from_iter(final_states.iter().map(|state| &state.hidden));
    for states in [hidden_states, final_states.iter().map(|state| &state.cell).collect()] {
        let states = builder.concatenate(&states, 0)?;
        outputs.push(swap_batch_axis(builder, &states)?);
    }
    Ok(outputs)
}

/// Checks the shapes of the weights and the unsupported options. Returns the hidden size.
fn check_parameters(
    call: &Call,
    kind: CellKind,
    direction_count: usize,
    input_shape: &[usize],
) -> Result<usize, Rejection> {
    require!(!call.has_flag("input_forget"), "`input_forget` is not supported");
    require!(call.find_input(7).is_none(), "peephole weights are not supported");
    require!(!input_shape.contains(&0), "the input has the empty shape {input_shape:?}");
    let has_full_lengths =
        call.find_constant(4)?.into_iter().flatten().all(|&len| len == input_shape[0] as f32);
    require!(has_full_lengths, "every sequence length must be {}", input_shape[0]);
    let hidden_size = call.get_constant(2)?.shape().last().copied().unwrap_or(0);
    let width = kind.gate_count() * hidden_size;
    let expected_shapes = [
        &[direction_count, width, input_shape[2]][..],
        &[direction_count, width, hidden_size],
        &[direction_count, 2 * width],
    ];
    for (index, expected) in (1..).zip(expected_shapes) {
        let shape = call.find_constant(index)?.map_or(expected, |values| values.shape());
        require!(shape == expected, "input {index} has shape {shape:?}; expected {expected:?}");
    }
    Ok(hidden_size)
}

/// Returns the activations of all directions, concatenated.
fn parse_activations(
    call: &Call,
    kind: CellKind,
    direction_count: usize,
) -> Result<Vec<Activation>, Rejection> {
    let defaults = kind.default_activations().repeat(direction_count);
    let Some(attribute) = call.find_attribute("activations") else { return Ok(defaults) };
    let count = attribute.strings.len();
    require!(
        count == defaults.len(),
        "`activations` has {count} values; expected {}",
        defaults.len()
    );
    let parse_activation = |name: &[u8]| match &*str::from_utf8(name)?.to_lowercase() {
        "sigmoid" => Ok(Activation::Sigmoid),
        "tanh" => Ok(Activation::Tanh),
        "relu" => Ok(Activation::Relu),
        other => reject!("activation `{other}` is not supported; expected Sigmoid, Tanh or Relu"),
    };
    attribute.strings.iter().map(|name| parse_activation(name)).collect()
}
