//! Maps HTTP requests to API requests.
//!
//! A handler authenticates by extracting a [`Scope`], or the [`RequestSender`] of a fleet.

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, header};
use axum::response::{self, IntoResponse};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::extractors::{Body, HttpError, HttpResult, MAX_BODY_BYTES, Parameters, ServerState};
use super::{assets, metrics};
use crate::api::{
    ApiError, Command, FleetStatus, HistoryQuery, Overview, Query, Request, RequestSender,
    Response, parse_label_requests,
};
use crate::site::Scope;

type JsonResult = HttpResult<Json<Response>>;

pub fn build_router(state: ServerState) -> Router {
    let fleet_routes = Router::new()
        .route("/status", get(|sender| send_query(sender, Query::Status)))
        .route("/alerts", route_history(HistoryQuery::Alerts))
        .route("/wanted", get(|sender| send_query(sender, Query::LabelQueries)))
        .route("/trend", get(|sender| send_query(sender, Query::Trend)))
        .route("/predictions", route_history(HistoryQuery::Predictions))
        .route("/slices", route_history(HistoryQuery::Slices))
        .route("/summary", route_history(HistoryQuery::Summary))
        .route("/timeline", route_history(HistoryQuery::Timeline))
        .route("/labels", route_history(HistoryQuery::Labels))
        .route("/labels", post(store_labels))
        .route("/classes/{operation}", post(edit_class))
        .route("/recall", post(recall_span));
    Router::new()
        .nest("/fleets/{fleet}", fleet_routes.clone().route("/metrics", get(export_fleet_metrics)))
        .merge(fleet_routes)
        .route("/fleets", get(list_fleets))
        .route("/metrics", get(export_site_metrics))
        .route("/health", get(|state| run_probe(state, Query::Health)))
        .route("/ready", get(|state| run_probe(state, Query::Readiness)))
        .merge(assets::build_router())
        .layer(middleware::map_response(add_security_headers))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(state)
}

async fn add_security_headers(response: response::Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, assets::CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

/// Returns a GET handler that passes the parsed query string to `build_query`.
fn route_history<T: DeserializeOwned + Send + 'static>(
    build_query: fn(T) -> HistoryQuery,
) -> MethodRouter<ServerState> {
    get(async move |sender: RequestSender, Parameters(parameters)| -> JsonResult {
        Ok(Json(sender.send(Request::History(build_query(parameters))).await?))
    })
}

async fn send_query(sender: RequestSender, query: Query) -> JsonResult {
    Ok(Json(sender.send(Request::Query(query)).await?))
}

async fn run_probe(State(state): State<ServerState>, query: Query) -> HttpResult<()> {
    Ok(state.fleets.run_probe(query).await?)
}

async fn list_fleets(State(state): State<ServerState>, scope: Scope) -> Json<Overview> {
    Json(state.fleets.collect_statuses(&scope).await.into_iter().collect())
}

async fn store_labels(sender: RequestSender, Body(body): Body) -> JsonResult {
    let requests = parse_label_requests(&body).map_err(ApiError::from)?;
    Ok(Json(sender.send(Request::Command(Command::Label(requests))).await?))
}

#[derive(Deserialize)]
struct ClassPath {
    operation: String,
}

async fn edit_class(
    sender: RequestSender,
    Path(ClassPath { operation }): Path<ClassPath>,
    Body(body): Body,
) -> JsonResult {
    let edit = serde_json::from_slice::<Value>(&body)
        .and_then(|fields| serde_json::from_value(json!({ operation: fields })))
        .map_err(|error| ApiError::Invalid(format!("invalid class request: {error}")))?;
    Ok(Json(sender.send(Request::Command(Command::EditClass(edit))).await?))
}

async fn recall_span(sender: RequestSender, Body(body): Body) -> JsonResult {
    let request = serde_json::from_slice(&body)
        .map_err(|error| ApiError::Invalid(format!("invalid recall request: {error}")))?;
    Ok(Json(sender.send(Request::Command(Command::Recall(request))).await?))
}

async fn export_fleet_metrics(sender: RequestSender) -> HttpResult<impl IntoResponse> {
    let status = sender.send(Request::Query(Query::Status)).await?.into_status();
    respond_with_metrics(vec![(status.fleet.clone(), Ok(status))])
}

async fn export_site_metrics(State(state): State<ServerState>, scope: Scope) -> impl IntoResponse {
    respond_with_metrics(state.fleets.collect_statuses(&scope).await)
}

fn respond_with_metrics(statuses: Vec<FleetStatus>) -> HttpResult<impl IntoResponse> {
    let text = metrics::encode_metrics(statuses)
        .map_err(|error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text))
}
