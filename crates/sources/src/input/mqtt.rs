//! Subscribes to sensors on a broker, such as those of Zigbee2MQTT, Tasmota and ESPHome.

use std::collections::BTreeSet;
use std::path::Path;

use reticent_service::mqtt::{BrokerSettings, Event, Options, Session};
use reticent_service::settings::Error;

use crate::discard::DiscardReason;
use crate::event::{InputEvent, InputSender};
use crate::lines::MAX_LINE_BYTES;
use crate::settings::FieldSettings;

const QUEUE_BYTES: u32 = 1 << 20;

pub fn start_session(
    broker: &BrokerSettings,
    fields: &[FieldSettings],
    directory: &Path,
) -> Result<Session, Error> {
    let topics =
        fields.iter().flat_map(|field| field.topic.iter().chain(&field.availability_topic));
    // The id is random, so that two sources, or an agent and `device-agent check`, never share one.
    let client_id = format!("reticent-{:012x}", fastrand::u64(..1 << 48));
    Session::start(Options {
        subscriptions: BTreeSet::from_iter(topics.cloned()).into_iter().collect(),
        requires_all_subscriptions: false,
        max_packet_bytes: MAX_LINE_BYTES,
        queue_bytes: QUEUE_BYTES,
        ..broker.build_options(directory, client_id)?
    })
}

pub async fn forward_messages(mut session: Session, sender: InputSender) {
    let mut reported = session.discards();
    loop {
        let event = session.next_event().await;
        let discards = session.discards();
        for (reason, count) in [
            (DiscardReason::TooLong, discards.oversized - reported.oversized),
            (DiscardReason::Overflow, discards.unread - reported.unread),
        ] {
            if count > 0 {
                sender.send(InputEvent::Dropped(reason, count)).await;
            }
        }
        reported = discards;
        let event = match event {
            Event::Message { topic, payload, retained } => {
                InputEvent::Message { topic, payload: payload.into(), retained }
            }
            Event::Connected => InputEvent::Connected,
            Event::Disconnected => InputEvent::Disconnected,
        };
        sender.send(event).await;
    }
}
