//! Reads a serial port, which is opened exclusively: two readers would each get part of the bytes.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::termios::{ioctl_tiocexcl, ioctl_tiocnxcl};
use serial2_tokio::SerialPort;

use crate::event::{InputEvent, InputSender};

pub async fn read_port(path: &Path, baud: u32, sender: &InputSender) -> io::Result<()> {
    // The lock comes first, so that the settings of another reader's port are never changed.
    let lock = PortLock::acquire(path)?;
    let port = SerialPort::open(path, baud)?;
    ioctl_tiocexcl(&lock.0)?;
    // Bytes that are already buffered are of unknown age.
    port.discard_input_buffer()?;
    sender.log_opened();
    sender.send(InputEvent::Opened { mid_line: true }).await;
    sender.forward_stream(port).await?;
    Err(io::Error::other("the serial port was disconnected"))
}

/// Holds `flock`, which cooperating programs respect even as root, and clears `TIOCEXCL`, which
/// stops all other programs that are not root, when it is dropped.
struct PortLock(File);

impl PortLock {
    fn acquire(path: &Path) -> io::Result<Self> {
        let flags = (OFlags::NOCTTY | OFlags::NONBLOCK).bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => {
                Err(io::Error::other("another program has locked the serial port"))
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl Drop for PortLock {
    fn drop(&mut self) {
        // On a pseudo-terminal, the flag would outlive this descriptor.
        _ = ioctl_tiocnxcl(&self.0);
    }
}
