//! Read-only access to a fleet, which can be a live site or a replay.

use std::time::Duration;

use reticent_fusion::Fusion;
use reticent_protocol::{Name, Round};
use serde::{Deserialize, Serialize};

use crate::host::{FleetMetadata, Trend};

pub struct FleetView<'a, H> {
    pub fleet: &'a Name,
    /// The current fleet time.
    pub now: Duration,
    pub fusion: &'a Fusion,
    pub history: &'a H,
    pub metadata: &'a FleetMetadata,
    pub trend: &'a Trend,
    pub is_broker_connected: bool,
    /// `None` for a live site.
    pub replay: Option<ReplayState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplayState {
    #[serde(rename = "playing")]
    Playing,
    #[serde(rename = "over")]
    Finished,
}

impl<H> FleetView<'_, H> {
    pub fn current_round(&self) -> Round {
        self.fusion.plan().timing.round_at(self.now)
    }
}
