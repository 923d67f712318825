//! The options with which a command reads a recording.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use reticent_signal::{Recording, TableOptions};

// The limit on the classes in a file is that of a model.
const _: () = assert!(reticent_signal::MAX_CLASSES == reticent_model::MAX_CLASSES);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Recording")]
pub struct DataArgs {
    /// A CSV file, plain or gzipped, a directory of them, or - for standard input. Several are
    /// joined by time (repeatable)
    #[arg(long, value_name = "FILE")]
    pub data: Vec<PathBuf>,

    #[command(flatten)]
    pub options: TableOptions,
}

impl DataArgs {
    /// Reads the recording and prints its summary. Returns `None` if there is no `--data`, in
    /// which case the other options must equal `allowed_options`.
    pub fn read_recording(&self, allowed_options: &TableOptions) -> Result<Option<Recording>> {
        if self.data.is_empty() {
            ensure!(
                self.options == *allowed_options,
                "these options describe a recording: give --data FILE too"
            );
            return Ok(None);
        }
        let recording = Recording::read(&self.data, &self.options)?;
        eprintln!("{}", recording.summary);
        Ok(Some(recording))
    }
}
