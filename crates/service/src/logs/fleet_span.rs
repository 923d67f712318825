//! The span that attributes log events to one of several fleets.

use std::fmt;

use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Span, Subscriber, error_span};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::{LookupSpan, SpanRef};

/// Returns a span that adds the field `fleet` to the events inside it.
pub fn create_fleet_span(fleet: &str) -> Span {
    error_span!("fleet", fleet = %fleet)
}

struct FleetName(String);

/// Stores the name in each span of [`create_fleet_span`], for [`read_fleet`].
pub struct FleetSpanLayer;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for FleetSpanLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        attributes.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if let Some(span) = context.span(id).filter(|_| field.name() == "fleet") {
                span.extensions_mut().insert(FleetName(format!("{value:?}")));
            }
        });
    }
}

/// Returns the fleet of `span` or of its nearest ancestor that has one.
pub fn read_fleet<S: for<'a> LookupSpan<'a>>(span: Option<SpanRef<'_, S>>) -> Option<String> {
    span?.scope().find_map(|span| Some(span.extensions().get::<FleetName>()?.0.clone()))
}
