//! Working memory for the kernels: aligned rows, each padded to a whole number of vectors.

use std::array::from_fn;

use aligned_vec::AVec;

use super::simd::WIDE;

/// A row-major matrix. Its capacity never shrinks, so repeated reshaping does not allocate.
#[derive(Clone, Debug)]
pub(crate) struct PaddedMatrix {
    values: AVec<f32>,
    row_count: usize,
    stride: usize,
}

impl Default for PaddedMatrix {
    #[inline]
    fn default() -> Self {
        Self { values: AVec::new(0), row_count: 0, stride: 0 }
    }
}

impl PaddedMatrix {
    /// Sets the shape. The contents are unspecified until the caller overwrites them.
    #[inline]
    pub fn reshape(&mut self, row_count: usize, stride: usize) {
        (self.row_count, self.stride) = (row_count, stride);
        if self.values.len() < row_count * stride {
            self.grow();
        }
    }

    /// Reshapes to `R` rows of length `stride`, and returns them for the caller to overwrite.
    #[inline]
    pub fn allocate_rows<const R: usize>(&mut self, stride: usize) -> [&mut [f32]; R] {
        self.reshape(R, stride);
        let mut rest = &mut self.values[..];
        from_fn(|_| rest.split_off_mut(..stride).expect("`reshape` reserved `R` rows"))
    }

    /// Replaces the contents with `rows`, each padded with zeros to `stride`.
    pub fn assign_rows<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = &'a [f32]>,
        stride: usize,
    ) {
        self.reshape(rows.len(), stride);
        for (index, row) in rows.enumerate() {
            let (values, padding) = self.row_mut(index).split_at_mut(row.len());
            values.copy_from_slice(row);
            padding.fill(0.0);
        }
    }

    #[cold]
    fn grow(&mut self) {
        self.values.resize((self.row_count * self.stride).next_multiple_of(WIDE), 0.0);
    }

    #[inline]
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The length of a row, including padding.
    #[inline]
    pub fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.stride..][..self.stride]
    }

    #[inline]
    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[index * self.stride..][..self.stride]
    }

    #[inline]
    pub fn iter_rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        (0..self.row_count).map(|index| self.row(index))
    }

    #[inline]
    pub fn values(&self) -> &[f32] {
        &self.values[..self.row_count * self.stride]
    }

    #[inline]
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values[..self.row_count * self.stride]
    }

    /// Returns the values, extended with zeros to a multiple of [`WIDE`].
    #[inline]
    pub fn pad_to_wide(&mut self) -> &mut [f32] {
        let length = self.row_count * self.stride;
        let values = &mut self.values[..length.next_multiple_of(WIDE)];
        if values.len() > length {
            values[length..].fill(0.0);
        }
        values
    }
}

/// A mean and a variance for each unit of each row.
#[derive(Debug, Default)]
pub(crate) struct Gaussians {
    pub mean: PaddedMatrix,
    pub variance: PaddedMatrix,
}
