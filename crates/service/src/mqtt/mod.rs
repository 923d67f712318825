//! An MQTT 3.1.1 client that reconnects automatically. It uses clean sessions, and QoS 1 except on
//! the topics of [`Options::qos_0_filters`].
//!
//! The connection runs in its own task, so a busy caller does not delay keep-alive pings. Messages
//! can be lost when a connection breaks or a queue is full. [`Session::discards`] counts them, and
//! callers that need reliable delivery use application-level acknowledgements.

mod address;
mod connection;
mod discards;
mod driver;
mod error;
mod keep_alive;
mod message;
mod meter;
mod options;
mod reconnect;
mod session;
mod transport;

pub use self::address::{Address, AddressError};
pub use self::discards::Discards;
pub use self::message::{Event, packet_size};
pub use self::meter::Meter;
pub use self::options::{BrokerSettings, Login, MAX_PACKET_BYTES, Options, Will};
pub use self::session::Session;
pub use self::transport::probe_transport;
