//! Capturing the log of one test.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::Once;

use crate::fixtures::wait_until;

thread_local! {
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// The JSON log of the current thread, which runs all tasks of a single-threaded test.
pub struct LogCapture;

impl LogCapture {
    /// The subscriber is global, because tracing caches for all threads whether an event is enabled.
    pub fn start() -> Self {
        static SUBSCRIBER: Once = Once::new();
        SUBSCRIBER.call_once(|| {
            let builder = tracing_subscriber::fmt().json().flatten_event(true);
            builder.with_env_filter("reticent=info").with_writer(|| LogCapture).init();
        });
        LOG.take();
        Self
    }

    pub fn read_text(&self) -> String {
        LOG.with_borrow(|log| String::from_utf8(log.clone()).unwrap())
    }

    /// Returns the message, without any other field, of the first log event named `event`.
    pub fn find_message(&self, event: &str) -> Option<String> {
        self.read_text().lines().find_map(|line| {
            let record: serde_json::Value = serde_json::from_str(line).unwrap();
            (record["event"] == event).then(|| record["message"].as_str().unwrap().to_owned())
        })
    }

    /// Waits for `event`, and asserts that its message contains each of `expected_parts`.
    pub async fn assert_event(&self, event: &str, expected_parts: &[&str]) {
        wait_until(|| self.find_message(event).is_some()).await;
        let message = self.find_message(event).unwrap();
        assert!(expected_parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

impl Write for LogCapture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
