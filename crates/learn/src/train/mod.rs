//! Training of the network: architecture, gradients, optimiser, replay and validation.

pub mod adam;
pub mod architecture;
mod backprop;
pub mod config;
mod decay;
pub mod loss;
pub mod mlp;
pub mod network;
pub mod replay;
pub mod rounding;
pub mod scaling;
mod step;
pub mod synthesiser;
pub mod validation;
