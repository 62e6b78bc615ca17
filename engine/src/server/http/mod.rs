//! The HTTP routes.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::{Gate, Refusal};

pub fn router(_: Arc<Gate>) -> axum::Router {
    axum::Router::new()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.status()).unwrap_or_default(), self.to_string()).into_response()
    }
}
