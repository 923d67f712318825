//! The command line, with one module per command.

mod bench;
mod check;
mod dropout_options;
mod infer;
mod inspect;
mod replay;
mod run;
mod settings;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use reticent_service::completions;

/// Reticent's agent: reads a board's sensors, and sends the coordinator the readings that it needs
#[derive(Parser)]
#[command(name = "device-agent", version)]
#[command(after_help = "Examples:
  device-agent check kitchen                 Test the directory that `coordinator enroll` wrote
  device-agent run kitchen                   Run the agent with that directory
  device-agent infer model.onnx inputs.csv   Compute the uncertainty of your own network")]
pub enum Command {
    Run(run::Args),
    Check(check::Args),
    Settings(settings::Args),
    Infer(infer::Args),
    Inspect(inspect::Args),
    Bench(bench::Args),
    Completions(completions::Args),
    /// Simulate one device for `coordinator demo`, which starts this command
    #[command(hide = true)]
    Replay,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let build_runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        match self {
            Command::Run(args) => run::run(args, &build_runtime()?),
            Command::Check(args) => build_runtime()?.block_on(check::run(args)),
            Command::Settings(args) => settings::run(args),
            Command::Infer(args) => infer::run(args),
            Command::Inspect(args) => inspect::run(args),
            Command::Bench(args) => bench::run(args),
            Command::Completions(args) => Ok(completions::run(args, Command::command())?),
            Command::Replay => build_runtime()?.block_on(replay::run()),
        }
    }
}
