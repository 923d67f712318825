//! Rewrites of a plan that preserve the distribution of its outputs. They need to know every reader
//! of a result, so they follow lowering and the removal of dead instructions.

use std::mem;

use super::{
    operators::{Convolution, Extent, Operand},
    plan::Plan,
};

/// Trims each convolution to the range of rows that is read. PyTorch expresses a causal convolution
/// as a symmetrically padded one and a slice.
pub fn trim_convolutions(plan: &mut Plan) {
    let mut read_ranges = vec![(usize::MAX, 0); plan.instructions.len()];
    for &mut Operand { source, offset, len, .. } in iter_operands(plan) {
        let (start, end) = &mut read_ranges[source];
        (*start, *end) = (offset.min(*start), (offset + len).max(*end));
    }
    let mut removed_lens = vec![0; plan.instructions.len()];
    for (index, instruction) in plan.instructions.iter_mut().enumerate() {
        let Some(convolution) = instruction.downcast_operator::<Convolution>() else { continue };
        let ((start, end), stride) = (read_ranges[index], instruction.extent.stride);
        let rows = start / stride..end.div_ceil(stride);
        let extent = Extent { row_count: rows.len(), ..instruction.extent };
        if extent != instruction.extent {
            removed_lens[index] = rows.start * stride;
            instruction.operator = Box::new(convolution.select_rows(rows, extent));
            instruction.extent = extent;
        }
    }
    iter_operands(plan).for_each(|operand| operand.offset -= removed_lens[operand.source]);
}

/// Exchanges each dropout with a rectifier that is its only reader. The two commute, and the
/// rectifier's moments assume a Gaussian input, which a masked value is not.
pub fn move_rectifiers_before_dropout(plan: &mut Plan) {
    let mut reader_counts = vec![0; plan.instructions.len()];
    iter_operands(plan).for_each(|operand| reader_counts[operand.source] += 1);
    for index in 0..plan.instructions.len() {
        let (earlier, [reader, ..]) = plan.instructions.split_at_mut(index) else { continue };
        let [Operand { source, .. }] = reader.operands[..] else { continue };
        let producer = &mut earlier[source];
        if reader.is_rectifier()
            && producer.dropout.is_some()
            && producer.extent == reader.extent
            && reader_counts[source] == 1
        {
            mem::swap(&mut producer.operator, &mut reader.operator);
            mem::swap(&mut producer.dropout, &mut reader.dropout);
        }
    }
}

/// The operands of all instructions, and the output.
fn iter_operands(plan: &mut Plan) -> impl Iterator<Item = &mut Operand> {
    let operands = plan.instructions.iter_mut().flat_map(|instruction| &mut instruction.operands);
    operands.chain([&mut plan.output])
}
