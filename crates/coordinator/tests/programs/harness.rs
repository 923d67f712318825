//! Helpers that start the programs, send them requests and wait for conditions.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::net::TcpSocket;

/// Settings for a model that trains quickly.
pub const SMALL_MODEL_SETTINGS: &str =
    "[model]\nbranch = [16, 8]\ntrunk = 16\n[training]\nfirst_steps = 150\nrate = 0.005\n";
/// Long enough for a heavily loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// Returns a `coordinator` command that runs in `directory`. `args` is split at spaces.
pub fn coordinator_command(directory: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coordinator"));
    command
        .current_dir(directory)
        .args(args.split(' '))
        .env("RETICENT_LOG_FORMAT", "json")
        .env("RUST_BACKTRACE", "0");
    command
}

/// `name` is `coordinator` or `device-agent`.
pub fn program_command(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_BIN_EXE_coordinator")).with_file_name(name))
}

pub fn agent_command(directory: &Path) -> Command {
    let mut command = program_command("device-agent");
    command
        .current_dir(directory)
        .arg("run")
        .env("RETICENT_LOG_FORMAT", "json")
        .stdin(Stdio::piped());
    command
}

#[track_caller]
fn run_to_exit(mut command: Command, should_succeed: bool) -> Output {
    let output = command.output().unwrap();
    assert_eq!(output.status.success(), should_succeed, "{command:?}: {output:?}");
    output
}

/// Asserts that a `coordinator` command succeeds, and returns its standard output.
#[track_caller]
pub fn run_ok(directory: &Path, args: &str) -> String {
    String::from_utf8_lossy_owned(run_to_exit(coordinator_command(directory, args), true).stdout)
}

/// Asserts that a `coordinator` command fails, and returns its standard error.
#[track_caller]
pub fn run_failing(directory: &Path, args: &str) -> String {
    String::from_utf8_lossy_owned(run_to_exit(coordinator_command(directory, args), false).stderr)
}

#[track_caller]
pub fn run_json(directory: &Path, args: &str) -> Value {
    serde_json::from_str(&run_ok(directory, args)).unwrap()
}

/// Binds a port without listening. While the socket is open, the kernel does not assign the port to
/// other processes, but a server with `SO_REUSEADDR` can still bind it.
pub fn reserve_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

/// Polls `probe` until it returns a value. Panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start_time.elapsed() < WAIT_TIMEOUT, "timed out after {WAIT_TIMEOUT:?}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// A child process that logs to a file, and is killed on drop.
pub struct Process {
    pub child: Child,
    log_path: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, log_path: PathBuf) -> Self {
        let child = command.stderr(File::create(&log_path).unwrap()).spawn().unwrap();
        Process { child, log_path }
    }

    pub fn read_log(&self) -> String {
        fs::read_to_string(&self.log_path).unwrap_or_default()
    }

    /// Waits for `prefix` in the log, and returns the text from there to the next quote or space.
    #[track_caller]
    pub fn wait_for_log(&self, prefix: &str) -> String {
        wait_until(|| {
            Some(self.read_log().split_once(prefix)?.1.split_once(['"', ' '])?.0.to_owned())
        })
    }

    /// Sends `signal`, and returns whether the process exited with code 0.
    pub fn stop(&mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.child.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.log_path.display(), self.read_log());
        }
    }
}

/// Sends `request_line`, such as `GET /status`, and returns the status code and the JSON body.
pub fn send_http_request(
    address: &str,
    request_line: &str,
    token: &str,
    body: &str,
) -> (u16, Value) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let request = format!(
        "{request_line} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let body =
        response.split_once("\r\n\r\n").and_then(|(_, body)| serde_json::from_str(body).ok());
    (response[9..12].parse().unwrap(), body.unwrap_or_default())
}
