//! The daemon: one event loop for each fleet, and the network interfaces that they share.

mod claim;
mod committer;
mod context;
mod control;
mod event_loop;
mod history_reader;
mod home_assistant;
pub mod http;
mod mqtt_status;
mod outputs;
mod pending_labels;
mod reference;
mod supervisor;
mod training;
mod transport;

use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use reticent_service::shutdown;
use reticent_service::storage::{self, ErrorKind};
use reticent_service::systemd::{self, Watchdog};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::sleep;

use self::context::SiteContext;
use self::control::ControlSocket;
use self::supervisor::Supervisor;
use crate::api::{Connection, FleetRegistry, Query};
use crate::site::Site;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// Runs the daemon until it receives SIGTERM or SIGINT, or every fleet has failed. `logged_fleet` is
/// the fleet that log events already name. The runtime must be multi-threaded.
pub async fn serve(site: Site, logged_fleet: Option<&str>) -> Result<()> {
    let mut shutdown_signal = pin!(shutdown::listen_for_signals()?);
    reticent_broker::raise_open_file_limit();
    storage::set_lock_sleep(|duration| block_in_place(|| thread::sleep(duration)));
    let Connection::Local(lock) = Connection::open(&site)? else {
        bail!("{}: {}", site.directory.display(), ErrorKind::InUse)
    };
    let context = Arc::new(SiteContext::start(site, *lock)?);
    let (failure_sender, mut failures) = mpsc::unbounded_channel();
    let mut supervisor = Supervisor::new(context.clone(), logged_fleet, failure_sender);
    let listener = http::HttpListener::bind(&context.site).await?;
    supervisor.start_all_fleets()?;
    listener.serve(&context.site, context.access.clone(), context.fleets.clone());
    let (control_socket, mut commands) = ControlSocket::listen(context.clone())?;
    tokio::spawn(notify_systemd(context.fleets.clone()));

    let result = loop {
        tokio::select! {
            () = &mut shutdown_signal => break Ok(()),
            Some(error) = failures.recv() => break Err(error),
            Some((command, responder)) = commands.recv() => supervisor.execute(command, responder).await,
        }
    };
    systemd::notify_stopping();
    drop(control_socket);
    let stop_result = supervisor.stop_all_fleets().await;
    context.close().await;
    result.and(stop_result)
}

/// Reports readiness, and then resets the watchdog, for as long as an event loop responds.
async fn notify_systemd(fleets: FleetRegistry) {
    let wait_for_response = async || {
        while fleets.run_probe(Query::Health).await.is_err() {
            sleep(PROBE_INTERVAL).await
        }
    };
    wait_for_response().await;
    systemd::notify_ready();
    let mut watchdog = Watchdog::from_environment();
    loop {
        watchdog.send_keepalive().await;
        wait_for_response().await;
    }
}
