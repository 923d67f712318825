//! The check of the connection to the coordinator.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reticent_edge::Store;
use reticent_protocol::{DownlinkMessage, UplinkMessage, decode, encode};
use reticent_service::clock::Clock;
use reticent_service::mqtt::{Event, Options, Session, probe_transport};
use reticent_service::tls::Trust;
use tokio::time::timeout;

use super::warning_capture::WarningCapture;
use crate::settings::Settings;
use crate::store::SqliteStore;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A coordinator acknowledges every fourth frame, so a working link stays far below this number.
const MAX_UNACKNOWLEDGED_FRAMES: u64 = 16;
/// Above `MAX_UNACKNOWLEDGED_FRAMES`, a backlog is tolerated for this long, because frames may be
/// only milliseconds apart.
const MAX_BACKLOG_AGE: Duration = Duration::from_mins(5);

/// `running_store` is the store of an agent that is running.
///
/// Only the embedded broker is known to allow a second connection for the same user. Mosquitto with
/// `use_username_as_clientid` would disconnect the running agent.
pub async fn check_coordinator(
    settings: &Settings,
    running_store: Option<&SqliteStore>,
) -> Result<String> {
    let options = settings.build_mqtt_options()?;
    match running_store {
        Some(store) if !matches!(options.trust, Trust::Fleet(_)) => {
            check_without_login(&options, store).await
        }
        _ => request_time(settings, options).await,
    }
}

/// Checks that the broker is reachable, and that the running agent's frames are acknowledged.
async fn check_without_login(options: &Options, store: &SqliteStore) -> Result<String> {
    let broker = &options.address;
    let probe = timeout(RESPONSE_TIMEOUT, probe_transport(options)).await;
    probe.map_err(Into::into).flatten().with_context(|| format!("cannot connect to {broker}"))?;

    let outbox = store.outbox_range();
    let frame_count = outbox.end - outbox.start;
    let age = compute_backlog_age(store).unwrap_or_default();
    ensure!(
        frame_count <= MAX_UNACKNOWLEDGED_FRAMES || age <= MAX_BACKLOG_AGE,
        "{broker} is reachable, but the running agent has {frame_count} unacknowledged frames from \
         the last {} s; see its log, and check that the coordinator is running",
        age.as_secs()
    );
    Ok(format!(
        "{broker} is reachable, and the running agent has {frame_count} unacknowledged frames; \
         the login is not tested, because that could disconnect the agent"
    ))
}

/// Returns the time from the oldest frame in the outbox to the newest stored round.
fn compute_backlog_age(store: &SqliteStore) -> Option<Duration> {
    let timing = store.load_state()?.timing()?;
    let oldest_round = store.load_frame(store.outbox_range().start)?.last_round;
    timing.start_of(store.newest_round()?).checked_sub(timing.start_of(oldest_round))
}

/// Sends a clock request, which the coordinator answers without registering the device.
async fn request_time(settings: &Settings, mut options: Options) -> Result<String> {
    let mut warnings = WarningCapture::start();
    let (broker, clock) = (&settings.broker, Clock::new(&settings.clock)?);
    options.client_id.push_str(".check");
    let mut session = Session::start(options)?;
    let mut timeout_message = format!("{broker} does not respond; check the address and firewall");
    let response = timeout(RESPONSE_TIMEOUT, async {
        loop {
            tokio::select! {
                Some(warning) = warnings.messages.recv() => bail!(warning),
                event = session.next_event() => match event {
                    Event::Message { payload, .. } => return Ok(payload),
                    Event::Disconnected => {}
                    Event::Connected => {
                        let request = UplinkMessage::Clock { device_time: clock.now() };
                        session.publish(settings.uplink(), encode(&request));
                        timeout_message = format!(
                            "{broker} accepted the login, but no coordinator responds; check that \
                             it is running, and check `fleet` and `name`"
                        );
                    }
                },
            }
        }
    });
    let response = response.await.map_err(|_| anyhow!(timeout_message))??;
    session.close().await;
    decode::<DownlinkMessage>(&response).context("cannot decode its response")?;
    Ok(format!("responds through {broker}"))
}
