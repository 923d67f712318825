//! Neural networks that compute their predictive uncertainty without sampling.
//!
//! Dropout makes a network's output a random variable. A [`Network`] propagates a mean and a
//! variance through dense layers in closed form (ApDeepSense; Yao et al., 2018), at about the cost
//! of one forward pass.
//!
//! ```
//! use ndarray::array;
//! use reticent_nn::{Activation, Dense, Network, Scratch};
//!
//! let network = Network::new(&[Dense {
//!     weights: array![[1.0], [2.0]],
//!     bias: array![0.5],
//!     dropout: 0.5,
//!     activation: Activation::Identity,
//! }])?;
//! let mut scratch = Scratch::default();
//! let output = network.predict_diagonal(&[1.0, 1.0], &mut scratch);
//! assert_eq!((output.mean[0], output.variance[0]), (3.5, 5.0));
//! # Ok::<(), reticent_nn::Error>(())
//! ```
//!
//! A [`Model`] is a computation graph, usually imported from ONNX, which may be convolutional,
//! residual or recurrent. A [`Predictor`] runs it.
//!
//! | Module | Role |
//! |---|---|
//! | `onnx` | Imports a file as a `graph`, and exports a `sequential` model |
//! | `graph` | Operators on row-major tensors, and dropout placement |
//! | `sequential` | The special case of a dense chain, and its fusion into [`Dense`] layers |
//! | `executor` | Compiles and runs any graph |
//! | `network` | Runs dense layers with fused kernels |
//! | `kernel` | The SIMD code of both |

mod activation;
pub mod array_codec;
mod classes;
mod error;
mod executor;
mod graph;
mod kernel;
mod layer;
mod limits;
mod moments;
mod network;
mod onnx;
mod predictor;
mod sequential;

pub use activation::Activation;
pub use classes::{
    Acquisition, OutputTransform, compute_class_probabilities, softmax, softmax_rows,
};
pub use error::Error;
pub use executor::SamplingReason;
pub use graph::{Dropout, DropoutMask, Model, TensorInfo};
pub use kernel::InstructionSet;
pub use layer::Dense;
pub use limits::LimitError;
pub use moments::Moments;
pub use network::{Network, Scratch};
pub use onnx::OnnxError;
#[doc(hidden)]
pub use onnx::proto;
pub use predictor::{Method, Predictor};
pub use sequential::{FusedLayers, Sequential, Step};
