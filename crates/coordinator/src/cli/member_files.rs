//! Writes the directory that a board or an application needs.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reticent_broker::identity::CA_FILE;
use reticent_fusion::Snapshot;
use reticent_protocol::Name;
use reticent_service::Secret;
use reticent_service::mqtt::Address;

use crate::site::{SOURCES_DIRECTORY, STATE_DIRECTORY, Site, TLS_DIRECTORY};
use crate::storage::Store;

pub const AGENT_FILE: &str = "agent.toml";

/// Returns the agent's setting for the broker's CA, and the file that it needs a copy of.
fn find_broker_ca(site: &Site) -> Option<(&'static str, PathBuf)> {
    match &site.config.mqtt.broker {
        Some(external) => Some(("broker_ca_file", site.directory.join(external.ca_file.as_ref()?))),
        None => Some(("ca_file", site.directory.join(TLS_DIRECTORY).join(CA_FILE))),
    }
}

/// Writes the token and the CA certificate.
pub fn write_credentials(site: &Site, output_directory: &Path, token: &Secret) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(output_directory)?;
    _ = fs::remove_file(output_directory.join("token"));
    token.write(&output_directory.join("token"))?;
    if let Some((_, path)) = find_broker_ca(site) {
        fs::copy(path, output_directory.join(CA_FILE))?;
    }
    Ok(())
}

/// Writes the settings of one fleet's devices.
pub struct AgentTemplate {
    pub fleet: Name,
    /// The lines that are the same for every device.
    connection_settings: String,
    sources_directory: PathBuf,
    /// The features that each known device last had.
    features: HashMap<Name, Vec<String>>,
}

impl AgentTemplate {
    pub fn load(site: &Site, fleet: &Name, broker: &Address) -> Result<Self> {
        let directory = site.build_fleet_directory(fleet);
        let snapshot = Snapshot::load(&Store::open_read_only(&directory.join(STATE_DIRECTORY))?);
        let devices = snapshot.iter().flat_map(Snapshot::devices);
        let ca_setting =
            find_broker_ca(site).map_or_default(|(key, _)| format!("{key} = \"{CA_FILE}\"\n"));
        Ok(AgentTemplate {
            fleet: fleet.clone(),
            connection_settings: format!(
                "broker = \"{broker}\"\ntoken_file = \"token\"\n{ca_setting}"
            ),
            sources_directory: directory.join(SOURCES_DIRECTORY),
            features: devices
                .map(|device| (device.name.clone(), device.features.clone()))
                .collect(),
        })
    }

    /// An existing file is kept, so that enrolling again preserves the board's sources.
    pub fn write_settings(&self, name: &Name, output_directory: &Path) -> Result<()> {
        let (path, AgentTemplate { fleet, connection_settings, .. }) =
            (output_directory.join(AGENT_FILE), self);
        if !path.exists() {
            let source = self.build_source_template(name)?;
            fs::write(
                path,
                format!("fleet = \"{fleet}\"\nname = \"{name}\"\n{connection_settings}\n{source}"),
            )?;
        }
        Ok(())
    }

    /// Returns a commented-out `[[source]]` table for the device `name`: the one that `init --data`
    /// derived from a recording, or else an example with the features that the device last had.
    fn build_source_template(&self, name: &Name) -> Result<String> {
        let path = self.sources_directory.join(format!("{name}.toml"));
        let table = if path.exists() {
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?
        } else {
            let fields = match self.features.get(name) {
                Some(features) => serde_json::to_string(features)?,
                None => r#"["temperature", "humidity"]"#.to_owned(),
            };
            format!(
                "# Add at least one source of readings: a command, a file, a serial port, standard input,\n\
                 # or sensors on another broker. This command prints lines of comma-separated values.\n\
                 [[source]]\ncommand = \"python3 read_sensor.py\"\nfields = {fields}"
            )
        };
        let comment_out = |line: &str| {
            let prefix = if line.is_empty() || line.starts_with('#') { "" } else { "#" };
            format!("{prefix}{line}\n")
        };
        Ok(table.lines().map(comment_out).collect())
    }
}
