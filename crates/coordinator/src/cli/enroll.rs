//! `coordinator enroll`: adds devices and applications.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reticent_broker::requires_tls;
use reticent_broker::token::{self, TokenHash};
use reticent_protocol::Name;
use reticent_service::Secret;
use reticent_service::mqtt::Address;
use reticent_signal::{TextRow, read_text_columns};

use super::member_files::{AGENT_FILE, AgentTemplate, write_credentials};
use crate::api::Client;
use crate::daemon::http;
use crate::site::{ENROLLED_DIRECTORY, Member, Role, Site};

/// Create a token for a board or an application, and write the directory that it needs
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator enroll site kitchen
  coordinator enroll site kitchen --host 192.168.1.10
  coordinator enroll site dashboard --application --all-fleets
  coordinator enroll site --file boards.csv --out boards")]
pub struct Args {
    /// The coordinator's directory
    dir: PathBuf,

    /// The name of the board or application
    #[arg(required_unless_present = "file")]
    name: Option<Name>,

    /// Enroll an application, which may open the dashboard, read predictions and metrics, and post labels
    #[arg(long)]
    application: bool,

    /// The fleet, on a site that has several. Repeat it for an application [default: the one that `init` created]
    #[arg(long = "fleet", value_name = "NAME")]
    fleets: Vec<Name>,

    /// Let the application reach every fleet, including those that are added later
    #[arg(long, requires = "application", conflicts_with = "fleets")]
    all_fleets: bool,

    /// Enroll a board for each row of a table with the column `name`, and optionally `fleet`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "application"])]
    file: Option<PathBuf>,

    /// The host name or address by which it connects to this machine [default: the first IPv4 address]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,

    /// Where to write the directory, or with --file each FLEET/NAME [default: in DIR/enrolled]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let site = Site::open(&args.dir)?;
    ensure!(
        args.application || args.fleets.len() <= 1,
        "a board is in one fleet; give --fleet once"
    );
    let broker = resolve_broker_address(&site, args.host.as_deref())?;
    let Some(name) = &args.name else { return enroll_file(&site, &args, &broker) };
    let groups = match &args.fleets[..] {
        _ if args.all_fleets => BTreeSet::from([None]),
        [] => [Some(site.resolve_fleet(None)?)].into(),
        fleets => fleets
            .iter()
            .map(|fleet| site.resolve_fleet(Some(fleet)).map(Some))
            .collect::<Result<_>>()?,
    };
    let groups = Vec::from_iter(groups);
    let output_directory = args
        .out
        .clone()
        .unwrap_or_else(|| args.dir.join(format_default_output(&site, groups[0].as_ref(), name)));
    let path = output_directory.display();
    let message = match &groups[0] {
        Some(fleet) if !args.application => {
            let has_settings = output_directory.join(AGENT_FILE).exists();
            enroll_device(
                &site,
                &AgentTemplate::load(&site, fleet, &broker)?,
                name,
                &output_directory,
            )?;
            if has_settings {
                format!(
                    "Wrote a new token to {path}. Its agent.toml is unchanged, and should have broker = \"{broker}\"."
                )
            } else {
                format!(
                    "Wrote {path}, for {broker}.\nMove it to the board, add its sources to agent.toml, and run `device-agent check {name}` there."
                )
            }
        }
        _ => {
            let token = enroll_application(&site, &groups, name, &output_directory)?;
            let url = build_dashboard_url(&site, args.host.as_deref(), &token)?;
            format!(
                "Wrote {path}. Its token is the MQTT password of the user {name}, and the bearer token for HTTP.\nDashboard URL with this token: {url}"
            )
        }
    };
    Client::connect(&site)?.reload_members(groups)?;
    println!("{message}");
    if site.config.mqtt.broker.is_some() {
        println!(
            "The broker is external: add the user {name} to it, with the token as its password."
        );
    }
    Ok(())
}

/// Returns the path relative to the site. A name has no dot, so the members of two fleets differ.
fn format_default_output(site: &Site, fleet: Option<&Name>, name: &Name) -> String {
    let added_fleet = fleet.filter(|&fleet| site.find_own_fleet() != Some(fleet));
    let prefix = added_fleet.map_or_default(|fleet| format!("{fleet}."));
    format!("{ENROLLED_DIRECTORY}/{prefix}{name}")
}

