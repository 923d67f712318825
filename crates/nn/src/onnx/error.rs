//! Errors of ONNX import and export.

use std::io;

use crate::{
    error::Error,
    limits::{LimitError, MAX_FILE_BYTES},
};

/// Why a model cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum OnnxError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20)]
    FileTooLarge,
    #[error("the file is truncated or is not an ONNX model: {0}")]
    Malformed(String),
    #[error("unsupported operators: {}", .0.join(", "))]
    UnsupportedOperators(Vec<String>),
    #[error("{operator} (node `{node}`): {reason}")]
    Node { operator: String, node: String, reason: String },
    #[error("tensor `{name}`: {reason}")]
    Tensor { name: String, reason: String },
    #[error("ONNX has no operator for the seven-piece tanh")]
    TanhPieces,
    #[error(transparent)]
    Model(#[from] Error),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

impl From<prost::DecodeError> for OnnxError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// Why a node or a tensor is rejected. The caller adds its name to make an [`OnnxError`].
#[derive(Debug)]
pub struct Rejection(pub String);

impl<E: std::error::Error> From<E> for Rejection {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

/// Returns a [`Rejection`] with a formatted reason.
macro_rules! reject {
    ($($reason:tt)+) => {
        return Err($crate::onnx::error::Rejection(format!($($reason)+)))
    };
}

/// Returns a [`Rejection`] with a formatted reason unless `condition` holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            $crate::onnx::error::reject!($($reason)+);
        }
    };
}

pub(crate) use {reject, require};
