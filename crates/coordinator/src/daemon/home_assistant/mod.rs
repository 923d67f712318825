//! Publishes the fleet to Home Assistant through its MQTT broker, and receives labels from it.

mod entities;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reticent_broker::identity;
use reticent_fusion::{DeviceStatus, Prediction};
use reticent_protocol::Name;
use reticent_service::mqtt::{Event, Options, Session, Will};
use reticent_service::tls::load_certificates;
use reticent_signal::HumanDuration;
use tokio::time::{Instant, sleep_until};
use tracing::error;

use self::entities::{
    AVAILABILITY, CLASS_ID, Entities, LABEL, LABEL_SELECT_STATE, LABEL_TEXT_STATE, STATE,
    format_class_id,
};
use crate::api::{LabelRequest, parse_label_requests};
use crate::site::{Fleet, Site, TLS_DIRECTORY};

/// The topic on which each coordinator announces its `site_id`, to detect a duplicate fleet name.
const SITE_ID: &str = "site_id";
const DEFAULT_LABEL_SPAN: HumanDuration = HumanDuration(Duration::from_mins(1));
const MIN_EXPIRY: Duration = Duration::from_secs(10);
/// How long the label entities show a submitted label before they are cleared.
const LABEL_RESET_DELAY: Duration = Duration::from_secs(1);

pub struct HomeAssistant {
    session: Session,
    is_connected: bool,
    entities: Entities,
    /// The discovery messages that the broker retains, by topic.
    published_configs: BTreeMap<String, String>,
    /// Whether each device is absent or faulty.
    device_problems: BTreeMap<Name, bool>,
    label_span: HumanDuration,
    label_reset_at: Option<Instant>,
    /// Distinguishes sites that have the same fleet name.
    site_id: String,
    /// Whether another connected site has the same fleet name, and therefore the same topics.
    has_name_conflict: bool,
}

impl HomeAssistant {
    /// Returns `None` if the site has no `[home_assistant]`.
    pub fn start(site: &Site, fleet: &Fleet) -> Result<Option<Self>> {
        let Some(settings) = &site.config.home_assistant else { return Ok(None) };
        let prefix = settings.discovery_prefix.as_ref().map_or("homeassistant", Name::as_str);
        let max_prediction_interval =
            fleet.config.rounds.max_delay.0 + fleet.config.rounds.period.0;
        let entities = Entities {
            fleet: fleet.name().clone(),
            discovery_prefix: prefix.to_owned(),
            targets: fleet.config.targets.clone(),
            classes: Vec::new(),
            devices: Vec::new(),
            expiry: (2 * max_prediction_interval).max(MIN_EXPIRY),
        };
        let ca_path = site.directory.join(TLS_DIRECTORY).join(identity::CA_FILE);
        // `reissue` prepends new CAs, so the last certificate never changes.
        let first_ca = load_certificates(&ca_path)?.pop().context("ca.pem has no certificate")?;
        let site_id = format!("{:08x}", crc32fast::hash(&first_ca));

        let mut subscriptions =
            vec![format!("{prefix}/status"), entities.format_config_topic("+", "+")];
        subscriptions
            .extend([LABEL, SITE_ID, AVAILABILITY].map(|name| entities.format_topic(name)));
        let will = Will {
            topic: entities.format_topic(AVAILABILITY),
            payload: "offline".into(),
            retained: true,
        };
        let client_id = format!("reticent.{}.{site_id}.home-assistant", entities.fleet);
        let session = Session::start(Options {
            subscriptions,
            // A broker ACL may allow publishing to the discovery topics but not reading them.
            requires_all_subscriptions: false,
            will: Some(will),
            ..settings.broker.build_options(&site.directory, client_id)?
        })?;
        Ok(Some(HomeAssistant {
            session,
            is_connected: false,
            entities,
            published_configs: BTreeMap::new(),
            device_problems: BTreeMap::new(),
            label_span: settings.label_span.unwrap_or(DEFAULT_LABEL_SPAN),
            label_reset_at: None,
            site_id,
            has_name_conflict: false,
        }))
    }

    /// Handles MQTT events until a label arrives. Cancel-safe.
    pub async fn next_labels(&mut self) -> Result<Vec<LabelRequest>> {
        loop {
            let reset_at = self.label_reset_at;
            let event = tokio::select! {
                event = self.session.next_event() => event,
                () = sleep_until(reset_at.unwrap_or_else(Instant::now)), if reset_at.is_some() => {
                    self.reset_label_entities();
                    continue;
                }
            };
            match event {
                Event::Connected => {
                    self.is_connected = true;
                    self.announce();
                }
                Event::Disconnected => self.is_connected = false,
                Event::Message { topic, payload, retained: false }
                    if topic == self.entities.format_topic(LABEL) =>
                {
                    return self.handle_label(&payload);
                }
                Event::Message { topic, payload, retained } => {
                    self.handle_message(topic, &payload, retained);
                }
            }
        }
    }

