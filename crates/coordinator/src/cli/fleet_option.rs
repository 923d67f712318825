//! The option that selects one of a site's fleets.

use std::path::Path;

use anyhow::Result;
use reticent_protocol::Name;

use crate::api::Client;
use crate::site::Site;

#[derive(Debug, clap::Args)]
pub struct FleetOption {
    /// The fleet, on a site that has several [default: the one that `init` created]
    #[arg(id = "fleet", long, value_name = "NAME", global = true)]
    pub name: Option<Name>,
}

impl FleetOption {
    /// Returns a client of the site in `directory`, and the name of the selected fleet.
    pub fn connect(&self, directory: &Path) -> Result<(Client, Name)> {
        let site = Site::open(directory)?;
        let fleet = site.resolve_fleet(self.name.as_ref())?;
        Ok((Client::connect(&site)?, fleet))
    }
}
