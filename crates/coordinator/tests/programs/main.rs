//! Tests that run the two programs as processes. Use `cargo test --workspace`, which builds both.
#![allow(clippy::unwrap_used, reason = "a failing fixture should fail its test")]

mod backup;
mod classes;
mod commands;
mod fleet;
mod format_1;
mod harness;
mod home_assistant;
mod http;
mod labels;
mod model_import;
mod mqtt_client;
mod play;
mod recordings;
mod replays;
mod site;
