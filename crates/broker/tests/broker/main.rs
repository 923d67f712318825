//! The broker and the client session, over real sockets on loopback.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

mod access;
mod bridge;
mod delivery;
mod external_broker;
mod fixtures;
mod limits;
mod log_capture;
mod logs;
mod mosquitto;
mod mqtt5;
mod robustness;
mod session;
mod slow_link;
mod third_party_clients;
mod tls;
