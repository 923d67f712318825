//! The fleet's devices: their sessions, the evidence that they send, and the commands sent to them.

mod acks;
mod device;
pub mod health;
mod ingest;
pub mod pending_recalls;
mod registry;
mod session;
mod weight_sync;

pub use self::device::{Device, EvidenceUse};
pub use self::health::Fault;
pub use self::ingest::Ingest;
pub use self::pending_recalls::{MAX_RECALL_ROUNDS, Urgency};
pub use self::registry::{DeviceRegistry, MAX_DEVICES, Received};
