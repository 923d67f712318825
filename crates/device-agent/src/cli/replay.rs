//! `device-agent replay`: the agent as `coordinator demo` runs it, on a real MQTT connection and in
//! virtual time.

use std::io::{self, ErrorKind, stdin, stdout};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reticent_edge::replay::{ReplayInit, ReplayStep, read_item, write_item};
use reticent_edge::{Edge, Event, MemoryStore};
use reticent_protocol::Topics;
use reticent_service::logs;
use reticent_service::mqtt::{self, Options, Session};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::Level;

use crate::settings::add_device_options;

/// The broker is on loopback, so a message that takes this long is lost.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run() -> Result<()> {
    logs::init(Level::WARN, &[])?;
    let ReplayInit { broker, fleet, name, features, seed } = read_item(&mut stdin())?;
    let topics = Topics(fleet);
    let options = Options::new(broker.parse()?, topics.client_id(&name));
    let mut session = Session::start(add_device_options(options, &topics, &name))?;
    let mut edge = Edge::new(features, MemoryStore::default(), seed);
    // The first step also waits for the `Connected` event.
    let mut extra_event_count = 1;
    let mut steps = spawn_step_reader();
    while let Some(step) = steps.recv().await {
        let ReplayStep { now, message_count, slices } = step?;
        let mut uplink = Vec::new();
        for _ in 0..std::mem::take(&mut extra_event_count) + message_count {
            let event = timeout(MESSAGE_TIMEOUT, session.next_event()).await;
            let describe = || format!("no message from {broker} within {MESSAGE_TIMEOUT:?}");
            uplink.extend(match event.with_context(describe)? {
                mqtt::Event::Connected => edge.handle(now, Event::Connected),
                mqtt::Event::Message { payload, .. } => edge.handle(now, Event::Message(&payload)),
                mqtt::Event::Disconnected => bail!("lost the connection to {broker}"),
            });
        }
        let slices = slices.iter().map(|(round, values)| Event::Slice(*round, values));
        uplink.extend(slices.chain([Event::Tick]).flat_map(|event| edge.handle(now, event)));
        write_item(&mut stdout(), &uplink.len())?;
        uplink.into_iter().for_each(|message| session.publish(topics.uplink(&name), message));
    }
    Ok(())
}

/// Reads standard input on a thread, so that the runtime can serve the connection. The channel
/// closes at the end of the input.
fn spawn_step_reader() -> mpsc::Receiver<io::Result<ReplayStep>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let steps = std::iter::repeat_with(|| read_item(&mut stdin()));
        let is_eof = |step: &io::Result<ReplayStep>| {
            step.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof)
        };
        steps.take_while(|step| !is_eof(step)).try_for_each(|step| sender.blocking_send(step))
    });
    receiver
}
