//! The dashboard's static files. They contain no fleet data, so they are served without a token.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

/// Allows only same-origin resources, and forbids framing and parsing strings as HTML.
pub const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct Asset {
    path: &'static str,
    content_type: &'static str,
    content: &'static str,
}

macro_rules! embed_assets {
    ($($media_type:literal: $($file_name:literal)+;)+) => {
        [$($(Asset {
            path: concat!("/dashboard/", $file_name),
            content_type: concat!($media_type, "; charset=utf-8"),
            content: include_str!(concat!("../../../dashboard/", $file_name)),
        }),+),+]
    };
}

pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let index = Asset {
        path: "/",
        content_type: "text/html; charset=utf-8",
        content: include_str!("../../../dashboard/index.html"),
    };
    let assets = embed_assets! {
        "image/svg+xml": "icon.svg";
        "text/css": "style.css";
        "text/javascript": "alerts.js" "api.js" "chart.js" "classes.js" "components.js" "devices.js"
            "dom.js" "feature-lane.js" "fleet-page.js" "format.js" "header.js" "labels.js"
            "lanes.js" "main.js" "metrics.js" "overview.js" "prediction.js" "prediction-lanes.js"
            "selection-tools.js" "span-selector.js" "timeline.js" "traffic.js" "view-data.js";
    };
    assets.into_iter().chain([index]).fold(Router::new(), |router, asset| {
        router.route(asset.path, get(([(CONTENT_TYPE, asset.content_type)], asset.content)))
    })
}
