//! The request that a webhook receives for an alert. One form serves Slack, ntfy and scripts.

use reticent_fusion::{Alert, AlertKind};
use reticent_protocol::Name;
use serde::Serialize;

/// The `X-` headers make ntfy show two fields of the body. They are constant, so no user-defined
/// name reaches a header or a template.
pub const HEADERS: &[(&str, &str)] = &[
    ("content-type", "application/json"),
    ("x-template", "yes"),
    ("x-title", "{{.title}}"),
    ("x-message", "{{.message}}"),
];

#[derive(Serialize)]
struct WebhookBody<'a> {
    event: &'static str,
    fleet: &'a Name,
    title: &'a str,
    message: &'a str,
    /// The title and the message, escaped for Slack.
    text: String,
    /// Disables Slack's formatting of `text`.
    mrkdwn: bool,
    alert: &'a Alert,
}

pub fn encode_body(fleet: &Name, alert: &Alert) -> serde_json::Result<String> {
    let subject = match alert.kind {
        AlertKind::Alarm => "alarm",
        AlertKind::Unfamiliar => "unfamiliar readings",
        AlertKind::DeviceLost => "device lost",
        AlertKind::SensorFault => "sensor fault",
    };
    let (event, title, message) = match alert.end {
        None => ("alert_raised", format!("{fleet}: {subject}"), alert.reason.clone()),
        Some(_) => (
            "alert_cleared",
            format!("{fleet}: {subject} cleared"),
            format!("No longer: {}", alert.reason),
        ),
    };
    // In Slack, `<...>` is a link or a mention such as `<!channel>`.
    let text = format!("{title}\n{message}");
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let (title, message) = (&title, &message);
    serde_json::to_string(&WebhookBody { event, fleet, title, message, text, mrkdwn: false, alert })
}
