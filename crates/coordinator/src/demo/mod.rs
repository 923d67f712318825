//! The commands that replay a recording: `simulate`, `demo`, `compare` and `play`.

mod agents;
pub mod command;
pub mod compare;
mod device_values;
mod options;
pub mod play;
mod plot;
mod predictions;
mod replay;
pub mod simulate;
mod summary;
mod watch;
