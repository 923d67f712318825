//! Extracts the parts of an HTTP request, and rejects it with a JSON error.
//!
//! Requests authenticate with an application token in the `Authorization` header. Browsers do not
//! add that header automatically, which prevents cross-site request forgery.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{self, FromRequest, FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{self, IntoResponse};
use reticent_protocol::Name;
use reticent_service::Secret;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;
use tracing::warn;

use crate::api::{ApiError, FleetRegistry, RequestSender};
use crate::site::Scope;

pub const MAX_BODY_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(20);

pub type HttpResult<T> = Result<T, HttpError>;

/// Returns the fleets that a bearer token reaches, or `None` if it is invalid.
pub type ScopeResolver = Arc<dyn Fn(&Secret) -> Option<Scope> + Send + Sync>;

#[derive(Clone)]
pub struct ServerState {
    pub fleets: FleetRegistry,
    /// The fleet of a path that names none, if the token reaches several.
    pub own_fleet: Name,
    pub find_scope: ScopeResolver,
}

/// A response with the body `{"error": message}`.
pub struct HttpError {
    status: StatusCode,
    message: String,
}

impl HttpError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        HttpError { status, message: message.to_string() }
    }
}

impl From<ApiError> for HttpError {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::Invalid(message) => HttpError::new(StatusCode::BAD_REQUEST, message),
            ApiError::Unavailable(message) => {
                HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message)
            }
        }
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> response::Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(json!({ "error": self.message }))).into_response()
    }
}

/// Extracts the query string, and rejects with an [`HttpError`].
pub struct Parameters<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Parameters<T> {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> HttpResult<Self> {
        match extract::Query::try_from_uri(&parts.uri) {
            Ok(extract::Query(parameters)) => Ok(Parameters(parameters)),
            Err(rejection) => Err(HttpError::new(rejection.status(), rejection.body_text())),
        }
    }
}

/// Extracts a body of at most [`MAX_BODY_BYTES`] within [`BODY_TIMEOUT`].
pub struct Body(pub Bytes);

impl<S: Send + Sync> FromRequest<S> for Body {
    type Rejection = HttpError;

    async fn from_request(request: extract::Request, state: &S) -> HttpResult<Self> {
        match timeout(BODY_TIMEOUT, Bytes::from_request(request, state)).await {
            Ok(Ok(body)) => Ok(Body(body)),
            Ok(Err(rejection)) => Err(HttpError::new(
                rejection.status(),
                format_args!("{}; the limit is {MAX_BODY_BYTES} bytes", rejection.body_text()),
            )),
            Err(_) => Err(HttpError::new(
                StatusCode::REQUEST_TIMEOUT,
                format_args!("the request body did not arrive within {BODY_TIMEOUT:?}"),
            )),
        }
    }
}

impl FromRequestParts<ServerState> for Scope {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, state: &ServerState) -> HttpResult<Self> {
        let authorization = parts.headers.get(header::AUTHORIZATION);
        let scope = authorization
            .and_then(|value| value.to_str().ok()?.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .and_then(|(_, token)| (state.find_scope)(&token.trim().into()));
        scope.ok_or_else(|| {
            let message = "missing or invalid token; send `Authorization: Bearer TOKEN` with a token from `coordinator enroll --application`";
            let path = parts.uri.path();
            warn!(event = "request_refused", path, "refused an HTTP request: {message}");
            HttpError::new(StatusCode::UNAUTHORIZED, message)
        })
    }
}

/// Extracts the fleet that the path names, or else the token's only fleet, or else the site's own.
impl FromRequestParts<ServerState> for RequestSender {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, state: &ServerState) -> HttpResult<Self> {
        let scope = Scope::from_request_parts(parts, state).await?;
        let find_fleet = |name: &Name| state.fleets.find(name).filter(|_| scope.contains(name));
        let parameters = Path::<HashMap<String, String>>::from_request_parts(parts, state).await;
        let parameters =
            parameters.map_err(|error| HttpError::new(error.status(), error.body_text()))?;
        let endpoint = match parameters.get("fleet") {
            Some(name) => name.parse().ok().as_ref().and_then(find_fleet).ok_or_else(|| {
                HttpError::new(
                    StatusCode::NOT_FOUND,
                    format_args!("this token has no fleet called {name:?}"),
                )
            })?,
            None => match <[_; 1]>::try_from(state.fleets.list_fleets(&scope, 2)) {
                Ok([(_, endpoint)]) => endpoint,
                Err(_) => find_fleet(&state.own_fleet).ok_or_else(|| {
                    let path = parts.uri.path();
                    ApiError::Invalid(format!(
                        "the path names no fleet; request /fleets/NAME{path}"
                    ))
                })?,
            },
        };
        Ok(endpoint.into_sender()?)
    }
}
