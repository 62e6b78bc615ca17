//! The HTTP API, as `openapi.json` describes it. Handlers never take the database's lock: they go through the gate,
//! which checks the caller and runs the work on another thread.

mod consume;
mod ingest;
mod jobs;
mod linger;
mod metrics;
mod query;
mod request;
mod response;
#[cfg(test)]
mod tests;
mod traffic;
mod windows;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn_with_state, map_request};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use serde_json::json;

use self::query::Cursors;
pub use self::response::error_body;
use self::traffic::Traffic;
use super::{Gate, Peer, Reason, Refusal};
use crate::database::serving::{Pace, Queues};
use crate::error::Error;

const OPENAPI: &str = include_str!("openapi.json");

type Reply = Result<Response, Refusal>;
type Routes = Vec<(&'static str, MethodRouter<Arc<App>>)>;

/// What all requests share.
struct App {
    gate: Arc<Gate>,
    cursors: Cursors,
    traffic: Traffic,
    pace: Pace,
    queues: Queues,
}

fn open_routes() -> Routes {
    vec![("/healthz", get(health)), ("/openapi.json", get(async || response::json(OPENAPI.into())))]
}

fn guarded_routes() -> Routes {
    vec![
        ("/api/v1/stream/query", post(query::query)),
        ("/api/v1/stream/consume", post(consume::consume)),
        ("/api/v1/stream/ingest/{stream}", post(ingest::ingest)),
        ("/api/v1/stream/start", post(jobs::start)),
        ("/api/v1/stream/{id}/stop", post(jobs::stop)),
        ("/api/v1/stream/{id}/status", get(jobs::status)),
        ("/api/v1/stream/{id}/metrics", get(jobs::metrics)),
        ("/api/v1/stream/{id}/lag", get(jobs::lag)),
        ("/api/v1/stream/list", get(jobs::list)),
        ("/api/v1/stream/stats", get(jobs::stats)),
        ("/api/v1/stream/window/next", post(windows::next)),
        ("/api/v1/stream/window/ack", post(windows::acknowledge)),
        ("/api/v1/stream/window/remove", post(windows::remove)),
        ("/metrics", get(metrics::metrics)),
    ]
}

pub fn router(gate: Arc<Gate>) -> Router {
    let app = Arc::new(App {
        gate,
        cursors: Cursors::default(),
        traffic: Traffic::default(),
        pace: Pace::default(),
        queues: Queues::default(),
    });
    let with = |router: Router<Arc<App>>, (path, route)| router.route(path, route);
    let guarded = guarded_routes().into_iter().fold(Router::new(), with);
    let guarded = guarded.route_layer(from_fn_with_state(app.clone(), authenticate));
    let all = open_routes().into_iter().fold(guarded, with);
    all.fallback(no_route).method_not_allowed_fallback(wrong_method).layer(map_request(linger::linger)).with_state(app)
}

/// Gives the request its `Caller`, and counts it for that tenant.
async fn authenticate(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    route: MatchedPath,
    mut request: Request,
    next: Next,
) -> Reply {
    let caller = app.gate.authenticate(bearer_token(request.headers()), &peer)?;
    let (namespace, began) = (caller.namespace().clone(), Instant::now());
    request.extensions_mut().insert(caller);
    let response = next.run(request).await;
    app.traffic.count(namespace, route.as_str(), response.status(), began.elapsed());
    Ok(response)
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

async fn health(State(app): State<Arc<App>>) -> Response {
    match app.gate.is_healthy() {
        true => Json(json!({ "status": "ok" })).into_response(),
        false => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "unavailable" }))).into_response(),
    }
}

async fn no_route(uri: Uri) -> Refusal {
    let error = Error::sql(format!("there is no route {}", uri.path()));
    Refusal::new(Reason::NotFound, error.with_hint("GET /openapi.json describes the routes"))
}

async fn wrong_method(method: Method, uri: Uri) -> Refusal {
    let error = Error::sql(format!("{} does not take {method}", uri.path()));
    Refusal::new(Reason::WrongMethod, error.with_hint("the Allow header says what it takes"))
}
