//! The handshake state of one connection to the broker.

use std::time::Duration;

use crate::outbox::apply_backoff;

/// The time after which an unanswered hello is first retransmitted.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Tracks whether the coordinator has accepted the device, and when the next hello is due.
#[derive(Debug)]
pub struct Connection {
    is_accepted: bool,
    /// An accepted device continues to report while a hello is pending.
    next_hello_at: Option<Duration>,
    /// Whether the weights changed since the last hello, so that accepting that one is not enough.
    is_hello_outdated: bool,
    /// The number of hellos since the device was last accepted.
    attempt_count: u32,
}

impl Connection {
    /// A connection whose first hello is due at `hello_at`.
    pub fn new(hello_at: Duration) -> Self {
        let next_hello_at = Some(hello_at);
        Connection { is_accepted: false, next_hello_at, is_hello_outdated: false, attempt_count: 0 }
    }

    pub fn is_accepted(&self) -> bool {
        self.is_accepted
    }

    pub fn next_hello_at(&self) -> Option<Duration> {
        self.next_hello_at
    }

    /// Returns whether to send a hello at `now`, and if so schedules its retransmission.
    pub fn poll_hello(&mut self, now: Duration) -> bool {
        let is_due = self.next_hello_at.is_some_and(|deadline| deadline <= now);
        if is_due {
            self.next_hello_at = Some(now + apply_backoff(HELLO_TIMEOUT, self.attempt_count));
            self.is_hello_outdated = false;
            self.attempt_count = self.attempt_count.saturating_add(1);
        }
        is_due
    }

    pub fn handle_accept(&mut self) {
        (self.is_accepted, self.attempt_count) = (true, 0);
        self.next_hello_at.take_if(|_| !self.is_hello_outdated);
    }

    /// Returns to the unaccepted state, and retries after the hello timeout.
    pub fn restart_handshake(&mut self, now: Duration) {
        *self = Connection::new(now + HELLO_TIMEOUT);
    }

    /// Makes a hello due at `now`, unless one is scheduled.
    pub fn request_hello(&mut self, now: Duration) {
        self.next_hello_at.get_or_insert(now);
    }

    /// Schedules a hello that announces the current weights. The delay prevents a tight loop with a
    /// coordinator that sends invalid weights.
    pub fn announce_weights(&mut self, now: Duration) {
        self.request_hello(now + HELLO_TIMEOUT);
        self.is_hello_outdated = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hello_backs_off_until_accepted() {
        let mut connection = Connection::new(Duration::ZERO);
        let sent_at = (0..250).filter(|&second| connection.poll_hello(Duration::from_secs(second)));
        assert_eq!(Vec::from_iter(sent_at), [0, 10, 30, 70, 150, 230]);
        connection.handle_accept();
        assert_eq!(connection.next_hello_at(), None);
    }

    #[test]
    fn late_accept_keeps_weight_announcement() {
        let mut connection = Connection::new(Duration::ZERO);
        connection.poll_hello(Duration::ZERO);
        connection.announce_weights(Duration::ZERO);
        connection.handle_accept();
        assert_eq!(connection.next_hello_at(), Some(HELLO_TIMEOUT));
    }
}
