//! The HTTP servers that the daemon posts to: webhooks and InfluxDB.
//!
//! Each has its own queue and task, so a slow one delays neither the event loop nor the others.

mod client;
mod delivery;
mod influxdb;
mod webhook;

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use reticent_fusion::Action;
use tokio::time::timeout;

use self::client::HttpClient;
use self::delivery::{DeliveryQueue, DiscardCounter};
use self::influxdb::LineEncoder;
use crate::host::Host;
use crate::site::Site;

const INFLUXDB_BATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long the daemon waits at shutdown for queued requests.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HttpOutputs {
    webhooks: Vec<DeliveryQueue>,
    influxdb: Option<DeliveryQueue>,
}

/// The requests of one fleet that were discarded.
#[derive(Default)]
pub struct OutputDiscards {
    webhooks: DiscardCounter,
    influxdb: DiscardCounter,
}

impl OutputDiscards {
    /// Moves the counts to the fleet's drop counters.
    pub fn record_drops(&self, host: &mut Host) {
        host.record_drops("webhook request", self.webhooks.swap(0, Ordering::Relaxed));
        host.record_drops("InfluxDB write", self.influxdb.swap(0, Ordering::Relaxed));
    }
}

impl HttpOutputs {
    pub fn start(site: &Site) -> Result<Self> {
        let mut outputs = HttpOutputs { webhooks: Vec::new(), influxdb: None };
        for (index, settings) in site.config.webhook.iter().enumerate() {
            let client = HttpClient::new(settings, &site.directory, "Bearer", webhook::HEADERS)
                .with_context(|| format!("webhook[{index}]"))?;
            outputs.webhooks.push(DeliveryQueue::start(client, None));
        }
        if let Some(settings) = &site.config.influxdb {
            let client = HttpClient::new(settings, &site.directory, "Token", influxdb::HEADERS)
                .context("influxdb")?;
            outputs.influxdb = Some(DeliveryQueue::start(client, Some(INFLUXDB_BATCH_INTERVAL)));
        }
        Ok(outputs)
    }

    /// Makes `host` retain what [`publish_committed`](Self::publish_committed) reads.
    pub fn attach_fleet(&self, host: &mut Host) -> OutputDiscards {
        if self.influxdb.is_some() {
            host.store_mut().slice_journal.enable();
        }
        OutputDiscards::default()
    }

    /// Queues the predictions and alerts of the committed `actions`, and the slices that `host` has
    /// stored since the last call.
    pub fn publish_committed(
        &self,
        host: &mut Host,
        actions: &[Action],
        discards: &OutputDiscards,
    ) -> Result<()> {
        for action in actions {
            if let Action::Alert(alert) = action {
                let body = webhook::encode_body(host.fleet(), alert)?;
                self.webhooks.iter().for_each(|queue| queue.push(body.clone(), &discards.webhooks));
            }
        }
        let Some(queue) = &self.influxdb else { return Ok(()) };
        let slices = host.store_mut().slice_journal.take_slices();
        let mut encoder = LineEncoder { fleet: host.fleet(), text: String::new() };
        for ((round, device), slice) in slices {
            let time = host.metadata().to_start_time(round);
            encoder.encode_slice(&host.fusion().devices()[device.0], &slice, time);
        }
        for action in actions {
            match action {
                Action::Publish(prediction) => encoder.encode_prediction(prediction),
                Action::Alert(alert) => encoder.encode_alert(alert),
                _ => {}
            }
        }
        if !encoder.text.is_empty() {
            queue.push(encoder.text, &discards.influxdb);
        }
        Ok(())
    }

    pub async fn close(&self) {
        let tasks = self.webhooks.iter().chain(&self.influxdb).map(DeliveryQueue::close);
        _ = timeout(FLUSH_TIMEOUT, join_all(tasks)).await;
    }
}
