//! The typed API behind every interface: HTTP, MQTT, the command line and the demo.
//!
//! A [`Request`] goes to [`dispatch()`], which answers a [`Query`] from a [`FleetView`] and passes a
//! [`HistoryQuery`] or a [`Command`] to the [`Backend`]. A [`Response`] is serialised only at a socket.

mod alerts;
mod buckets;
mod class;
mod client;
mod dispatch;
mod feature_ranking;
mod history;
mod host_backend;
mod label;
mod overview;
mod recall;
mod registry;
mod request;
mod site_lock;
mod slices;
mod status;
mod summary;
mod time;
mod timeline;
mod view;

pub use self::class::ClassEdit;
pub use self::client::{Client, Connection, retry_while_locked};
pub use self::dispatch::{Backend, dispatch};
pub use self::history::{HistoryContext, HistoryQuery};
pub use self::label::{
    LabelRequest, LabelResponse, MAX_LABEL_ENTRIES, MAX_LABEL_ROUNDS, ResolvedLabels, TargetValues,
    parse_label_requests, resolve_labels, validate_label_size,
};
pub use self::overview::{FleetStatus, FleetSummary, Overview};
pub use self::recall::RecallRequest;
pub use self::registry::{Endpoint, FleetRegistry};
pub use self::request::{
    ApiError, Command, Query, Reply, Request, RequestReceiver, RequestSender, Responder, Response,
    SiteCommand, SiteRequest, create_request_channel,
};
pub use self::site_lock::{SiteLock, SocketPath};
pub use self::status::{StatusResponse, build_status};
pub use self::time::TimeRange;
pub use self::view::{FleetView, ReplayState};
