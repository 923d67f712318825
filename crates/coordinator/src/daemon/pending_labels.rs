//! Tracks the label requests that arrive as messages, until each is stored or refused.

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use reticent_protocol::Topics;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::transport::MqttTransport;
use crate::api::{ApiError, Reply, Responder, Response};

/// The origin of a label request, which determines where its result is reported.
pub enum LabelSource {
    /// `<fleet>/labels`. The acknowledgement repeats `id`.
    Mqtt {
        id: Option<Value>,
    },
    HomeAssistant,
    Reference,
}

pub struct LabelOutcome {
    source: LabelSource,
    reply: Reply,
}

#[derive(Default)]
pub struct PendingLabels(FuturesOrdered<BoxFuture<'static, LabelOutcome>>);

impl PendingLabels {
    /// Returns the responder for a new request from `source`.
    pub fn register_request(&mut self, source: LabelSource) -> Responder {
        let (responder, receiver) = Responder::channel();
        let outcome = receiver.map(|reply| LabelOutcome {
            source,
            reply: reply.unwrap_or_else(|_| Err(ApiError::shutting_down())),
        });
        self.0.push_back(outcome.boxed());
        responder
    }

    /// Waits for the outcome of the oldest request, or returns `None` if there is none. Cancel-safe.
    pub async fn next_outcome(&mut self) -> Option<LabelOutcome> {
        self.0.next().await
    }
}

impl LabelOutcome {
    /// Logs a refusal, and acknowledges the request if it came over MQTT.
    pub fn report(self, transport: &mut MqttTransport, topics: &Topics) {
        if let Err(error) = &self.reply {
            warn!(event = "label_refused", "refused a label: {error}");
        }
        match (self.source, self.reply) {
            (LabelSource::Mqtt { id }, Ok(response)) => {
                let mut acknowledgement = json!(response);
                acknowledgement["id"] = json!(id);
                transport.publish(topics.labels_stored(), acknowledgement.to_string());
            }
            (LabelSource::Mqtt { id }, Err(error)) => {
                let refusal = json!({ "id": id, "error": error.to_string() });
                transport.publish(topics.labels_refused(), refusal.to_string());
            }
            (LabelSource::HomeAssistant, Ok(Response::Labelled(response))) => {
                info!(event = "label_stored", "stored a label from Home Assistant. {response}");
            }
            (LabelSource::HomeAssistant | LabelSource::Reference, _) => {}
        }
    }
}
