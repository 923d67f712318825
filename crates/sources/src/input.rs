//! Spawns one task per input, which reads bytes and reopens the input after a failure.

mod command;
mod file;
mod mqtt;
mod serial;

use std::io::{self, Read};
use std::path::Path;
use std::thread;
use std::time::Duration;

use reticent_service::Backoff;
use reticent_service::settings::Error;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::event::{InputEvent, InputSender, READ_BYTES};
use crate::settings::{Input, SourceSettings};

const BACKOFF: Backoff = Backoff { min: Duration::from_millis(250), max: Duration::from_secs(15) };

pub fn spawn(
    settings: &SourceSettings,
    directory: &Path,
    sender: InputSender,
    tasks: &mut JoinSet<()>,
) -> Result<(), Error> {
    match settings.input.clone() {
        Input::Stdin => spawn_stdin_thread(sender),
        Input::File(path) => {
            let mut follower = file::Follower::new(directory.join(path));
            tasks.spawn(run_with_retries(sender, async move |sender| {
                follower.follow_file(sender).await
            }));
        }
        Input::Command(line) => {
            let directory = directory.join(".");
            tasks.spawn(run_with_retries(sender, async move |sender| {
                command::run_command(&line, &directory, sender).await
            }));
        }
        Input::Serial { port, baud } => {
            let port = directory.join(port);
            tasks.spawn(run_with_retries(sender, async move |sender| {
                serial::read_port(&port, baud, sender).await
            }));
        }
        Input::Mqtt(broker) => {
            let session = mqtt::start_session(&broker, &settings.fields, directory)?;
            tasks.spawn(mqtt::forward_messages(session, sender));
        }
    }
    Ok(())
}

/// Runs `attempt` repeatedly, with exponential backoff after consecutive failures.
async fn run_with_retries(
    sender: InputSender,
    mut attempt: impl AsyncFnMut(&InputSender) -> io::Result<()>,
) {
    let mut failure_count = 0_u32;
    loop {
        let start = Instant::now();
        let result = attempt(&sender).await;
        if result.is_ok() || start.elapsed() > BACKOFF.max {
            failure_count = 0;
        }
        let mut delay = BACKOFF.min;
        if let Err(error) = result {
            delay = BACKOFF.compute_delay(failure_count);
            failure_count = failure_count.saturating_add(1);
            let source = &sender.name;
            warn!(event = "source_failed", source, %error, wait = ?delay, "cannot read the source {source}: {error}; retrying in {delay:.1?}");
        }
        sleep(delay).await;
    }
}

/// Uses a thread, because a read of tokio's stdin cannot be cancelled and would block shutdown.
fn spawn_stdin_thread(sender: InputSender) {
    let runtime = Handle::current();
    thread::spawn(move || {
        let (mut buffer, source) = (vec![0; READ_BYTES], &sender.name);
        while !sender.queue.is_closed() {
            match io::stdin().read(&mut buffer) {
                Ok(0) => {
                    info!(
                        event = "source_ended",
                        source, "{source} has ended, and will give no more readings"
                    );
                    return runtime.block_on(sender.terminate_line());
                }
                Ok(length) => {
                    runtime.block_on(sender.send(InputEvent::Bytes(buffer[..length].to_vec())))
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    return warn!(event = "source_failed", source, %error, "stopped reading {source}: {error}");
                }
            }
        }
    });
}
