//! Ensures that one coordinator serves a fleet on a shared broker.
//!
//! Each coordinator publishes a claim to the fleet. It answers a newer claim with its own, and stops
//! when it receives an older one. After each connection it serves the fleet only once its claim has
//! come back from the broker and had time to be answered.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// The time that another coordinator has to answer a claim.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The interval at which a claim is repeated until it has come back, and afterwards.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error(
    "another coordinator on the broker serves this fleet. Remove one copy with `coordinator fleet DIR remove`, or stop the other and run `coordinator fleet DIR restart`"
)]
pub struct Conflict;

/// The smaller of two claims wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Claim {
    /// When the coordinator began to serve the fleet, or the maximum if it has not.
    since: Timestamp,
    /// Random, and different at each start.
    id: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Disconnected,
    AwaitingEcho,
    AwaitingAnswer,
    Serving,
}

/// What the caller must do when [`FleetClaim::deadline`] has passed.
#[derive(Debug, PartialEq)]
pub enum ClaimStep {
    /// Publish the claim again, because it has not come back.
    Retry,
    /// Begin to serve the fleet.
    Serve,
    /// Publish the claim again, for a coordinator that was unreachable.
    Renew,
}

#[derive(Debug)]
pub struct FleetClaim {
    claim: Claim,
    phase: Phase,
    deadline: Instant,
}

impl FleetClaim {
    pub fn new() -> Self {
        let claim = Claim { since: Timestamp::MAX, id: format!("{:08x}", fastrand::u32(..)) };
        FleetClaim { claim, phase: Phase::Disconnected, deadline: Instant::now() }
    }

    pub fn id(&self) -> &str {
        &self.claim.id
    }

    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether this coordinator has served the fleet since its start.
    fn has_served(&self) -> bool {
        self.claim.since != Timestamp::MAX
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.phase != Phase::Disconnected).then_some(self.deadline)
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self.claim).to_string()
    }

    /// The caller must publish the claim.
    pub fn handle_connect(&mut self) {
        self.enter_phase(Phase::AwaitingEcho, RETRY_INTERVAL);
    }

    pub fn handle_disconnect(&mut self) {
        self.phase = Phase::Disconnected;
    }

    /// Returns whether the caller must answer with its own claim.
    pub fn handle_message(&mut self, payload: &[u8]) -> Result<bool, Conflict> {
        let Ok(other) = serde_json::from_slice::<Claim>(payload) else { return Ok(false) };
        if other.id != self.claim.id {
            return if other < self.claim { Err(Conflict) } else { Ok(true) };
        }
        if self.phase == Phase::AwaitingEcho {
            self.enter_phase(Phase::AwaitingAnswer, ANSWER_TIMEOUT);
        }
        Ok(false)
    }

    pub fn handle_deadline(&mut self) -> ClaimStep {
        if self.phase == Phase::AwaitingEcho {
            self.handle_connect();
            return ClaimStep::Retry;
        }
        let step = if self.is_serving() { ClaimStep::Renew } else { ClaimStep::Serve };
        self.claim.since = if self.has_served() { self.claim.since } else { Timestamp::now() };
        self.enter_phase(Phase::Serving, RENEWAL_INTERVAL);
        step
    }

    fn enter_phase(&mut self, phase: Phase, duration: Duration) {
        (self.phase, self.deadline) = (phase, Instant::now() + duration);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receive_claim(receiver: &mut FleetClaim, sender: &FleetClaim) -> Option<bool> {
        receiver.handle_message(sender.encode().as_bytes()).ok()
    }

    #[test]
    fn exactly_one_of_two_contenders_continues() {
        let (mut first, mut second) = (FleetClaim::new(), FleetClaim::new());
        let mut results = [receive_claim(&mut first, &second), receive_claim(&mut second, &first)];
        results.sort();
        assert_eq!(results, [None, Some(true)]);
    }

    #[test]
    fn serving_requires_echo_and_outranks_contenders_after_reconnect() {
        let (mut owner, mut contender) = (FleetClaim::new(), FleetClaim::new());
        owner.handle_connect();
        assert_eq!(owner.handle_deadline(), ClaimStep::Retry);
        let echo = owner.encode();
        assert!(!owner.handle_message(echo.as_bytes()).unwrap());
        assert_eq!(owner.handle_deadline(), ClaimStep::Serve);
        owner.handle_disconnect();
        owner.handle_connect();
        assert!(!owner.is_serving());
        assert_eq!(receive_claim(&mut owner, &contender), Some(true));
        assert_eq!(receive_claim(&mut contender, &owner), None);
    }
}
