//! The stored and wire encoding of an array, for `#[serde(with = "array_codec")]`.
//!
//! It is the record `{v: 1, dim: [..], data: [..]}`, with `data` in row-major order. Spelling it
//! out here keeps the format independent of the `ndarray` version.

use ndarray::{Array, Dim, Dimension, IntoDimension};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
struct ArrayRecord<Shape, Values> {
    #[serde(rename = "v")]
    version: u8,
    #[serde(rename = "dim")]
    shape: Shape,
    #[serde(rename = "data")]
    values: Values,
}

/// Encodes `array`, which has `N` axes.
pub fn serialize<S: Serializer, const N: usize>(
    array: &Array<f32, Dim<[usize; N]>>,
    serializer: S,
) -> Result<S::Ok, S::Error>
where
    Dim<[usize; N]>: Dimension,
    [usize; N]: Serialize,
{
    let shape: [usize; N] = std::array::from_fn(|axis| array.shape()[axis]);
    let standard = array.as_standard_layout();
    let values = standard.as_slice().expect("the layout is standard");
    ArrayRecord { version: VERSION, shape, values }.serialize(serializer)
}

/// Decodes an array with `N` axes.
pub fn deserialize<'de, D: Deserializer<'de>, const N: usize>(
    deserializer: D,
) -> Result<Array<f32, Dim<[usize; N]>>, D::Error>
where
    Dim<[usize; N]>: Dimension,
    [usize; N]: Deserialize<'de> + IntoDimension<Dim = Dim<[usize; N]>>,
{
    let ArrayRecord::<[usize; N], Vec<f32>> { version, shape, values } =
        Deserialize::deserialize(deserializer)?;
    if version != VERSION {
        return Err(Error::custom(format!("array version is {version}, expected {VERSION}")));
    }
    let value_count = values.len();
    Array::from_shape_vec(shape, values).map_err(|_| {
        Error::custom(format!("array has {value_count} values, expected the shape {shape:?}"))
    })
}
