//! Maps logical tensors to stored values.
//!
//! A tensor is a [`View`]: the address of each element. Reshaping, transposing, slicing and
//! concatenating only rearrange addresses. Values are copied when an operator needs a [`Layout`]
//! that the stored values do not have.

use std::{collections::HashMap, rc::Rc};

use crate::{
    executor::{
        operators::{Extent, Gather, Operand, Operator},
        plan::Instruction,
    },
    kernel::{InstructionSet, sparse::Run},
    limits::{GraphQuotas, LimitError},
};

/// The location of one element: an instruction, and an offset in its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub source: u32,
    pub offset: u32,
}

/// The address of each element of a tensor, in row-major order.
pub type View = Rc<[Address]>;

/// A matrix, and the offset in it of each element of a tensor, in row-major order.
#[derive(Clone, Debug)]
pub struct Layout {
    pub extent: Extent,
    pub offsets: Vec<u32>,
}

impl Layout {
    /// Arranges the tensor's `values` in this layout, with zeros as padding.
    pub fn arrange<'a>(&self, values: impl IntoIterator<Item = &'a f32>) -> Vec<f32> {
        let mut stored = vec![0.0; self.extent.len()];
        for (&offset, &value) in self.offsets.iter().zip(values) {
            stored[offset as usize] = value;
        }
        stored
    }

    /// The view of a tensor that `operand` holds in this layout.
    pub fn to_view(&self, operand: Operand) -> View {
        let (source, start) = (operand.source as u32, operand.offset as u32);
        self.offsets.iter().map(|offset| Address { source, offset: start + offset }).collect()
    }
}

/// The instructions emitted so far.
pub struct Emitter {
    pub instruction_set: InstructionSet,
    pub instructions: Vec<Instruction>,
    pub quotas: GraphQuotas,
    lane_count: usize,
}

impl Emitter {
    pub fn new(instruction_set: InstructionSet) -> Self {
        let lane_count = instruction_set.lane_count();
        Self { instruction_set, instructions: Vec::new(), quotas: GraphQuotas::new(), lane_count }
    }

    pub fn build_extent(&self, row_count: usize, column_count: usize) -> Extent {
        Extent { row_count, column_count, stride: column_count.next_multiple_of(self.lane_count) }
    }

    /// Builds the layout of a tensor with this `shape` whose columns are the axes selected by
    /// `is_column_axis`, and whose rows are the other axes.
    pub fn build_layout(
        &self,
        shape: &[usize],
        is_column_axis: impl Fn(usize) -> bool,
    ) -> Result<Layout, LimitError> {
        let column_count =
            (0..shape.len()).filter(|&axis| is_column_axis(axis)).map(|axis| shape[axis]).product();
        let extent =
            self.build_extent(shape.iter().product::<usize>() / column_count, column_count);
        crate::limits::check_tensor_size(&[extent.len()])?;
        let (mut offsets, mut steps) = (vec![0], [extent.stride, 1]);
        for (axis, &size) in shape.iter().enumerate().rev() {
            let step = &mut steps[usize::from(is_column_axis(axis))];
            let inner_len = offsets.len();
            for index in 1..size {
                offsets.extend_from_within(..inner_len);
                offsets[index * inner_len..]
                    .iter_mut()
                    .for_each(|offset| *offset += (index * *step) as u32);
            }
            *step *= size;
        }
        Ok(Layout { extent, offsets })
    }

    /// Finds a layout in which `view` needs no copy: whole rows of one result, or part of one row.
    pub fn find_stored_layout(&self, view: &View) -> Option<Layout> {
        let source = view[0].source;
        let start = view.iter().map(|address| address.offset).min()?;
        let end = view.iter().map(|address| address.offset).max()? + 1;
        let stored = self.instructions[source as usize].extent;
        let (first_column, span) = (start as usize % stored.stride, (end - start) as usize);
        let extent = if first_column == 0 && view.len().is_multiple_of(stored.column_count) {
            self.build_extent(view.len() / stored.column_count, stored.column_count)
        } else {
            self.build_extent(1, view.len())
        };
        let expected_span = extent.len() - (extent.stride - extent.column_count);
        if span != expected_span || !first_column.is_multiple_of(self.lane_count) {
            return None;
        }
        let mut is_used = vec![false; span];
        let to_offset = |address: &Address| {
            let offset = address.offset - start;
            let is_repeated = std::mem::replace(&mut is_used[offset as usize], true);
            (address.source == source && !is_repeated).then_some(offset)
        };
        Some(Layout { extent, offsets: view.iter().map(to_offset).collect::<Option<_>>()? })
    }

