//! `coordinator revoke`: removes a device or an application.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use reticent_protocol::Name;

use super::fleet_option::FleetOption;
use crate::api::Client;
use crate::site::{Role, Site};

/// Delete a token and close its connection. The model keeps what it learned from the board
#[derive(Debug, clap::Args)]
#[command(after_help = "An application's token is deleted from every fleet that it reaches.

Examples:
  coordinator revoke site kitchen
  coordinator revoke site bearing --fleet press-2")]
pub struct Args {
    /// The coordinator's directory
    dir: PathBuf,

    /// The board or application
    name: Name,

    #[command(flatten)]
    fleet: FleetOption,
}

pub fn run(Args { dir, name, fleet }: Args) -> Result<()> {
    let site = Site::open(&dir)?;
    // A restored fleet can have a member with the name of an application of all fleets.
    let is_in_fleet =
        fleet.name.is_some() && site.open_members(fleet.name.as_ref()).contains(&name);
    if !is_in_fleet && site.open_members(None).contains(&name) {
        delete_token(&site, None, &name)?;
    } else {
        let fleet = site.resolve_fleet(fleet.name.as_ref())?;
        let role = delete_token(&site, Some(&fleet), &name)?;
        if role != Some(Role::Application) {
            let mut client = Client::connect(&site)?;
            let devices = client.get_status(&fleet)?.status.devices;
            ensure!(
                role.is_some() || devices.iter().any(|device| device.name == name),
                "there is no board or application called {name} in the fleet {fleet}"
            );
            client.retire_device(&fleet, name.clone())?;
        }
    }
    println!("Revoked {name}.");
    if site.config.mqtt.broker.is_some() {
        println!("The broker is external: remove the user {name} from it as well.");
    }
    Ok(())
}

/// Deletes the token that the member `name` has in `fleet`, from every fleet. Returns its role, or
/// `None` if there is no such member.
fn delete_token(site: &Site, fleet: Option<&Name>, name: &Name) -> Result<Option<Role>> {
    let Some(member) = site.open_members(fleet).load(name)? else { return Ok(None) };
    let mut groups = Vec::from_iter(site.list_fleets()?.into_iter().map(Some).chain([None]));
    groups.retain(|group| {
        site.open_members(group.as_ref())
            .load(name)
            .is_ok_and(|other| other.as_ref() == Some(&member))
    });
    groups.iter().try_for_each(|group| site.open_members(group.as_ref()).remove(name))?;
    Client::connect(site)?.reload_members(groups)?;
    Ok(Some(member.role))
}
