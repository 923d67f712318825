//! Starts and stops the task of each fleet, and restarts a fleet that has failed.

use std::collections::BTreeMap;
use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::FutureExt;
use futures_util::future::join_all;
use reticent_protocol::Name;
use reticent_service::{Backoff, logs, systemd};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, Span, error, info};

use super::claim::Conflict;
use super::context::SiteContext;
use super::event_loop;
use crate::api::{self, ApiError, Endpoint, RequestReceiver, Responder, Response, SiteCommand};
use crate::site::STATE_DIRECTORY;

const RESTART_BACKOFF: Backoff =
    Backoff { min: Duration::from_secs(2), max: Duration::from_secs(60) };
/// How long a command waits for a fleet to stop. Other commands wait meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// In a fleet's state directory, marks a copy that another coordinator has superseded.
const CONFLICT_FILE: &str = "conflict";

pub struct Supervisor {
    context: Arc<SiteContext>,
    logged_fleet: Option<String>,
    tasks: BTreeMap<Name, FleetTask>,
    /// Receives the error of the last fleet, once all have failed.
    failure_sender: mpsc::UnboundedSender<anyhow::Error>,
}

struct FleetTask {
    stop_sender: watch::Sender<bool>,
    handle: JoinHandle<Result<()>>,
}

impl Supervisor {
    pub fn new(
        context: Arc<SiteContext>,
        logged_fleet: Option<&str>,
        failure_sender: mpsc::UnboundedSender<anyhow::Error>,
    ) -> Self {
        let logged_fleet = logged_fleet.map(str::to_owned);
        Supervisor { context, logged_fleet, tasks: BTreeMap::new(), failure_sender }
    }

    pub fn start_all_fleets(&mut self) -> Result<()> {
        // All are registered first, so that an early failure does not look like that of every fleet.
        let fleets = self.context.site.list_fleets()?.into_iter();
        let fleets =
            Vec::from_iter(fleets.map(|fleet| (register_fleet(&self.context, &fleet), fleet)));
        fleets.into_iter().for_each(|(requests, fleet)| self.spawn_fleet(fleet, requests));
        self.report_fleet_count();
        Ok(())
    }

    pub async fn stop_all_fleets(&mut self) -> Result<()> {
        self.tasks.values().for_each(|task| _ = task.stop_sender.send_replace(true));
        let handles = std::mem::take(&mut self.tasks).into_values().map(|task| task.handle);
        join_all(handles).await.into_iter().try_for_each(|result| result?)
    }

    pub async fn execute(&mut self, command: SiteCommand, responder: Responder) {
        let result = match command {
            SiteCommand::RestartFleets(fleets) => self.restart_fleets(fleets).await,
            SiteCommand::StopFleet(fleet) => self.remove_fleet(&fleet).await,
        };
        self.context.reauthenticate_clients();
        self.report_fleet_count();
        responder.send(result.map(|()| Response::Empty).map_err(ApiError::from));
    }

    async fn restart_fleets(&mut self, fleets: Vec<Name>) -> Result<()> {
        for fleet in fleets {
            self.stop_fleet(&fleet).await?;
            // The fleet reports an error when it starts.
            _ = self.context.load_members(Some(&fleet));
            _ = fs::remove_file(build_conflict_path(&self.context, &fleet));
            self.spawn_fleet(fleet.clone(), register_fleet(&self.context, &fleet));
        }
        Ok(())
    }

    async fn remove_fleet(&mut self, fleet: &Name) -> Result<()> {
        self.stop_fleet(fleet).await?;
        self.context.fleets.remove(fleet);
        self.context.access.set_members(Some(fleet), BTreeMap::new());
        self.create_span(fleet)
            .in_scope(|| info!(event = "fleet_removed", "stopped serving {fleet}"));
        Ok(())
    }

