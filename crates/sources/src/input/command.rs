//! Reads the output of a command, whose processes never outlive the agent.

use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;

use crate::event::{InputEvent, InputSender};

/// Waits for the end of its standard input, and then kills its own process group.
///
/// Only the agent holds the write end of that pipe, and the kernel closes it however the agent
/// exits. A parent-death signal would reach the shell, but not the rest of its pipeline.
const SUPERVISOR_SCRIPT: &str = "trap '' TERM; read -r _; kill -s TERM 0; sleep 1; kill -s KILL 0";

/// Runs `line` once in `directory`, in the process group of a supervisor.
pub async fn run_command(line: &str, directory: &Path, sender: &InputSender) -> io::Result<()> {
    let mut supervisor = build_shell_command(SUPERVISOR_SCRIPT);
    let supervisor =
        supervisor.stdin(Stdio::piped()).stderr(Stdio::null()).process_group(0).spawn()?;
    let group = supervisor.id().expect("the supervisor has not been awaited").cast_signed();
    let mut command = build_shell_command(line);
    let mut child =
        command.stdout(Stdio::piped()).current_dir(directory).process_group(group).spawn()?;
    sender.send(InputEvent::Opened { mid_line: false }).await;
    sender.forward_stream(child.stdout.take().expect("stdout is piped")).await?;
    let status = child.wait().await?;
    if !status.success() {
        return Err(io::Error::other(format!("the command failed with {status}")));
    }
    sender.terminate_line().await;
    Ok(())
}

fn build_shell_command(line: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", line]).stdin(Stdio::null()).stdout(Stdio::null());
    // Python otherwise buffers 8 kB of output when it writes to a pipe.
    command.env("PYTHONUNBUFFERED", "1");
    command
}
