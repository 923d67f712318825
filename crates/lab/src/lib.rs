//! Simulation of a fleet in virtual time, and its reports.
//!
//! [`Scenario::replay`] replays a table through the coordinator's state machine and any
//! [`Devices`]: agent state machines in this process, or real agents behind a broker.

mod baselines;
pub mod comparison;
mod devices;
mod evaluation;
mod labeller;
mod replay;
mod report;
mod scenario;
pub mod site;
mod wire;

pub use baselines::Baselines;
pub use devices::{DeviceInput, Devices, FrameSnapshot, SimulatedDevices};
pub use evaluation::compute_auroc;
pub use labeller::{LabelSchedule, SpanSelection};
pub use report::{ClassReport, DeviceReport, Report};
pub use reticent_protocol::Traffic;
pub use scenario::{Scenario, SimulationConfig};
pub use wire::WireReport;
