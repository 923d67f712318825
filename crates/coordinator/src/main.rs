//! `coordinator`: hosts fleets, or replays a table through one.
//!
//! The modules are layers, and each imports only those after it: `demo`, `cli`, `daemon`, `api`,
//! `host`, then `storage`, `site`, `onnx`, `csv_schema` and `format`.

mod api;
mod cli;
mod csv_schema;
mod daemon;
mod demo;
mod export_names;
mod format;
mod host;
mod onnx;
mod site;
mod storage;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use reticent_service::completions;

use crate::cli::{
    backup, class, enroll, export, fleet, init, label, recall, reissue, revoke, rollback, serve,
    settings, status,
};
use crate::demo::{compare, play, simulate};

/// Joint predictions from many small devices, for a fraction of the bytes
#[derive(Debug, Parser)]
#[command(name = "coordinator", version)]
#[command(after_help = "Examples:
  coordinator demo --watch                  Run a simulated pump station with a dashboard
  coordinator init site                     Create a site directory
  coordinator enroll site kitchen           Create the credentials of a board
  coordinator serve site                    Run the daemon
  coordinator label site empty --last 10m   Label the last 10 minutes")]
enum Command {
    Demo(demo::command::Args),
    Simulate(simulate::Args),
    Compare(compare::Args),
    Play(play::Args),
    Init(init::Args),
    Fleet(fleet::Args),
    Enroll(enroll::Args),
    Revoke(revoke::Args),
    Reissue(reissue::Args),
    Serve(serve::Args),
    Status(status::Args),
    Label(label::Args),
    Class(class::Args),
    Recall(recall::Args),
    Export(export::Args),
    Backup(backup::Args),
    Rollback(rollback::Args),
    Settings(settings::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    reticent_service::exit::report_result(run(Command::parse()))
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo(args) => demo::command::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Play(args) => play::run(args),
        Command::Init(args) => init::run(args),
        Command::Fleet(args) => fleet::run(args),
        Command::Enroll(args) => enroll::run(args),
        Command::Revoke(args) => revoke::run(args),
        Command::Reissue(args) => reissue::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Label(args) => label::run(args),
        Command::Class(args) => class::run(args),
        Command::Recall(args) => recall::run(args),
        Command::Export(args) => export::run(args),
        Command::Backup(args) => backup::run(args),
        Command::Rollback(args) => rollback::run(args),
        Command::Settings(args) => settings::run(args),
        Command::Completions(args) => Ok(completions::run(args, Command::command())?),
    }
}
