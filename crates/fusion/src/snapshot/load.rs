//! Assembles a snapshot from its stored parts.

use crate::alerts::AlertsRecord;
use crate::archive::Archive;
use crate::attribution::DeviceValueEstimator;
use crate::devices::Device;
use crate::labels::{LabelQueryPool, PredictionMetrics};
use crate::snapshot::v1::{FleetRecord, ProfilesRecord};

/// The stored state of a fleet, for [`Fusion::resume`](crate::Fusion::resume).
#[derive(Debug)]
pub struct Snapshot {
    /// Its `devices` have been moved to the field below.
    pub(crate) fleet: FleetRecord,
    pub(crate) devices: Vec<Device>,

    pub(crate) metrics: PredictionMetrics,
    pub(crate) queries: LabelQueryPool,
    pub(crate) alerts: AlertsRecord,
    pub(crate) device_values: DeviceValueEstimator,
}

impl Snapshot {
    pub(crate) fn new(seed: u64) -> Self {
        Snapshot {
            fleet: FleetRecord::new(seed),
            devices: Vec::new(),

            metrics: PredictionMetrics::default(),
            queries: LabelQueryPool::default(),
            alerts: AlertsRecord::default(),
            device_values: DeviceValueEstimator::default(),
        }
    }

    /// Returns the last snapshot that was saved in `archive`, if there is one.
    pub fn load(archive: &impl Archive) -> Option<Snapshot> {
        let mut fleet: FleetRecord = archive.load_part()?;
        let ProfilesRecord(profiles) = archive.load_part()?;
        let records = std::mem::take(&mut fleet.devices).into_iter().zip(profiles);
        Some(Snapshot {
            fleet,
            devices: records.map(|(record, profile)| Device::restore(record, profile)).collect(),

            metrics: archive.load_part()?,
            queries: archive.load_part()?,
            alerts: archive.load_part().unwrap_or_default(),
            device_values: archive.load_part().unwrap_or_default(),
        })
    }

    /// Every device that ever joined, indexed by its id.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }
}
