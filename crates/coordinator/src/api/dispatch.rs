//! Routes each request to its handler.

use super::history::{HistoryContext, HistoryQuery};
use super::request::{ApiError, Command, Query, Reply, Request, Responder, Response};
use super::status;
use super::view::FleetView;
use crate::storage::History;

/// A fleet that requests can be dispatched to.
pub trait Backend {
    fn view(&mut self) -> FleetView<'_, impl History>;

    /// Runs `query`, and passes the result to `responder`.
    fn read_history(&mut self, query: HistoryQuery, responder: Responder) {
        let view = self.view();
        responder.send(query.run(&HistoryContext::new(&view), view.history).map_err(Into::into));
    }

    /// Runs `command`, and passes the result to `responder` once it is durable.
    fn execute(&mut self, command: Command, responder: Responder);
}

pub fn dispatch(backend: &mut impl Backend, request: Request, responder: Responder) {
    match request {
        Request::Query(query) => responder.send(handle_query(&backend.view(), query)),
        Request::History(query) => backend.read_history(query, responder),
        Request::Command(command) => backend.execute(command, responder),
    }
}

fn handle_query(view: &FleetView<impl History>, query: Query) -> Reply {
    Ok(match query {
        Query::Readiness if !view.is_broker_connected => {
            return Err(ApiError::unavailable("the coordinator is not connected to its broker"));
        }
        Query::Health | Query::Readiness => Response::Empty,
        Query::Status => Response::Status(Box::new(status::build_status(view))),
        Query::LabelQueries => {
            Response::LabelQueries(status::build_status(view).status.label_queries)
        }
        Query::Trend => Response::Trend(view.trend.points().to_vec()),
    })
}
