//! Captures the warnings that the daemon would log, so that `check` can print them.

use std::fmt::Debug;

use tokio::sync::mpsc;
use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// Further warnings are dropped, because a source may warn about every line.
const MAX_QUEUED_WARNINGS: usize = 8;

/// Receives the message of each warning and error on this thread, until it is dropped.
pub struct WarningCapture {
    pub messages: mpsc::Receiver<String>,
    _subscriber_guard: DefaultGuard,
}

impl WarningCapture {
    pub fn start() -> Self {
        let (sender, messages) = mpsc::channel(MAX_QUEUED_WARNINGS);
        let filter = Targets::new().with_target("reticent", Level::WARN);
        let subscriber = tracing_subscriber::registry().with(CaptureLayer(sender)).with(filter);
        Self { messages, _subscriber_guard: subscriber.set_default() }
    }
}

struct CaptureLayer(mpsc::Sender<String>);

impl<S: Subscriber> Layer<S> for CaptureLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                _ = self.0.try_send(format!("{value:?}"));
            }
        });
    }
}
