//! The reverse sweep: backpropagation through the recorded slopes, for all outputs at once.
//!
//! An output's variance is the sum of `J^2 noise` over all noises, where `J` is its Jacobian. The
//! Jacobians of a tensor's consumers are added before squaring, which captures correlations.

use std::mem;

use super::{
    forward::Workspace,
    operators::{Adjoint, Operand},
    plan::{Instruction, Plan},
    reliability::{NoiseSource, VarianceComponents},
};
use crate::kernel::{
    PaddedMatrix, rows,
    sparse::{Run, add_runs},
};

#[derive(Debug)]
pub struct Sweep {
    /// For each dropout instruction, one row per output: the first-order change in that output per
    /// unit change in each mask entry.
    pub mask_effects: Vec<PaddedMatrix>,
    has_jacobian: Vec<bool>,
    noise_sources: Vec<NoiseSource>,
    pub components: VarianceComponents,
}

impl Sweep {
    pub fn new(plan: &Plan, noise_sources: Vec<NoiseSource>) -> Self {
        Self {
            mask_effects: vec![PaddedMatrix::default(); plan.instructions.len()],
            has_jacobian: vec![false; plan.instructions.len()],
            noise_sources,
            components: std::array::from_fn(|_| vec![0.0; plan.output_count]),
        }
    }

    /// Writes the output `variances`, from the traces that moment propagation left in `workspace`.
    pub fn compute_variances(
        &mut self,
        plan: &Plan,
        workspace: &mut Workspace,
        variances: &mut [f32],
    ) {
        let Workspace { buffers, scratch, zeros, traces } = workspace;
        let mut components = mem::take(&mut self.components);
        components.iter_mut().for_each(|component| component.fill(0.0));
        self.has_jacobian.fill(false);
        self.seed_jacobian(plan, &mut buffers[plan.output.buffer]);
        let instructions = plan.instructions.iter().enumerate().rev();
        for (index, instruction) in instructions.filter(|(_, instruction)| instruction.is_random())
        {
            let jacobian = mem::take(&mut buffers[instruction.buffer]);
            let adjoint = Adjoint {
                instruction_set: plan.instruction_set,
                linearisation: &traces[index].linearisation,
                jacobian: &jacobian,
                zeros,
            };
            let component = &mut components[self.noise_sources[index] as usize];
            add_noise(instruction, &adjoint, scratch, component);
            if instruction.dropout.is_some() {
                self.add_mask_noise(
                    index,
                    instruction,
                    &adjoint,
                    traces[index].mean.row(0),
                    component,
                );
            }
            for (input, operand) in instruction.operands.iter().enumerate() {
                let source = &plan.instructions[operand.source];
                if source.is_random() {
                    let write = |output: &mut [f32]| {
                        instruction.operator.backpropagate(&adjoint, input, output)
                    };
                    self.accumulate_jacobian(
                        plan,
                        operand,
                        &mut buffers[operand.buffer],
                        scratch,
                        write,
                    );
                }
            }
            buffers[instruction.buffer] = jacobian;
        }
        for (output, variance) in variances.iter_mut().enumerate() {
            *variance = components.iter().map(|component| component[output]).sum();
        }
        self.components = components;
    }

    fn seed_jacobian(&mut self, plan: &Plan, jacobian: &mut PaddedMatrix) {
        let Operand { source, offset, .. } = plan.output;
        jacobian.reshape(plan.output_count, plan.instructions[source].extent.len());
        jacobian.values_mut().fill(0.0);
        (0..plan.output_count).for_each(|output| jacobian.row_mut(output)[offset + output] = 1.0);
        self.has_jacobian[source] = true;
    }

    /// Adds what `write` produces to the range of `jacobian` that `operand` covers.
    fn accumulate_jacobian(
        &mut self,
        plan: &Plan,
        operand: &Operand,
        jacobian: &mut PaddedMatrix,
        scratch: &mut PaddedMatrix,
        write: impl FnOnce(&mut [f32]),
    ) {
        let len = plan.instructions[operand.source].extent.len();
        if !mem::replace(&mut self.has_jacobian[operand.source], true) {
            jacobian.reshape(plan.output_count, len);
            if operand.len == len {
                return write(jacobian.values_mut());
            }
            jacobian.values_mut().fill(0.0);
        }
        scratch.reshape(plan.output_count, operand.len);
        write(scratch.values_mut());
        let run = Run { source: 0, destination: operand.offset as u32, len: operand.len as u32 };
        add_runs(plan.instruction_set, &[run], (&*scratch).into(), jacobian.values_mut(), len);
    }

    /// Adds the variance that the mask of a dropout `instruction` causes through its input's `mean`.
    fn add_mask_noise(
        &mut self,
        index: usize,
        instruction: &Instruction,
        adjoint: &Adjoint,
        mean: &[f32],
        variances: &mut [f32],
    ) {
        let Some(dropout) = instruction.dropout else { return };
        let effects = &mut self.mask_effects[index];
        let Adjoint { instruction_set, jacobian, .. } = *adjoint;
        if dropout.drops_columns {
            rows::sum_column_products(instruction_set, jacobian, mean, dropout.mask_len(), effects);
        } else {
            rows::scale(instruction_set, jacobian, mean, effects);
        }
        add_squared_norms(adjoint, effects, dropout.odds, variances);
    }
}

/// Adds the variance that the recorded noise of `instruction` causes.
fn add_noise(
    instruction: &Instruction,
    adjoint: &Adjoint,
    scratch: &mut PaddedMatrix,
    variances: &mut [f32],
) {
    let Adjoint { instruction_set, jacobian, linearisation, .. } = *adjoint;
    let mut noises = linearisation.noise.iter_rows();
    if let Some(noise) = noises.next() {
        rows::add_squares(instruction_set, jacobian, noise, variances);
    }
    if let Some(shared_sd) = noises.next() {
        let column_count = instruction.extent.stride;
        rows::sum_column_products(instruction_set, jacobian, shared_sd, column_count, scratch);
        add_squared_norms(adjoint, scratch, 1.0, variances);
    }
    instruction.operator.add_structured_noise(adjoint, variances);
}

fn add_squared_norms(adjoint: &Adjoint, matrix: &PaddedMatrix, factor: f32, totals: &mut [f32]) {
    for (row, total) in matrix.iter_rows().zip(totals) {
        *total += factor * rows::dot(adjoint.instruction_set, row, row);
    }
}
