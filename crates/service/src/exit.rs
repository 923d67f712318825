//! Reporting a program's final error and choosing its exit code.

use std::io;
use std::process::ExitCode;

use crate::{logs, settings};

/// `EX_CONFIG` of sysexits.h. Units list it under `RestartPreventExitStatus`.
pub const DO_NOT_RESTART: u8 = 78;

/// Prints the error in `result` and its causes to standard error. Returns the exit code, which for
/// an error is [`DO_NOT_RESTART`] if a [`settings::Error`] is among the causes, and otherwise 1.
pub fn report_result(result: anyhow::Result<()>) -> ExitCode {
    logs::report_suppressed();
    let Err(error) = result else { return ExitCode::SUCCESS };
    if logs::is_structured() {
        tracing::error!(event = "failed", "{error:#}");
    } else {
        eprintln!("error: {error:#}");
    }
    if error.chain().any(|cause| cause.is::<settings::Error>()) {
        ExitCode::from(DO_NOT_RESTART)
    } else {
        ExitCode::FAILURE
    }
}

/// Converts a broken pipe to success, for output that is piped to a program such as `head`.
pub fn ignore_broken_pipe(result: anyhow::Result<()>) -> anyhow::Result<()> {
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    result.or_else(|error| {
        if error.downcast_ref().is_some_and(is_broken_pipe) { Ok(()) } else { Err(error) }
    })
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn only_settings_error_prevents_restart() {
        let settings_error = Err(settings::Error::new("port", "too large")).context("cannot start");
        assert_eq!(report_result(settings_error), ExitCode::from(DO_NOT_RESTART));
        assert_eq!(report_result(Err(anyhow!("the disk is full"))), ExitCode::FAILURE);
        assert_eq!(report_result(Ok(())), ExitCode::SUCCESS);
    }
}
