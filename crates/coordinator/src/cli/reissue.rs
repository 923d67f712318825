//! `coordinator reissue`: a new server certificate from the fleet's CA.

use std::path::PathBuf;

use anyhow::{Result, bail};
use reticent_broker::identity::{self, BROKER_CERTIFICATE_FILE, CA_FILE, Error};

use crate::site::{Site, TLS_DIRECTORY};

/// Reissue the coordinator's certificate for a new name or address. Boards stay enrolled
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator reissue site
  coordinator reissue site --host hub.example.org")]
pub struct Args {
    /// The coordinator's directory
    dir: PathBuf,

    /// A host name or IP address to list besides this machine's own. Repeat it for several
    #[arg(long = "host", value_name = "NAME")]
    hosts: Vec<String>,

    /// Add a second CA, for a site that has no tls/ca.key
    #[arg(long)]
    new_ca: bool,
}

pub fn run(args: Args) -> Result<()> {
    let directory = Site::open(&args.dir)?.directory.join(TLS_DIRECTORY);
    let names = match identity::reissue(&directory, &args.hosts) {
        Err(Error::CaKeyMissing(_)) if args.new_ca => {
            identity::add_ca(&directory)?;
            println!("Added a CA to {}.", directory.join(CA_FILE).display());
            println!("Give that file to browsers and HTTP clients.");
            identity::reissue(&directory, &args.hosts)?
        }
        Err(error @ Error::CaKeyMissing(_)) => {
            bail!("{error}. Restore it, or pass --new-ca. Boards stay enrolled in both cases")
        }
        result => result?,
    };
    println!("Issued a certificate for {}.", Vec::from_iter(names).join(", "));
    println!("Restart the coordinator to use it.");
    let broker_certificate = directory.join(BROKER_CERTIFICATE_FILE);
    if broker_certificate.exists() {
        println!(
            "The broker keeps its previous certificate, so boards need no change. To switch it \
             too, copy {CA_FILE} to every board and MQTT application, and then delete {}.",
            broker_certificate.display()
        );
    }
    Ok(())
}
