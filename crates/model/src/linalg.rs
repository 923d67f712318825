//! The dense `f64` routines of the linear experts.
//!
//! They are not generic, so that `faer`'s kernels are compiled once for all callers.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Accum, Mat, MatRef, Par, Side};

/// Returns `left * right`.
pub fn multiply(left: MatRef<f64>, right: MatRef<f64>) -> Mat<f64> {
    let mut product = Mat::zeros(left.nrows(), right.ncols());
    matmul(product.as_mut(), Accum::Replace, left, right, 1.0, Par::Seq);
    product
}

/// Returns the inner products of the columns of `matrix`.
pub fn compute_gram(matrix: MatRef<f64>) -> Mat<f64> {
    multiply(matrix.transpose(), matrix)
}

/// Returns the inverse of the lower Cholesky factor of `matrix`, or `None` if `matrix` is not
/// positive definite. Its Gram matrix is the inverse of `matrix`.
pub fn invert_cholesky_factor(matrix: MatRef<f64>) -> Option<Mat<f64>> {
    let mut inverse = Mat::zeros(matrix.nrows(), matrix.ncols());
    invert_lower_triangular(inverse.as_mut(), matrix.llt(Side::Lower).ok()?.L(), Par::Seq);
    Some(inverse)
}