    /// Chooses the layout for an elementwise operator on `views`, which all have this `shape`.
    pub fn choose_layout(&self, views: &[&View], shape: &[usize]) -> Result<Layout, LimitError> {
        if let Some(layout) = views.iter().find_map(|view| self.find_stored_layout(view)) {
            return Ok(layout);
        }
        // Keep the axis along which the values are adjacent, which is usually the channel axis.
        let (view, first) = (views[0], views[0][0]);
        let is_adjacent = |&axis: &usize| {
            let step: usize = shape[axis + 1..].iter().product();
            shape[axis] > 1 && view[step] == Address { offset: first.offset + 1, ..first }
        };
        let column_axis = (0..shape.len()).find(is_adjacent);
        self.build_layout(shape, |axis| column_axis.is_none_or(|column_axis| axis == column_axis))
    }

    /// Returns an operand that holds `view` in `layout`, and emits a copy if there is none.
    pub fn materialise(
        &mut self,
        view: &[Address],
        layout: &Layout,
    ) -> Result<Operand, LimitError> {
        let (source, len) = (view[0].source, layout.extent.len());
        let is_stored_at = |&start: &u32| {
            let mut pairs = view.iter().zip(&layout.offsets);
            (start as usize).is_multiple_of(self.lane_count)
                && start as usize + len <= self.instructions[source as usize].extent.len()
                && pairs
                    .all(|(address, offset)| *address == Address { source, offset: start + offset })
        };
        match view[0].offset.checked_sub(layout.offsets[0]).filter(is_stored_at) {
            Some(start) => {
                Ok(Operand { source: source as usize, buffer: 0, offset: start as usize, len })
            }
            None => self.emit_gather(view, layout),
        }
    }

    fn emit_gather(&mut self, view: &[Address], layout: &Layout) -> Result<Operand, LimitError> {
        let mut addresses = vec![None; layout.extent.len()];
        for (&offset, &address) in layout.offsets.iter().zip(view) {
            addresses[offset as usize] = Some(address);
        }
        let (mut positions, mut sources, mut runs) =
            (HashMap::new(), Vec::new(), Vec::<Vec<Run>>::new());
        for (destination, address) in (0..).zip(addresses) {
            let Some(Address { source, offset }) = address else { continue };
            let position = *positions.entry(source).or_insert_with(|| {
                sources.push(source as usize);
                runs.push(Vec::new());
                runs.len() - 1
            });
            match runs[position].last_mut() {
                Some(run)
                    if (run.source + run.len, run.destination + run.len)
                        == (offset, destination) =>
                {
                    run.len += 1;
                }
                _ => runs[position].push(Run { source: offset, destination, len: 1 }),
            }
        }
        // Each operand spans only the values that are read, which bounds the cost of its Jacobian.
        let mut operands = Vec::new();
        for (source, runs) in sources.into_iter().zip(&mut runs) {
            let start = runs.iter().map(|run| run.source).fold(u32::MAX, u32::min);
            let end = runs.iter().map(|run| run.source + run.len).fold(0, u32::max);
            runs.iter_mut().for_each(|run| run.source -= start);
            self.quotas.operations.reserve(&[(end - start) as usize])?;
            operands.push(Operand {
                source,
                buffer: 0,
                offset: start as usize,
                len: (end - start) as usize,
            });
        }
        self.emit(Gather::new(runs, layout.extent.len()), operands, layout.extent)
    }

    /// Appends an instruction, and returns the operand that covers its result.
    pub fn emit(
        &mut self,
        operator: impl Operator,
        operands: Vec<Operand>,
        extent: Extent,
    ) -> Result<Operand, LimitError> {
        self.quotas.reserve_node(&[extent.len()])?;
        self.instructions.push(Instruction::new(operator, operands, extent));
        Ok(Operand { source: self.instructions.len() - 1, buffer: 0, offset: 0, len: extent.len() })
    }

    /// Returns the operator that computes `operand`, if it has type `T` and `operand` covers its
    /// whole result in this `extent`.
    pub fn get_producer<T: Operator>(&self, operand: Operand, extent: Extent) -> Option<&T> {
        let instruction = &self.instructions[operand.source];
        instruction.downcast_operator().filter(|_| instruction.extent == extent)
    }
}
