//! The two forward passes over a plan: on samples, and on moments.

use std::{iter, mem};

use super::{
    operators::{Dropout, Inputs, MomentOutputs},
    plan::{INPUT, Instruction, Plan},
};
use crate::kernel::{Batch, Linearisation, PaddedMatrix};

/// The dropout masks of a batch of forward passes.
pub trait Masks {
    /// The number of samples that differ once the dropout at `instruction` has been applied.
    fn get_sample_count(&self, instruction: usize) -> usize;

    /// Applies the masks of the `dropout` at `instruction` to its `samples`, in place.
    fn apply(
        &mut self,
        instruction: usize,
        dropout: &Dropout,
        samples: &mut PaddedMatrix,
        scratch: &mut PaddedMatrix,
    );
}

/// What moment propagation records about one instruction, for the reverse sweep.
#[derive(Debug, Default)]
pub struct Trace {
    pub linearisation: Linearisation,
    /// The mean of the result. Recorded for dropout only.
    pub mean: PaddedMatrix,
}

/// The working memory of a plan.
#[derive(Debug)]
pub struct Workspace {
    pub buffers: Vec<PaddedMatrix>,
    pub scratch: PaddedMatrix,
    pub zeros: Vec<f32>,
    /// One per instruction.
    pub traces: Vec<Trace>,
}

impl Workspace {
    pub fn new(plan: &Plan) -> Self {
        Self {
            buffers: vec![PaddedMatrix::default(); plan.buffer_lens.len()],
            scratch: PaddedMatrix::default(),
            zeros: vec![0.0; plan.buffer_lens.iter().copied().fold(0, usize::max)],
            traces: iter::repeat_with(Trace::default).take(plan.instructions.len()).collect(),
        }
    }

    /// Runs one pass per sample of `masks`, and returns the output rows. Instructions before the
    /// first mask that distinguishes a sample run once for all samples.
    pub fn evaluate<'a>(
        &'a mut self,
        plan: &'a Plan,
        input: &[f32],
        masks: &mut impl Masks,
    ) -> Batch<'a> {
        self.load_input(plan, input);
        for (index, instruction) in plan.instructions.iter().enumerate().skip(INPUT + 1) {
            let own_count =
                if instruction.dropout.is_some() { masks.get_sample_count(index) } else { 1 };
            let input_counts =
                instruction.operands.iter().map(|operand| self.buffers[operand.buffer].row_count());
            let sample_count = input_counts.fold(own_count, usize::max);
            let mut output = self.take_buffer(instruction, sample_count);
            instruction.operator.evaluate(&self.get_inputs(plan, instruction), output.values_mut());
            if let Some(dropout) = &instruction.dropout {
                masks.apply(index, dropout, &mut output, &mut self.scratch);
            }
            self.buffers[instruction.buffer] = output;
        }
        self.get_output(plan).samples(0)
    }

    /// Propagates moments and records the traces. Returns the output's mean and variance.
    pub fn propagate<'a>(&'a mut self, plan: &'a Plan, input: &[f32]) -> [&'a [f32]; 2] {
        self.load_input(plan, input);
        for (index, instruction) in plan.instructions.iter().enumerate().skip(INPUT + 1) {
            let mut output = self.take_buffer(instruction, instruction.plane_count);
            let Self { buffers, zeros, scratch, traces } = self;
            let (instruction_set, operands) = (plan.instruction_set, &instruction.operands);
            let inputs = Inputs { instruction_set, buffers, operands, zeros };
            let len = instruction.extent.len();
            let (mean, variances) = output.values_mut().split_at_mut(len);
            if let Some((variance, shared)) = variances.split_at_mut_checked(len) {
                let shared = (!shared.is_empty()).then_some(shared);
                let Trace { linearisation, mean: recorded_mean } = &mut traces[index];
                let outputs = MomentOutputs { mean, variance, shared, linearisation, scratch };
                instruction.operator.propagate(&inputs, outputs);
                if instruction.dropout.is_some() {
                    recorded_mean.assign_rows(iter::once(output.row(0)), len);
                }
            } else {
                instruction.operator.evaluate(&inputs, mean);
            }
            buffers[instruction.buffer] = output;
        }
        let [mean, variance, _] = self.get_output(plan).moments(0);
        [&mean[..plan.output_count], &variance[..plan.output_count]]
    }

    fn load_input(&mut self, plan: &Plan, input: &[f32]) {
        let Instruction { buffer, extent, .. } = plan.instructions[INPUT];
        self.buffers[buffer].assign_rows(iter::once(input), extent.stride);
    }

    /// Moves the result buffer of `instruction` out, so that the others can be borrowed.
    #[inline]
    fn take_buffer(&mut self, instruction: &Instruction, row_count: usize) -> PaddedMatrix {
        let mut buffer = mem::take(&mut self.buffers[instruction.buffer]);
        buffer.reshape(row_count, instruction.extent.len());
        buffer
    }

    #[inline]
    fn get_inputs<'a>(&'a self, plan: &Plan, instruction: &'a Instruction) -> Inputs<'a> {
        let Self { buffers, zeros, .. } = self;
        Inputs {
            instruction_set: plan.instruction_set,
            buffers,
            operands: &instruction.operands,
            zeros,
        }
    }

    fn get_output<'a>(&'a self, plan: &'a Plan) -> Inputs<'a> {
        let (Self { buffers, zeros, .. }, operands) = (self, std::slice::from_ref(&plan.output));
        Inputs { instruction_set: plan.instruction_set, buffers, operands, zeros }
    }
}
