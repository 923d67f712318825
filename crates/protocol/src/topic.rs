//! Validated names, and the MQTT topics derived from them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The name of a fleet, a device or an application. It is safe in a topic and as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

/// The text that was rejected as a [`Name`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} cannot be a name: use 1 to 64 letters, digits, '_' or '-'")]
pub struct NameError(String);

impl Name {
    /// The name as a string slice.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if (1..=64).contains(&text.len()) && text.bytes().all(is_allowed) {
            Ok(Name(text.into()))
        } else {
            Err(NameError(text.to_owned()))
        }
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The topics of one fleet.
#[derive(Clone, Debug, PartialEq)]
pub struct Topics(pub Name);

impl Topics {
    /// The topic on which only `device` may publish.
    pub fn uplink(&self, device: &Name) -> String {
        format!("{}/up/{device}", self.0)
    }

    /// The filter that matches every device's uplink.
    pub fn uplink_filter(&self) -> String {
        format!("{}/up/+", self.0)
    }

    /// Returns the device of `topic`, if it is an uplink topic of this fleet.
    pub fn parse_uplink(&self, topic: &str) -> Option<Name> {
        topic.strip_prefix(self.0.as_str())?.strip_prefix("/up/")?.parse().ok()
    }

    /// The topic of the coordinator's commands to `device`.
    pub fn downlink(&self, device: &Name) -> String {
        format!("{}/down/{device}", self.0)
    }

    /// The filter that matches every device's downlink.
    pub fn downlink_filter(&self) -> String {
        format!("{}/down/+", self.0)
    }

    /// The topic on which coordinators that share a broker claim the fleet.
    pub fn coordinator(&self) -> String {
        format!("{}/coordinator", self.0)
    }

    /// The topic of predictions, as JSON.
    pub fn predictions(&self) -> String {
        format!("{}/predictions", self.0)
    }

    /// The topic of the fleet's status, as JSON.
    pub fn status(&self) -> String {
        format!("{}/status", self.0)
    }

    /// The topic of the open alerts, as JSON.
    pub fn alerts(&self) -> String {
        format!("{}/alerts", self.0)
    }

    /// The topic on which applications publish labels, as JSON.
    pub fn labels(&self) -> String {
        format!("{}/labels", self.0)
    }

    /// The topic that acknowledges stored labels.
    pub fn labels_stored(&self) -> String {
        format!("{}/labels/stored", self.0)
    }

    /// The topic of rejected labels, with the reason.
    pub fn labels_refused(&self) -> String {
        format!("{}/labels/refused", self.0)
    }

    /// The MQTT client id of `device`. Names contain no dot, so it is unique across fleets.
    pub fn client_id(&self, device: &Name) -> String {
        format!("{}.{device}", self.0)
    }
}
