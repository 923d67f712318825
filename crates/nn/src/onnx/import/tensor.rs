//! Decodes the tensors that are stored in a model or in its external files.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Component, Path},
};

use prost::bytes::Bytes;

use super::builder::Constant;
use crate::{
    graph::Tensor,
    limits::{MAX_RANK, Quota},
    onnx::{
        error::{Rejection, reject, require},
        proto::{self, BOOL, DOUBLE, FLOAT, INT32, INT64, format_data_type},
    },
};

pub struct TensorDecoder<'a> {
    /// The model's directory, if it was read from a file.
    directory: Option<&'a Path>,
    quota: Quota,
}

impl<'a> TensorDecoder<'a> {
    pub fn new(directory: Option<&'a Path>) -> Self {
        Self { directory, quota: Quota::for_weights() }
    }

    pub fn decode(&mut self, tensor: &proto::Tensor) -> Result<Constant, Rejection> {
        let rank = tensor.dims.len();
        require!(rank <= MAX_RANK, "has {rank} axes; the limit is {MAX_RANK}");
        require!(
            tensor.dims.iter().all(|&size| size >= 0),
            "has the negative shape {:?}",
            tensor.dims
        );
        let shape = Vec::from_iter(
            tensor.dims.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)),
        );
        self.quota.reserve(&shape)?;
        let expected_count: usize = shape.iter().product();
        let read_bytes = |element_size: usize| match tensor.external.get("location") {
            None => Ok(tensor.raw.clone()),
            Some(location) => self
                .read_external(tensor, location.as_ref(), expected_count * element_size)
                .map_err(|Rejection(reason)| {
                    Rejection(format!("cannot read `{location}`: {reason}"))
                }),
        };
        let values = match tensor.data_type {
            FLOAT => convert(&tensor.floats, &read_bytes(4)?, f32::from_le_bytes, |x| x),
            DOUBLE => convert(&tensor.doubles, &read_bytes(8)?, f64::from_le_bytes, |x| x as f32),
            INT32 => convert(&tensor.int32s, &read_bytes(4)?, i32::from_le_bytes, |x| x as f32),
            INT64 => convert(&tensor.int64s, &read_bytes(8)?, i64::from_le_bytes, |x| x as f32),
            BOOL => convert(&tensor.int32s, &read_bytes(1)?, |[byte]| byte.into(), |x| x as f32),
            other => reject!("has type {}; expected float32", format_data_type(other)),
        };
        let count = values.len();
        require!(
            count == expected_count,
            "has {count} values; its shape requires {expected_count}"
        );
        let is_integer = !matches!(tensor.data_type, FLOAT | DOUBLE);
        Ok(Constant { values: Tensor::from_shape_vec(shape, values)?, is_integer })
    }

    fn read_external(
        &self,
        tensor: &proto::Tensor,
        location: &Path,
        len: usize,
    ) -> Result<Bytes, Rejection> {
        let Some(directory) = self.directory else { reject!("the model was not read from a file") };
        let is_relative = location
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        require!(is_relative, "the path is outside the model's directory");
        // A symbolic link can also point outside.
        let path = directory.join(location).canonicalize()?;
        require!(
            path.starts_with(directory.canonicalize()?),
            "the path is outside the model's directory"
        );
        require!(path.is_file(), "it is not a regular file");
        let offset = tensor.external.get("offset").map_or(Ok(0), |offset| offset.parse())?;
        let (mut file, mut bytes) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(offset))?;
        let read_len = file.take(len as u64).read_to_end(&mut bytes)?;
        require!(read_len == len, "the file is truncated: expected {len} bytes, got {read_len}");
        Ok(bytes.into())
    }
}

/// A tensor stores its values either as a typed `list` or as `raw` little-endian bytes.
fn convert<T: Copy, const N: usize>(
    list: &[T],
    raw: &[u8],
    from_bytes: impl Fn([u8; N]) -> T,
    to_f32: impl Fn(T) -> f32,
) -> Vec<f32> {
    let unpacked = raw.as_chunks().0.iter().copied().map(from_bytes);
    list.iter().copied().chain(unpacked).map(to_f32).collect()
}
