//! `demo --watch`: paces a replay in real time, and serves the dashboard for it.
//!
//! The replay advances one frame at a time. Between frames, this module advances the displayed
//! round and dispatches API requests.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use reticent_broker::token::{self, TokenHash};
use reticent_fusion::Prediction;
use reticent_lab::{DeviceInput, Devices, FrameSnapshot, Scenario};
use reticent_model::Label;
use reticent_protocol::{Name, Round, Traffic};
use reticent_service::shutdown;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep_until};

use crate::api::{
    self, Backend, Command, Endpoint, FleetRegistry, FleetView, LabelRequest, LabelResponse,
    ReplayState, RequestReceiver, ResolvedLabels, Responder, Response,
};
use crate::daemon::http;
use crate::host::{FleetMetadata, LabelSpan, LabelSummary, Trend, TrendPoint};
use crate::site::Scope;
use crate::storage::History;

/// The number of past rounds that the dashboard can show.
const HISTORY_ROUNDS: usize = 100_000;

/// Wraps `devices`, and serves the API between frames.
pub struct WatchedDevices<D> {
    devices: D,
    state: DisplayState,
    /// The real time for which each round is displayed.
    round_interval: Duration,
    next_round_at: Instant,
    requests: RequestReceiver,
    shutdown_signal: Pin<Box<dyn Future<Output = ()>>>,
    runtime: Runtime,
}

struct DisplayState {
    fleet: Name,
    metadata: FleetMetadata,
    trend: Trend,
    /// The first round that has not been displayed.
    current_round: Round,
    /// The labels that were posted since the last frame.
    posted_labels: Vec<(Round, Label)>,
}

/// The replay between two frames.
struct ReplayBackend<'a> {
    state: &'a mut DisplayState,
    snapshot: FrameSnapshot<'a>,
}

impl<D> WatchedDevices<D> {
    /// Serves the dashboard on `port` of the loopback interface.
    pub fn start(
        scenario: &Scenario,
        devices: D,
        port: u16,
        rounds_per_second: f64,
    ) -> Result<Self> {
        // Connections run on a worker thread, so that the page loads while this thread trains.
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let shutdown_signal =
            runtime.block_on(async { shutdown::listen_for_signals().map(Box::pin) })?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let listener = runtime.block_on(TcpListener::bind(address)).with_context(|| {
            format!("cannot listen on {address}. Free the port, or set another --http-port")
        })?;
        let token = token::generate()?;
        let url =
            http::format_dashboard_url(listener.local_addr()?, &address.ip().to_string(), &token);
        eprintln!("The dashboard: {url}");
        let token_hash = TokenHash::from_token(&token);
        let (sender, requests) = api::create_request_channel();
        let (fleets, own_fleet) = (FleetRegistry::default(), Scenario::topics().0);
        fleets.insert(own_fleet.clone(), Endpoint::Running(sender));
        let find_scope =
            Arc::new(move |token: &_| token_hash.verifies(token).then_some(Scope::All));
        let router = http::build_router(http::ServerState { fleets, own_fleet, find_scope });
        runtime.spawn(http::accept_connections(listener, None, router));
        Ok(WatchedDevices {
            devices,
            state: DisplayState {
                fleet: Scenario::topics().0,
                metadata: FleetMetadata::new(scenario.plan()),
                trend: Trend::default(),
                current_round: Round(0),
                posted_labels: Vec::new(),
            },
            round_interval: Duration::from_secs_f64(1.0 / rounds_per_second),
            next_round_at: Instant::now(),
            requests,
            shutdown_signal,
            runtime,
        })
    }
}

impl<D: Devices> Devices for WatchedDevices<D> {
    fn step(&mut self, now: Duration, inputs: Vec<DeviceInput>) -> Result<Vec<Vec<Bytes>>> {
        self.devices.step(now, inputs)
    }

    fn publish(&mut self, prediction: &Prediction) -> Result<()> {
        self.devices.publish(prediction)
    }

    fn traffic(&mut self) -> Result<Vec<Traffic>> {
        self.devices.traffic()
    }

    fn history_rounds(&self) -> usize {
        HISTORY_ROUNDS
    }

    fn pause(&mut self, snapshot: FrameSnapshot) -> Result<Vec<(Round, Label)>> {
        let mut backend = ReplayBackend { state: &mut self.state, snapshot };
        backend.record_frame();
        if snapshot.is_last {
            eprintln!("The table has been played. The dashboard stays up until Ctrl-C.");
        }
        // The display does not speed up to recover the time that training took.
        self.next_round_at = self.next_round_at.max(Instant::now());
        self.runtime.block_on(async {
            while backend.state.posted_labels.is_empty()
                && (snapshot.is_last || backend.state.current_round < snapshot.next_round)
            {
                tokio::select! {
                    () = &mut self.shutdown_signal => {
                        ensure!(snapshot.is_last, "interrupted");
                        break;
                    }
                    Some((request, responder)) = self.requests.recv() => {
                        api::dispatch(&mut backend, request, responder);
                    }
                    () = sleep_until(self.next_round_at), if !snapshot.is_last => {
                        backend.state.current_round = backend.state.current_round + 1;
                        self.next_round_at += self.round_interval;
                    }
                }
            }
            Ok(std::mem::take(&mut backend.state.posted_labels))
        })
    }
}

impl Backend for ReplayBackend<'_> {
    fn view(&mut self) -> FleetView<'_, impl History> {
        let is_finished = self.snapshot.is_last;
        FleetView {
            fleet: &self.state.fleet,
            now: self.now(),
            fusion: self.snapshot.fusion,
            history: self.snapshot.archive,
            metadata: &self.state.metadata,
            trend: &self.state.trend,
            is_broker_connected: true,
            replay: Some(if is_finished { ReplayState::Finished } else { ReplayState::Playing }),
        }
    }

    fn execute(&mut self, command: Command, responder: Responder) {
        let result = match command {
            Command::Label(requests) => self.accept_labels(&requests).map(Response::Labelled),
            _ => Err(anyhow!("this command requires a site, and is not available in a replay")),
        };
        responder.send(result.map_err(Into::into));
    }
}

impl ReplayBackend<'_> {
    fn now(&self) -> Duration {
        self.snapshot.fusion.plan().timing.start_of(self.state.current_round)
    }

    fn record_frame(&mut self) {
        let fusion = self.snapshot.fusion;
        if let Some((_, model)) = fusion.model() {
            self.state.metadata.add_model_classes(model);
        }
        let status = fusion.build_status(self.now());
        if let Some(point) = TrendPoint::from_status(self.state.current_round, &status) {
            self.state.trend.record_point(point);
        }
    }

    fn accept_labels(&mut self, requests: &[LabelRequest]) -> Result<LabelResponse> {
        ensure!(!self.snapshot.is_last, "the replay has finished, and accepts no more labels");
        let ResolvedLabels { spans, new_classes } = api::resolve_labels(&self.view(), requests)?;
        ensure!(spans.iter().all(|span| span.label.is_some()), "a replay cannot clear labels");
        let open_round = self.snapshot.fusion.next_round().unwrap_or(self.state.current_round);
        let mut summary = LabelSummary::default();
        for span in &spans {
            summary.record_span(span, open_round, self.snapshot.archive);
        }
        // Labels of future rounds would evict the current rounds from the bounded archive.
        ensure!(summary.ahead == 0, "a replay accepts labels only for rounds before {open_round}");
        self.state.metadata.classes.extend_from_slice(&new_classes);
        self.state.posted_labels.extend(spans.iter().flat_map(LabelSpan::expand));
        Ok(LabelResponse { summary, new_classes })
    }
}