/// Validates every row of `args.file`, and then enrols each.
fn enroll_file(site: &Site, args: &Args, broker: &Address) -> Result<()> {
    let path = args.file.as_deref().context("expected NAME or --file")?;
    let mut boards = BTreeMap::<Name, BTreeSet<Name>>::new();
    for TextRow { line, cells: [name, fleet] } in
        read_text_columns(path, "--file", ["name", "fleet"])?
    {
        let mut add_board = || {
            let (name, fleet) =
                (name.parse()?, (!fleet.is_empty()).then(|| fleet.parse()).transpose()?);
            let fleet = site.resolve_fleet(fleet.as_ref().or(args.fleets.first()))?;
            ensure_name_is_free(site, Some(&fleet), &name)?;
            ensure!(
                boards.entry(fleet).or_default().insert(name.clone()),
                "{name} is listed twice"
            );
            Ok(())
        };
        add_board().with_context(|| format!("{}, line {line}", path.display()))?;
    }
    let result = boards.iter().try_for_each(|(fleet, names)| {
        let template = AgentTemplate::load(site, fleet, broker)?;
        names.iter().try_for_each(|name| {
            let output_directory = match &args.out {
                Some(parent) => parent.join(fleet.as_str()).join(name.as_str()),
                None => args.dir.join(format_default_output(site, Some(fleet), name)),
            };
            enroll_device(site, &template, name, &output_directory)
        })
    });
    let groups = boards.keys().cloned().map(Some).collect();
    result.and(Client::connect(site)?.reload_members(groups))?;
    let board_count: usize = boards.values().map(BTreeSet::len).sum();
    let parent = args.out.clone().unwrap_or_else(|| args.dir.join(ENROLLED_DIRECTORY));
    println!(
        "Wrote the directories of {board_count} boards to {}, for {broker}.",
        parent.display()
    );
    Ok(())
}

/// An application of all fleets shares its name with no other member, so that `revoke` is unambiguous.
fn ensure_name_is_free(site: &Site, fleet: Option<&Name>, name: &Name) -> Result<()> {
    let fleets = fleet.map_or_else(|| site.list_fleets(), |fleet| Ok(vec![fleet.clone()]))?;
    let mut groups = fleets.iter().map(Some).chain([None]);
    ensure!(
        !groups.any(|group| site.open_members(group).contains(name)),
        "{name} is already enrolled. For a new token, run `coordinator revoke` first"
    );
    Ok(())
}

/// Adds a device to the fleet of `template`, once its files are in `output_directory`.
pub fn enroll_device(
    site: &Site,
    template: &AgentTemplate,
    name: &Name,
    output_directory: &Path,
) -> Result<()> {
    let write_files = |token: &Secret| {
        write_credentials(site, output_directory, token)?;
        template.write_settings(name, output_directory)
    };
    add_member(site, &[Some(template.fleet.clone())], name, Role::Device, |token| {
        write_files(token).with_context(|| format!("cannot write {}", output_directory.display()))
    })
    .map(drop)
}

/// Adds an application to `groups`, each a fleet or `None` for all, once its files are in
/// `output_directory`. Returns its token.
pub fn enroll_application(
    site: &Site,
    groups: &[Option<Name>],
    name: &Name,
    output_directory: &Path,
) -> Result<Secret> {
    add_member(site, groups, name, Role::Application, |token| {
        write_credentials(site, output_directory, token)
            .with_context(|| format!("cannot write {}", output_directory.display()))
    })
}

fn add_member(
    site: &Site,
    groups: &[Option<Name>],
    name: &Name,
    role: Role,
    save_token: impl FnOnce(&Secret) -> Result<()>,
) -> Result<Secret> {
    groups.iter().try_for_each(|group| ensure_name_is_free(site, group.as_ref(), name))?;
    let token = token::generate()?;
    save_token(&token)?;
    let member = Member { role, token_hash: TokenHash::from_token(&token) };
    groups.iter().try_for_each(|group| site.open_members(group.as_ref()).add(name, &member))?;
    Ok(token)
}

/// Returns the address of the site's broker, for members that connect to this machine as `host`.
pub fn resolve_broker_address(site: &Site, host: Option<&str>) -> Result<Address> {
    let mqtt = &site.config.mqtt;
    if let Some(external) = &mqtt.broker {
        return Ok(external.url.clone());
    }
    let host = resolve_host(mqtt.listen, host)?;
    let address = Address { host, ..Address::from_socket(mqtt.listen, true) };
    address
        .to_string()
        .parse()
        .with_context(|| format!("{:?} is neither a host name nor an IP address", address.host))
}

/// Returns `host` if it is set, and otherwise an IP address on which `listener` is reachable.
fn resolve_host(listener: SocketAddr, host: Option<&str>) -> Result<String> {
    Ok(match host {
        Some(host) => host.to_owned(),
        None if listener.ip().is_unspecified() => if_addrs::get_if_addrs()?
            .into_iter()
            .find(|interface| {
                interface.is_oper_up() && !interface.is_loopback() && interface.ip().is_ipv4()
            })
            .map_or("localhost".to_owned(), |interface| interface.ip().to_string()),
        None => listener.ip().to_string(),
    })
}

/// Ignores `host` for a loopback listener, which is not reachable by any other name.
fn build_dashboard_url(site: &Site, host: Option<&str>, token: &Secret) -> Result<String> {
    let listener = site.config.http.listen;
    let host = resolve_host(listener, host.filter(|_| requires_tls(listener)))?;
    Ok(http::format_dashboard_url(listener, &host, token))
}
