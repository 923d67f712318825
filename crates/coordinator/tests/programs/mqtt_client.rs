//! A blocking MQTT client for tests.

use reticent_service::mqtt::{Event, Login, Options, Session};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::harness::WAIT_TIMEOUT;

pub struct MqttClient {
    session: Session,
    runtime: Runtime,
}

pub struct Message {
    pub topic: String,
    pub payload: String,
}

pub fn build_runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

impl MqttClient {
    /// Connects to `port` on loopback as the user `app`, and subscribes to `filters`.
    pub fn connect(port: u16, token: &str, filters: &[&str]) -> Self {
        let options = Options {
            login: Some(Login { username: "app".to_owned(), password: token.into() }),
            subscriptions: filters.iter().map(ToString::to_string).collect(),
            ..Options::new(format!("mqtt://127.0.0.1:{port}").parse().unwrap(), "app")
        };
        let runtime = build_runtime();
        let session = runtime.block_on(async { Session::start(options).unwrap() });
        let mut client = MqttClient { session, runtime };
        assert_eq!(client.receive_event(), Event::Connected);
        client
    }

    pub fn publish(&self, topic: &str, payload: impl ToString) {
        self.session.publish(topic, payload.to_string());
    }

    pub fn publish_retained(&self, topic: &str, payload: impl ToString) {
        self.session.publish_retained(topic, payload.to_string());
    }

    #[track_caller]
    fn receive_event(&mut self) -> Event {
        let next_event = async { timeout(WAIT_TIMEOUT, self.session.next_event()).await };
        self.runtime.block_on(next_event).expect("timed out waiting for an MQTT event")
    }

    #[track_caller]
    pub fn receive_message(&mut self) -> Message {
        match self.receive_event() {
            Event::Message { topic, payload, .. } => {
                Message { topic, payload: String::from_utf8(payload.into()).unwrap() }
            }
            event => panic!("expected a message, got {event:?}"),
        }
    }

    /// Skips messages until one on `topic` arrives, and returns its payload.
    #[track_caller]
    pub fn wait_for_payload(&mut self, topic: &str) -> String {
        loop {
            let message = self.receive_message();
            if message.topic == topic {
                return message.payload;
            }
        }
    }

    #[track_caller]
    pub fn wait_for_json(&mut self, topic: &str) -> Value {
        serde_json::from_str(&self.wait_for_payload(topic)).unwrap()
    }
}
