//! Reads and writes models in the ONNX format.

mod error;
mod export;
mod field_count;
mod import;
#[doc(hidden)]
pub mod proto;

use std::{fs::File, io::Read, path::Path};

use prost::{Message, bytes::Bytes};

pub use self::error::OnnxError;
use crate::{graph::Model, limits::MAX_FILE_BYTES, sequential::Sequential};

impl Model {
    /// Reads an ONNX file. External weights must be in or below the file's directory.
    pub fn read_onnx(path: &Path) -> Result<Self, OnnxError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(OnnxError::FileTooLarge);
        }
        // A pipe has no length to check in advance.
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        decode_model(bytes.into(), std::path::absolute(path)?.parent())
    }

    /// Decodes an ONNX model that has no external weights.
    pub fn from_onnx(bytes: Vec<u8>) -> Result<Self, OnnxError> {
        decode_model(bytes.into(), None)
    }

    /// Encodes a chain of dense layers, as [`Sequential::to_onnx`] does. Fails for any other graph.
    pub fn to_onnx(&self) -> Result<Vec<u8>, OnnxError> {
        self.to_sequential()?.to_onnx()
    }
}

impl Sequential {
    /// Encodes the model as an ONNX file, with the input `input` and the output `output`.
    ///
    /// Dropout nodes are written in inference mode, so other runtimes compute the plain forward pass.
    pub fn to_onnx(&self) -> Result<Vec<u8>, OnnxError> {
        Ok(export::build_model(self)?.encode_to_vec())
    }
}

fn decode_model(bytes: Bytes, directory: Option<&Path>) -> Result<Model, OnnxError> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(OnnxError::FileTooLarge);
    }
    field_count::check_field_counts(&bytes)?;
    import::import_model(&proto::Model::decode(bytes)?, directory)
}