    fn handle_message(&mut self, topic: String, payload: &[u8], is_retained: bool) {
        let entities = &self.entities;
        if is_retained {
            // Removes the entities of an earlier run that no longer apply.
            if topic.ends_with("/config") && !self.published_configs.contains_key(&topic) {
                self.session.publish_retained(topic, "");
            }
        } else if topic == entities.format_topic(SITE_ID) {
            if payload != self.site_id.as_bytes() && !self.has_name_conflict {
                self.has_name_conflict = true;
                self.session.publish(topic, self.site_id.clone());
                error!(
                    event = "home_assistant_name_clash",
                    "another site uses the fleet name `{}` on Home Assistant's broker; set a unique `fleet` in one of them. Labels from Home Assistant are refused until then",
                    entities.fleet
                );
            }
        } else if (topic == format!("{}/status", entities.discovery_prefix) && payload == b"online")
            || (topic == entities.format_topic(AVAILABILITY) && payload == b"offline")
        {
            // Home Assistant has restarted, or a site with the same fleet name has disconnected.
            self.announce();
        }
    }

    /// Accepts a JSON label request, or a plain class or number for the last `label_span`.
    fn handle_label(&mut self, payload: &[u8]) -> Result<Vec<LabelRequest>> {
        ensure!(
            !self.has_name_conflict,
            "another site uses the fleet name `{}` in Home Assistant, so the label is ambiguous",
            self.entities.fleet
        );
        let text = str::from_utf8(payload)?.trim();
        let is_class = self.entities.classes.iter().any(|class| **class == *text);
        if !is_class && text.starts_with(['{', '[']) {
            return parse_label_requests(payload);
        }
        // The user interface redraws an entity only when its state changes, so the state is set to
        // the label and then cleared.
        if is_class {
            self.session.publish(self.entities.format_topic(LABEL_SELECT_STATE), text.to_owned());
        }
        self.session.publish(self.entities.format_topic(LABEL_TEXT_STATE), text.to_owned());
        self.label_reset_at = Some(Instant::now() + LABEL_RESET_DELAY);
        let request = LabelRequest::from_words(&[text.to_owned()], &self.entities.targets)?;
        Ok(vec![LabelRequest { last: Some(self.label_span), ..request }])
    }

    fn reset_label_entities(&mut self) {
        self.label_reset_at = None;
        self.session.publish_retained(self.entities.format_topic(LABEL_SELECT_STATE), "None");
        self.session.publish(self.entities.format_topic(LABEL_TEXT_STATE), "");
    }

    /// Publishes every discovery message and state, after either side has connected.
    fn announce(&mut self) {
        self.published_configs.values_mut().for_each(String::clear);
        self.publish_changed_configs();
        self.reset_label_entities();
        self.device_problems.keys().for_each(|device| self.publish_device_state(device));
        self.session.publish_retained(self.entities.format_topic(AVAILABILITY), "online");
        self.has_name_conflict = false;
        self.session.publish(self.entities.format_topic(SITE_ID), self.site_id.clone());
    }

    /// An empty retained message deletes an entity.
    fn publish_changed_configs(&mut self) {
        if !self.is_connected {
            return;
        }
        let configs = self.entities.build_configs();
        for (topic, config) in &configs {
            if self.published_configs.remove(topic).as_ref() != Some(config) {
                self.session.publish_retained(topic, config.clone());
            }
        }
        for obsolete_topic in std::mem::replace(&mut self.published_configs, configs).into_keys() {
            self.session.publish_retained(obsolete_topic, "");
        }
    }

    /// For a device that is no longer in the fleet, this deletes the retained state.
    fn publish_device_state(&self, device: &Name) {
        let state = match self.device_problems.get(device) {
            Some(true) => "ON",
            Some(false) => "OFF",
            None => "",
        };
        if self.is_connected {
            self.session.publish_retained(self.entities.format_device_topic(device), state);
        }
    }

    pub fn update_classes(&mut self, classes: &[Arc<str>]) {
        if self.entities.classes != classes {
            self.entities.classes = classes.to_vec();
            self.publish_changed_configs();
        }
    }

    pub fn update_devices(&mut self, devices: &[DeviceStatus]) {
        let to_problem = |device: &DeviceStatus| {
            (device.name.clone(), !device.present || device.fault.is_some())
        };
        let problems = BTreeMap::from_iter(devices.iter().map(to_problem));
        let mut previous_problems = std::mem::replace(&mut self.device_problems, problems);
        if !self.device_problems.keys().eq(previous_problems.keys()) {
            self.entities.devices = self.device_problems.keys().cloned().collect();
            self.publish_changed_configs();
        }
        for (device, &has_problem) in &self.device_problems {
            if previous_problems.remove(device) != Some(has_problem) {
                self.publish_device_state(device);
            }
        }
        previous_problems.keys().for_each(|device| self.publish_device_state(device));
    }

    /// Discards `prediction` while disconnected, because only the newest one is useful.
    pub fn publish_prediction(&self, prediction: &Prediction) -> Result<()> {
        if self.is_connected {
            self.session
                .publish(self.entities.format_topic(STATE), serde_json::to_vec(prediction)?);
            if let Some(class) = prediction.forecast.class() {
                self.session.publish(self.entities.format_topic(CLASS_ID), format_class_id(class));
            }
        }
        Ok(())
    }

    pub async fn close(self) {
        self.session.publish_retained(self.entities.format_topic(AVAILABILITY), "offline");
        self.session.close().await;
    }
}