    async fn stop_fleet(&mut self, fleet: &Name) -> Result<()> {
        let Some(task) = self.tasks.get_mut(fleet) else { return Ok(()) };
        task.stop_sender.send_replace(true);
        let message = format!("{fleet} is stopped; run `coordinator fleet DIR restart {fleet}`");
        self.context.fleets.insert(fleet.clone(), Endpoint::Suspended(message));
        let result = timeout(STOP_TIMEOUT, &mut task.handle).await.with_context(|| {
            format!("{fleet} has not stopped within {STOP_TIMEOUT:?}; see the log, and try again")
        })?;
        self.tasks.remove(fleet);
        result?.with_context(|| format!("cannot stop {fleet}"))
    }

    fn spawn_fleet(&mut self, fleet: Name, requests: RequestReceiver) {
        let (stop_sender, stop_receiver) = watch::channel(false);
        let (context, failure_sender) = (self.context.clone(), self.failure_sender.clone());
        let task = supervise_fleet(context, fleet.clone(), requests, stop_receiver, failure_sender);
        let handle = tokio::spawn(task.instrument(self.create_span(&fleet)));
        self.tasks.insert(fleet, FleetTask { stop_sender, handle });
    }

    fn create_span(&self, fleet: &Name) -> Span {
        let is_logged = self.logged_fleet.as_deref() == Some(fleet.as_str());
        if is_logged { Span::none() } else { logs::create_fleet_span(fleet.as_str()) }
    }

    /// The only fleet of a site reports its own state instead.
    fn report_fleet_count(&self) {
        if self.tasks.len() != 1 {
            systemd::notify_status(&format!("serving {} fleets", self.tasks.len()));
        }
    }
}

fn build_conflict_path(context: &SiteContext, fleet: &Name) -> PathBuf {
    context.site.build_fleet_directory(fleet).join(STATE_DIRECTORY).join(CONFLICT_FILE)
}

fn register_fleet(context: &SiteContext, fleet: &Name) -> RequestReceiver {
    let (sender, requests) = api::create_request_channel();
    context.fleets.insert(fleet.clone(), Endpoint::Running(sender));
    requests
}

/// Runs `fleet` until `stop` is set. Returns an error only if its last commit fails.
async fn supervise_fleet(
    context: Arc<SiteContext>,
    fleet: Name,
    mut requests: RequestReceiver,
    mut stop: watch::Receiver<bool>,
    failure_sender: mpsc::UnboundedSender<anyhow::Error>,
) -> Result<()> {
    let (conflict_path, mut failure_count) = (build_conflict_path(&context, &fleet), 0);
    loop {
        let start_time = Instant::now();
        let run = async {
            ensure!(!conflict_path.exists(), Conflict);
            event_loop::run_fleet(&context, &fleet, &mut requests, stop.clone()).await
        };
        let result = AssertUnwindSafe(run).catch_unwind().await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("it panicked; report this as a bug")));
        let error = match result {
            Err(error) if !*stop.borrow() => error,
            result => return result,
        };
        // If this fails, the records stay in the journal for the next start.
        _ = block_in_place(|| context.lock.recover_fleet(&fleet));
        let message = format!("{error:#}");
        if error.is::<Conflict>() {
            _ = fs::write(&conflict_path, "");
            error!(event = "fleet_conflict", error = message, "{fleet} is not served: {error}");
            context.fleets.insert(fleet, Endpoint::Suspended(message.clone()));
            refuse_requests(requests, &message);
            return Ok(());
        }
        context.fleets.insert(fleet.clone(), Endpoint::Failed(message.clone()));
        refuse_requests(requests, &message);
        if context.fleets.has_only_failed_fleets() {
            _ = failure_sender.send(error);
            return Ok(());
        }
        error!(
            event = "fleet_failed",
            error = message,
            "{fleet} has failed, and will be restarted: {error:#}"
        );
        failure_count =
            if start_time.elapsed() > RESTART_BACKOFF.max { 0 } else { failure_count + 1 };
        tokio::select! {
            () = sleep(RESTART_BACKOFF.compute_delay(failure_count)) => {}
            _ = stop.changed() => return Ok(()),
        }
        requests = register_fleet(&context, &fleet);
    }
}

fn refuse_requests(mut requests: RequestReceiver, message: &str) {
    while let Ok((_, responder)) = requests.try_recv() {
        responder.send(Err(ApiError::unavailable(message)));
    }
}
