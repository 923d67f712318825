//! The JSON lines format, with every field at the top level.

use std::fmt;

use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{Format, Json, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::fleet_span::read_fleet;

/// The library's JSON format followed by constant fields, which a span would nest one level deeper.
pub struct JsonLines {
    inner: Format<Json>,
    /// Serialised JSON members, each preceded by a comma.
    constant_members: String,
}

impl JsonLines {
    pub fn new(constant_fields: &[(&str, &str)]) -> Self {
        let inner = Format::default().json().flatten_event(true).with_target(false);
        JsonLines {
            inner: inner.with_current_span(false).with_span_list(false),
            constant_members: constant_fields.iter().copied().map(format_member).collect(),
        }
    }
}

fn format_member((key, value): (&str, &str)) -> String {
    format!(r#","{key}":{}"#, serde_json::json!(value))
}

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = String::new();
        self.inner.format_event(context, Writer::new(&mut line), event)?;
        let open_object = line.trim_end().strip_suffix('}').ok_or(fmt::Error)?;
        let fleet_member =
            read_fleet(context.lookup_current()).map(|fleet| format_member(("fleet", &fleet)));
        let members = fleet_member.as_ref().unwrap_or(&self.constant_members);
        writeln!(writer, "{open_object}{members}}}")
    }
}
