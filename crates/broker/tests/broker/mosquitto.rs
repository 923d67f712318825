//! Running Mosquitto on loopback.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::fixtures::wait_until;

/// A Mosquitto process, which is killed when this is dropped.
pub struct Mosquitto {
    pub address: SocketAddr,
    _process: Child,
}

impl Mosquitto {
    /// Starts one listener for anonymous clients. `settings` is appended to the configuration, and
    /// its paths are relative to `directory`.
    pub async fn start(directory: &Path, settings: &str) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        // `user` applies only under root, whose private files the default user could not read.
        let configuration = format!(
            "user root\nlog_dest none\nlistener {} 127.0.0.1\nallow_anonymous true\n{settings}\n",
            address.port()
        );
        fs::write(directory.join("mosquitto.conf"), configuration).unwrap();
        let mut command = Command::new("mosquitto");
        command.args(["-c", "mosquitto.conf"]).current_dir(directory).kill_on_drop(true);
        let mut process = command.stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| {
            assert_eq!(process.try_wait().unwrap(), None, "mosquitto exited");
            TcpStream::connect(address).is_ok()
        })
        .await;
        Self { address, _process: process }
    }
}
