//! The offset between a device clock and the fleet clock.

use std::time::Duration;

/// Simultaneous readings of the device clock and the fleet clock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offset {
    pub(super) device_time: Duration,
    pub(super) fleet_time: Duration,
}

impl Offset {
    /// Converts a reading of the device clock to fleet time.
    pub fn fleet_time(&self, device_time: Duration) -> Duration {
        self.fleet_time.saturating_add(device_time).saturating_sub(self.device_time)
    }

    /// Converts a fleet time to a reading of the device clock.
    pub fn device_time(&self, fleet_time: Duration) -> Duration {
        self.device_time.saturating_add(fleet_time).saturating_sub(self.fleet_time)
    }

    /// The device clock minus the fleet clock, in seconds.
    pub fn skew(&self) -> f64 {
        self.device_time.as_secs_f64() - self.fleet_time.as_secs_f64()
    }
}
