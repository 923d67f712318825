//! The topics and MQTT discovery messages of a fleet's Home Assistant entities.
//!
//! No template contains a user-defined name, so Home Assistant never evaluates one as code.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reticent_protocol::Name;
use serde_json::{Value, json};

pub const AVAILABILITY: &str = "availability";
/// The newest prediction, as JSON.
pub const STATE: &str = "state";
/// The [`format_class_id`] of the newest prediction's class.
pub const CLASS_ID: &str = "class_id";
pub const LABEL: &str = "label";
pub const LABEL_SELECT_STATE: &str = "label_select";
pub const LABEL_TEXT_STATE: &str = "label_text";

pub struct Entities {
    pub fleet: Name,
    pub discovery_prefix: String,
    pub targets: Vec<String>,
    pub classes: Vec<Arc<str>>,
    pub devices: Vec<Name>,
    /// The time without a prediction after which its entities become unavailable.
    pub expiry: Duration,
}

struct Entity {
    component: &'static str,
    object_id: String,
    config: Value,
}

impl Entity {
    fn new(component: &'static str, object_id: impl Into<String>, config: Value) -> Self {
        Entity { component, object_id: object_id.into(), config }
    }
}

/// Returns an identifier for `class` that is valid in topics and templates.
pub fn format_class_id(class: &str) -> String {
    format!("class_{:08x}", crc32fast::hash(class.as_bytes()))
}

impl Entities {
    pub fn format_topic(&self, suffix: &str) -> String {
        format!("reticent/{}/{suffix}", self.fleet)
    }

    pub fn format_device_topic(&self, device: &Name) -> String {
        self.format_topic(&format!("devices/{device}/problem"))
    }

    pub fn format_config_topic(&self, component: &str, object_id: &str) -> String {
        format!("{}/{component}/reticent_{}/{object_id}/config", self.discovery_prefix, self.fleet)
    }

    /// Returns the payload of each entity's discovery message, by topic.
    pub fn build_configs(&self) -> BTreeMap<String, String> {
        let node_id = format!("reticent_{}", self.fleet);
        let mut entities = self.list_prediction_entities();
        for entity in &mut entities {
            entity.config["expire_after"] = json!(self.expiry.as_secs_f64().ceil() as u64);
        }
        entities.extend(self.list_label_entities());
        entities.extend(self.devices.iter().map(|device| self.build_device_entity(device)));
        let to_message = |Entity { component, object_id, mut config }| {
            config["unique_id"] = json!(format!("{node_id}_{object_id}"));
            config["availability_topic"] = json!(self.format_topic(AVAILABILITY));
            config["device"] = json!({
                "identifiers": [&node_id],
                "name": self.fleet,
                "model": "Reticent fleet",
                "sw_version": env!("CARGO_PKG_VERSION"),
            });
            (self.format_config_topic(component, &object_id), config.to_string())
        };
        entities.into_iter().map(to_message).collect()
    }

    fn list_prediction_entities(&self) -> Vec<Entity> {
        let state_topic = self.format_topic(STATE);
        let build_flag = |key: &str, name: &str| {
            let config = json!({
                "name": name,
                "device_class": "problem",
                "state_topic": state_topic,
                "value_template": format!("{{{{ 'ON' if value_json.{key} else 'OFF' }}}}"),
            });
            Entity::new("binary_sensor", key, config)
        };
        let mut entities = vec![build_flag("unfamiliar", "Unfamiliar")];
        for (index, target) in self.targets.iter().enumerate() {
            let config = json!({
                "name": target,
                "state_topic": state_topic,
                "state_class": "measurement",
                "value_template": format!("{{{{ value_json.targets[{index}].mean }}}}"),
                "json_attributes_topic": state_topic,
                "json_attributes_template": format!("{{{{ value_json.targets[{index}] | tojson }}}}"),
            });
            entities.push(Entity::new("sensor", format!("target_{index}"), config));
        }
        if self.targets.is_empty() {
            let class_config = json!({
                "name": "Prediction",
                "state_topic": state_topic,
                "value_template": "{{ value_json['class'] }}",
            });
            let confidence_config = json!({
                "name": "Confidence",
                "state_topic": state_topic,
                "state_class": "measurement",
                "unit_of_measurement": "%",
                "value_template": "{{ (value_json.confidence * 100) | round(0) }}",
            });
            entities.push(Entity::new("sensor", "class", class_config));
            entities.push(Entity::new("sensor", "confidence", confidence_config));
            entities.push(build_flag("alarm", "Alarm"));
            entities.extend(self.classes.iter().map(|class| self.build_class_entity(class)));
        }
        entities
    }

    fn build_class_entity(&self, class: &str) -> Entity {
        let class_id = format_class_id(class);
        let config = json!({
            "name": format!("Class {class}"),
            "state_topic": self.format_topic(CLASS_ID),
            "value_template": format!("{{{{ 'ON' if value == '{class_id}' else 'OFF' }}}}"),
        });
        Entity::new("binary_sensor", class_id, config)
    }

    fn build_device_entity(&self, device: &Name) -> Entity {
        let config = json!({
            "name": format!("Device {device}"),
            "device_class": "problem",
            "entity_category": "diagnostic",
            "state_topic": self.format_device_topic(device),
        });
        Entity::new("binary_sensor", format!("device_{device}"), config)
    }

    /// Without a `state_topic`, Home Assistant keeps the last choice as the entity's state, and its
    /// user interface does not send a choice that equals the state.
    fn list_label_entities(&self) -> Vec<Entity> {
        if !self.targets.is_empty() {
            return Vec::new();
        }
        let select_config = json!({
            "name": "Label",
            "command_topic": self.format_topic(LABEL),
            "state_topic": self.format_topic(LABEL_SELECT_STATE),
            "options": self.classes,
        });
        let text_config = json!({
            "name": "New label",
            "command_topic": self.format_topic(LABEL),
            "state_topic": self.format_topic(LABEL_TEXT_STATE),
        });
        vec![
            Entity::new("select", "label", select_config),
            Entity::new("text", "new_label", text_config),
        ]
    }
}
