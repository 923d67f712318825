//! Shows how a recording is read: its summary on standard error, and its rounds on standard output.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use reticent_signal::{Outcomes, Recording, Table, TableOptions};

#[derive(Parser)]
struct Arguments {
    /// Files, directories, or - for standard input
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// The number of rounds to print
    #[arg(long, default_value_t = 20)]
    rows: usize,
    #[command(flatten)]
    options: TableOptions,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    match Recording::read(&arguments.paths, &arguments.options) {
        Ok(recording) => {
            eprintln!("{}", recording.summary);
            print_rows(&recording.table, arguments.rows);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn print_rows(table: &Table, row_count: usize) {
    println!(
        "{} rows, a round every {:?} from {:?}",
        table.rounds.len(),
        table.period,
        table.start
    );
    for (row, values) in table.values.outer_iter().enumerate().take(row_count) {
        let outcome = match &table.outcomes {
            Outcomes::Classification(classes) => format!("{:?}", classes[row]),
            Outcomes::Regression { values, .. } => values.row(row).to_string(),
        };
        println!("{} {:?} {outcome} {:?}", table.rounds[row], table.splits[row], values.to_vec());
    }
}
