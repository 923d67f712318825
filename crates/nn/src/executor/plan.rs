//! The compiled form of a graph: instructions in execution order, and their buffers.

use std::any::Any;

use super::{
    operators::{Dropout, Elementwise, Extent, Operand, Operator},
    rewrites,
};
use crate::kernel::{Function, InstructionSet};

/// The index of the instruction that holds the input row.
pub const INPUT: usize = 0;

#[derive(Debug)]
pub struct Instruction {
    pub operator: Box<dyn Operator>,
    pub operands: Vec<Operand>,
    pub extent: Extent,
    /// The index of the buffer that holds the result, and its Jacobian during a reverse sweep.
    pub buffer: usize,
    /// A copy of `operator`, if that is a dropout.
    pub dropout: Option<Dropout>,
    /// 1 for a mean only, 2 with a variance, and 3 with a shared variance too.
    pub plane_count: usize,
}

impl Instruction {
    pub fn new(operator: impl Operator, operands: Vec<Operand>, extent: Extent) -> Self {
        let dropout = (&operator as &dyn Any).downcast_ref().copied();
        Self { operator: Box::new(operator), operands, extent, buffer: 0, dropout, plane_count: 1 }
    }

    pub fn downcast_operator<T: Operator>(&self) -> Option<&T> {
        (&*self.operator as &dyn Any).downcast_ref()
    }

    pub fn is_rectifier(&self) -> bool {
        let function = self.downcast_operator::<Elementwise>().map(|operator| operator.function);
        matches!(function, Some(Function::Activation(activation)) if activation.is_rectifier())
    }

    /// Whether the result depends on channel dropout.
    pub fn has_shared_variance(&self) -> bool {
        self.plane_count > 2
    }

    /// Whether the result depends on dropout.
    pub fn is_random(&self) -> bool {
        self.plane_count > 1
    }
}

#[derive(Debug)]
pub struct Plan {
    pub instruction_set: InstructionSet,
    pub instructions: Vec<Instruction>,
    /// The output row.
    pub output: Operand,
    pub output_count: usize,
    /// The maximum length of one sample in each buffer.
    pub buffer_lens: Vec<usize>,
}

impl Plan {
    /// Removes the instructions that `output` does not depend on, rewrites the rest, and assigns
    /// their buffers.
    pub fn new(
        instruction_set: InstructionSet,
        instructions: Vec<Instruction>,
        output: Operand,
        output_count: usize,
    ) -> Self {
        let mut plan =
            Self { instruction_set, instructions, output, output_count, buffer_lens: Vec::new() };
        plan.remove_dead_instructions();
        rewrites::trim_convolutions(&mut plan);
        rewrites::move_rectifiers_before_dropout(&mut plan);
        plan.assign_buffers();
        plan.count_planes();
        plan
    }

    pub fn input_count(&self) -> usize {
        self.instructions[INPUT].extent.column_count
    }

    /// The number of values in all buffers, per sample.
    pub fn compute_working_set(&self) -> usize {
        self.buffer_lens.iter().sum()
    }

    fn remove_dead_instructions(&mut self) {
        let mut is_live = vec![false; self.instructions.len()];
        (is_live[INPUT], is_live[self.output.source]) = (true, true);
        for (index, instruction) in self.instructions.iter().enumerate().rev() {
            if is_live[index] {
                instruction.operands.iter().for_each(|operand| is_live[operand.source] = true);
            }
        }
        let (mut new_indices, mut live_count) = (Vec::new(), 0);
        self.instructions.retain_mut(|instruction| {
            let is_live = is_live[new_indices.len()];
            new_indices.push(live_count);
            live_count += usize::from(is_live);
            instruction
                .operands
                .iter_mut()
                .for_each(|operand| operand.source = new_indices[operand.source]);
            is_live
        });
        self.output.source = new_indices[self.output.source];
    }

    /// Reuses a buffer after the last read of its tensor, which keeps the working set in cache. A
    /// Jacobian is live during the same interval in reverse, so the sweep uses the same assignment.
    fn assign_buffers(&mut self) {
        let mut last_reads = vec![None; self.instructions.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction
                .operands
                .iter()
                .for_each(|operand| last_reads[operand.source] = Some(index));
        }
        last_reads[self.output.source] = None;
        let (mut free_buffers, mut assignments) = (Vec::new(), Vec::new());
        for (index, instruction) in self.instructions.iter_mut().enumerate() {
            let buffer = free_buffers.pop().unwrap_or(self.buffer_lens.len());
            self.buffer_lens.resize(self.buffer_lens.len().max(buffer + 1), 0);
            self.buffer_lens[buffer] = self.buffer_lens[buffer].max(instruction.extent.len());
            instruction.buffer = buffer;
            assignments.push(buffer);
            for operand in &mut instruction.operands {
                operand.buffer = assignments[operand.source];
                if last_reads[operand.source].take_if(|last_read| *last_read == index).is_some() {
                    free_buffers.push(operand.buffer);
                }
            }
        }
        self.output.buffer = assignments[self.output.source];
    }

    fn count_planes(&mut self) {
        for index in 0..self.instructions.len() {
            let Instruction { operands, dropout, .. } = &self.instructions[index];
            let own_count = dropout.map_or(1, |dropout| 2 + usize::from(dropout.drops_columns));
            let input_counts =
                operands.iter().map(|operand| self.instructions[operand.source].plane_count);
            self.instructions[index].plane_count = input_counts.fold(own_count, usize::max);
        }
    }
}
