//! The events that input tasks send to their sources.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tracing::info;

use crate::discard::DiscardReason;

pub(crate) const READ_BYTES: usize = 16 << 10;

/// Returns the fleet's time since the Unix epoch. It may run fast, and may step in either direction.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// What an input reports to its [`Source`](crate::Source).
#[derive(Clone, Debug)]
pub enum InputEvent {
    /// A new stream of lines begins.
    Opened {
        /// Whether it may begin in the middle of a line.
        mid_line: bool,
    },
    /// The next bytes of the stream.
    Bytes(Vec<u8>),
    /// An MQTT message.
    Message {
        /// Its topic.
        topic: String,
        /// Its payload.
        payload: Vec<u8>,
        /// Whether the broker stored it before the subscription, so that its age is unknown.
        retained: bool,
    },
    /// The MQTT client has connected.
    Connected,
    /// The MQTT client has lost its connection.
    Disconnected,
    /// The MQTT client dropped this number of messages, and has logged that.
    Dropped(DiscardReason, u64),
}

pub(crate) struct TimedEvent {
    /// The index of the source.
    pub source: usize,
    pub arrival_time: Duration,
    pub event: InputEvent,
}

/// The sending half of the event queue, for one input.
pub(crate) struct InputSender {
    /// The index of the source.
    pub source: usize,
    /// The name of the input in logs.
    pub name: String,
    pub queue: mpsc::Sender<TimedEvent>,
    pub clock: Clock,
}

impl InputSender {
    pub async fn send(&self, event: InputEvent) {
        let event = TimedEvent { source: self.source, arrival_time: (self.clock)(), event };
        // This fails only after `Sources` is dropped, which also aborts the input tasks.
        _ = self.queue.send(event).await;
    }

    /// Sends the bytes of `stream` until its end.
    pub async fn forward_stream(&self, mut stream: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES];
        while let length @ 1.. = stream.read(&mut buffer).await? {
            self.send(InputEvent::Bytes(buffer[..length].to_vec())).await;
        }
        Ok(())
    }

    /// Terminates the last line of a stream that ended normally, in case it has no line ending.
    pub async fn terminate_line(&self) {
        self.send(InputEvent::Bytes(b"\n".into())).await;
    }

    pub fn log_opened(&self) {
        info!(event = "source_opened", source = self.name, "reading from the source {}", self.name);
    }
}
