//! `device-agent`: the program that runs on each board.

mod cli;
mod daemon;
mod data_quota;
mod settings;
mod store;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    reticent_service::exit::report_result(cli::Command::parse().run())
}
