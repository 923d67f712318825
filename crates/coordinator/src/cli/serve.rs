//! `coordinator serve`: runs the daemon.

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use reticent_protocol::Name;
use reticent_service::logs;
use tracing::Level;

use crate::daemon;
use crate::site::Site;

/// Run the coordinator daemon
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  coordinator serve site
  RETICENT_LOG=debug COORDINATOR_HTTP__LISTEN=0.0.0.0:8088 coordinator serve site")]
pub struct Args {
    /// The site directory, created by `coordinator init`
    #[arg(value_name = "DIR", default_value = ".")]
    site_directory: PathBuf,
}

/// A model is allocated on one thread and freed on another. By default glibc has several arenas, and
/// the memory that is freed in one cannot be used by the threads of another.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "std does not wrap mallopt")]
fn use_single_malloc_arena() {
    // SAFETY: it takes no pointer, and no other thread has been started.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn run(args: Args) -> Result<()> {
    #[cfg(target_env = "gnu")]
    use_single_malloc_arena();
    // Logging starts before `site` is unwrapped, so that invalid settings are logged.
    let site = Site::open(&args.site_directory);
    let only_fleet = site.as_ref().ok().and_then(|site| site.list_fleets().ok()?.try_into().ok());
    let logged_fleet = only_fleet.as_ref().map(|[fleet]: &[Name; 1]| fleet.as_str());
    logs::init(Level::INFO, logged_fleet.map(|fleet| ("fleet", fleet)).as_slice())?;
    // With two workers, a fleet that is busy cannot cause keep-alive timeouts.
    let worker_count = thread::available_parallelism().map_or(1, NonZero::get).max(2);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(worker_count)
        .enable_all()
        .build()?;
    let result = runtime.block_on(daemon::serve(site?, logged_fleet));
    // Does not wait for a thread that is blocked, such as one that resolves a host name.
    runtime.shutdown_background();
    result
}
