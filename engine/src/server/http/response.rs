//! The JSON of errors and of rows.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::connectors::{self, Options};
use crate::database::type_name;
use crate::error::{Error, Result};
use crate::server::{Reason, Refusal};

/// Rows are encoded this many at a time, so that a limit in bytes is passed by little.
pub const SLICE_ROWS: usize = 128;

pub fn json(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn not_found(error: Error) -> Refusal {
    Refusal::new(Reason::NotFound, error)
}

pub fn described(error: &Error) -> Value {
    let position = error.location().map(|at| json!({ "line": at.line, "column": at.column, "length": at.length }));
    json!({ "message": error.message(), "hint": error.hint(), "position": position })
}

pub fn error_body(refusal: &Refusal) -> Value {
    let mut error = described(&refusal.error);
    error["code"] = refusal.code().into();
    json!({ "error": error })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(error_body(&self))).into_response();
        if let Some(time) = self.retry_after() {
            response.headers_mut().insert(header::RETRY_AFTER, (time.as_secs_f64().ceil() as u64).max(1).into());
        }
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

pub fn columns(schema: &Schema) -> Value {
    let fields = schema.fields().iter();
    fields.map(|field| json!({ "name": field.name(), "type": type_name(field.data_type()) })).collect()
}

/// Appends a line for each row, as a JSON sink writes it.
pub fn write_lines(rows: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    connectors::Json::new(&Options::default(), rows.schema_ref())?.write(rows, out)
}

/// A response of `fields` and then `rows`, an array of `lines`.
pub fn with_rows(fields: &Value, lines: &[u8]) -> Response {
    let mut body = fields.to_string().into_bytes();
    body.pop();
    body.extend(b",\"rows\":[");
    body.extend(lines.trim_ascii_end().iter().map(|&byte| if byte == b'\n' { b',' } else { byte }));
    body.extend(b"]}");
    json(body.into())
}
