//! Tests of the public API: files as loggers and exporters write them, and window features.
#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod clocks;
mod columns;
mod dialects;
mod joins;
mod label_files;
mod limits;
mod published;
mod support;
mod times;
mod values;
mod vibration;
mod windows;
