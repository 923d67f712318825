//! The request and response types, and the channel that carries them to the event loop.

use std::fmt::Display;

use reticent_fusion::{Alert, LabelQuery, Prediction};
use reticent_protocol::{ModelVersion, Name};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::class::{ClassEdit, ClassEditResponse};
use super::history::HistoryQuery;
use super::label::{LabelRequest, LabelResponse};
use super::overview::Overview;
use super::recall::{RecallRequest, RecallResponse};
use super::slices::SliceSeries;
use super::status::StatusResponse;
use super::summary::Summary;
use super::timeline::{LabelRun, TimelinePage};
use crate::host::{Rollback, TrendPoint};

const CHANNEL_CAPACITY: usize = 64;

/// A request on the control socket.
#[derive(Debug, Serialize, Deserialize)]
pub enum SiteRequest {
    Fleet(Name, Request),
    /// Brings the fleet's database up to date with the journal.
    Flush(Name),
    Overview,
    /// Reloads the members of these fleets. `None` stands for the applications of all fleets.
    ReloadMembers(Vec<Option<Name>>),
    Command(SiteCommand),
}

/// Changes which fleets the daemon serves.
#[derive(Debug, Serialize, Deserialize)]
pub enum SiteCommand {
    /// Starts these fleets, after stopping any that are running.
    RestartFleets(Vec<Name>),
    StopFleet(Name),
}

/// A request to one fleet.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Query(Query),
    History(HistoryQuery),
    Command(Command),
}

/// A read-only request. It is answered immediately.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Query {
    /// Always succeeds, which shows that the event loop is running.
    Health,
    /// Fails while the coordinator is not connected to its broker.
    Readiness,
    Status,
    LabelQueries,
    Trend,
}

/// A request that changes state. It is answered after the change is committed.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Stores all of the labels, or none.
    Label(Vec<LabelRequest>),
    EditClass(ClassEdit),
    /// Asks the devices for every slice of a span.
    Recall(RecallRequest),
    /// Publishes this model version again. The default is the previous version.
    Rollback(Option<ModelVersion>),
    RetireDevice(Name),
    /// Commits to the database, and not only to the journal.
    Flush,
}

/// Serialises as the JSON body of the corresponding HTTP response.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Response {
    Empty,
    Status(Box<StatusResponse>),
    Overview(Overview),
    Alerts(Vec<Alert>),
    Predictions(Vec<Prediction>),
    Slices(SliceSeries),
    Summary(Summary),
    LabelQueries(Vec<LabelQuery>),
    Trend(Vec<TrendPoint>),
    Timeline(TimelinePage),
    Labels(Vec<LabelRun>),
    Labelled(LabelResponse),
    ClassEdited(ClassEditResponse),
    Recalled(RecallResponse),
    RolledBack(Rollback),
}

impl Response {
    /// Unwraps the response to [`Query::Status`].
    pub fn into_status(self) -> Box<StatusResponse> {
        let Response::Status(status) = self else { unreachable!("expected Response::Status") };
        status
    }
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum ApiError {
    /// The request is invalid, and would fail again.
    #[error("{0}")]
    Invalid(String),
    /// The request may succeed later.
    #[error("{0}")]
    Unavailable(String),
}

impl ApiError {
    pub fn unavailable(message: impl Display) -> Self {
        ApiError::Unavailable(message.to_string())
    }

    pub fn shutting_down() -> Self {
        ApiError::unavailable("the coordinator or the fleet is shutting down")
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        ApiError::Invalid(format!("{error:#}"))
    }
}

pub type Reply = Result<Response, ApiError>;

/// Delivers the reply to one request.
#[derive(Debug)]
pub struct Responder(oneshot::Sender<Reply>);

impl Responder {
    /// Returns a responder, and the receiver of its reply.
    pub fn channel() -> (Self, oneshot::Receiver<Reply>) {
        let (sender, receiver) = oneshot::channel();
        (Responder(sender), receiver)
    }

    pub async fn wait_for_disconnect(&mut self) {
        self.0.closed().await;
    }

    /// Discards `reply` if the client has disconnected.
    pub fn send(self, reply: Reply) {
        _ = self.0.send(reply);
    }
}

pub type RequestReceiver<T = Request> = mpsc::Receiver<(T, Responder)>;

/// Sends requests from connection tasks to an event loop.
#[derive(Debug)]
pub struct RequestSender<T = Request>(mpsc::Sender<(T, Responder)>);

impl<T> Clone for RequestSender<T> {
    fn clone(&self) -> Self {
        RequestSender(self.0.clone())
    }
}

pub fn create_request_channel<T>() -> (RequestSender<T>, RequestReceiver<T>) {
    let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
    (RequestSender(sender), receiver)
}

impl<T> RequestSender<T> {
    pub async fn send(&self, request: T) -> Reply {
        let (responder, reply) = Responder::channel();
        self.0.send((request, responder)).await.map_err(|_| ApiError::shutting_down())?;
        reply.await.map_err(|_| ApiError::shutting_down())?
    }
}
