//! Starts a new fleet from the settings, devices, model and examples of another.

use anyhow::{Context, Result};
use reticent_fusion::Snapshot;
use reticent_learn::Example;
use reticent_model::Model;
use reticent_protocol::Name;

use crate::api::Client;
use crate::host::Host;
use crate::site::{Fleet, FleetConfig, Site};
use crate::storage::{Store, read_examples};

pub struct WarmStart {
    pub config: FleetConfig,
    snapshot: Snapshot,
    model: Model,
    examples: Vec<Example>,
}

impl WarmStart {
    pub fn load(site: &Site, source: &Name) -> Result<Self> {
        let fleet = site.open_fleet(Some(source))?;
        Client::flush_journal(site, source)?;
        let store = Store::open_read_only(&fleet.state_directory())?;
        let model = store.list_model_versions().pop().and_then(|version| store.load_model(version));
        let state = Snapshot::load(&store).zip(model);
        store.commit()?;
        let (snapshot, model) = state.with_context(|| format!("{source} has no model yet"))?;
        let examples = read_examples(&fleet.state_directory())?;
        // A reference sensor measures the source's scene.
        let config = FleetConfig { reference: Vec::new(), ..fleet.config };
        Ok(WarmStart { config, snapshot, model, examples })
    }

    pub fn initialize_fleet(&self, fleet: &Fleet) -> Result<()> {
        let (mut host, devices) = (Host::open(fleet)?, self.snapshot.devices());
        // The model and the examples refer to devices by index, so retired ones are enrolled too.
        for device in devices {
            host.enroll_device(&device.name, device.features.clone());
            host.retire_device(&device.name);
        }
        for device in devices.iter().filter(|device| !device.retired) {
            host.enroll_device(&device.name, device.features.clone());
        }
        host.install_model(self.model.clone())?;
        host.trainer().save_import(&self.model, &self.examples)?;
        host.commit().map(drop)
    }
}
