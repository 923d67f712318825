//! Tests of the public interface.
#![allow(clippy::unwrap_used, reason = "a failing helper should fail its test")]

mod graphs;
mod methods;
mod models;
mod moments;
mod onnx;
mod oracle;
mod reference;
