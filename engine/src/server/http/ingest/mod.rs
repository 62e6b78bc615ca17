//! `POST ingest/:stream`: writes all rows of a body at once, or none.

mod ipc;
mod text;

use std::io::Read;
use std::sync::Arc;

use arrow::array::RecordBatch;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, Uri, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::json;
use tailrace_sql::Span;

use super::request::{self, PathName};
use super::response::not_found;
use super::{App, Reply};
use crate::connectors::Options;
use crate::connectors::text::{Syntax, shown};
use crate::database::serving::{IdempotencyKey, Ingested, Queues, Served, Writable};
use crate::error::{Error, Result};
use crate::runtime::Watermark;
use crate::server::{Caller, Reason, Refusal, Role};

const IGNORE_UNKNOWN: &str = "ignore_unknown";
const TEXT_OPTIONS: [&str; 7] = ["null", "timestamp_format", "decimal", "delimiter", "quote", "header", "skip"];
const LONGEST_KEY: usize = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Format {
    Json,
    /// With its delimiter, unless the options give another.
    Csv(u8),
    Arrow,
}

/// All that a request says besides its rows.
struct Upload {
    /// `None`: the body shows it.
    format: Option<Format>,
    is_gzip: bool,
    options: Options,
    ignores_unknown: bool,
    key: Option<Vec<u8>>,
}

pub async fn ingest(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    stream: PathName,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    let name = request::path_name(stream)?;
    let permit = caller.admit(Role::Write, "ingest", &name)?;
    let received = async {
        let found = Served::find(caller.engine(), caller.namespace(), &name, "stream or table");
        let (target, upload) = (found.map_err(not_found)?, Upload::of(&uri, &headers)?);
        Ok((target, upload, request::bytes(&app, &caller, body).await?))
    };
    let (target, upload, mut body) = received.await.map_err(|refusal| permit.failed(refusal))?;
    let (most, lifetime) = (caller.limits().body_size, caller.limits().idempotency_time);
    if upload.is_gzip {
        body = permit.run(move |_| unzipped(&body, most.saturating_add(1))).await?;
        if body.len() > most {
            return Err(permit.failed(caller.limits().body_too_large()));
        }
    }
    let write = permit.run(move |_| {
        let key = upload.key.as_ref().map(|key| IdempotencyKey::new(key, &body, lifetime));
        upload.write(&target, body, key, &app.queues)
    });
    let (rows, is_duplicate) = match write.await? {
        Ingested::Written(rows) => (rows, false),
        Ingested::Repeated(rows) => (rows, true),
        Ingested::KeyReused => {
            let error = Error::data("this Idempotency-Key came with another body before, so nothing was written")
                .with_hint("give each batch a key of its own");
            return Err(permit.failed(Refusal::new(Reason::Conflict, error)));
        }
    };
    Ok(Json(json!({ "rows": rows, "duplicate": is_duplicate })).into_response())
}

fn unzipped(body: &[u8], most: usize) -> Result<Vec<u8>> {
    let mut plain = Vec::new();
    let read = flate2::read::MultiGzDecoder::new(body).take(most as u64).read_to_end(&mut plain);
    read.map(|_| plain).map_err(|cause| Error::data(format!("the body is not valid gzip: {cause}")))
}

impl Upload {
    fn of(uri: &Uri, headers: &HeaderMap) -> Result<Self, Refusal> {
        let word = |name: HeaderName| {
            let value = String::from_utf8_lossy(headers.get(name).map_or(&[][..], |value| value.as_bytes()));
            value.split(';').next().unwrap_or_default().trim().to_lowercase()
        };
        let unsupported = |what: &str, hint: &str| {
            let error = Error::sql(format!("a body in {} cannot be read", shown(what.as_bytes())));
            Err(Refusal::new(Reason::Unsupported, error.with_hint(hint)))
        };
        let format = match word(header::CONTENT_TYPE).as_str() {
            "application/x-ndjson" | "application/ndjson" | "application/jsonl" | "application/json" => {
                Some(Format::Json)
            }
            "text/csv" => Some(Format::Csv(b',')),
            "text/tab-separated-values" => Some(Format::Csv(b'\t')),
            "application/vnd.apache.arrow.stream" | "application/vnd.apache.arrow.file" => Some(Format::Arrow),
            // What clients send when they are told nothing.
            "" | "text/plain" | "application/octet-stream" | "application/x-www-form-urlencoded" => None,
            other => {
                return unsupported(
                    other,
                    "send application/x-ndjson, text/csv or application/vnd.apache.arrow.stream",
                );
            }
        };
        let is_gzip = match word(header::CONTENT_ENCODING).as_str() {
            "" | "identity" => false,
            "gzip" => true,
            other => return unsupported(other, "send it plain, or in gzip"),
        };
        let key = headers.get("idempotency-key").map(|key| key.as_bytes().to_vec());
        if key.as_ref().is_some_and(|key| key.is_empty() || key.len() > LONGEST_KEY) {
            return Err(Error::sql(format!("an Idempotency-Key has from 1 to {LONGEST_KEY} bytes")).into());
        }
        let options = options_of(uri)?;
        Ok(Self { format, is_gzip, ignores_unknown: options.boolean(IGNORE_UNKNOWN)? == Some(true), options, key })
    }

    fn write(&self, target: &Served, body: Vec<u8>, key: Option<IdempotencyKey>, queues: &Queues) -> Result<Ingested> {
        let writable = target.writable()?;
        let shown_by_body = || match Syntax::of(&body) {
            _ if ipc::is_arrow(&body) => Format::Arrow,
            Syntax::Json => Format::Json,
            Syntax::Csv => Format::Csv(b','),
        };
        match self.format.unwrap_or_else(shown_by_body) {
            Format::Arrow => {
                self.options.forbid(&TEXT_OPTIONS, "to Arrow")?;
                let given = ipc::read(body, writable, self.ignores_unknown)?;
                let name_row =
                    |error| blame(error, &given, |rows| admits(writable, &writable.by_name(rows)?), ipc::in_row);
                writable.by_name(&given).and_then(|stored| target.ingest(&stored, key, queues)).map_err(name_row)
            }
            format => {
                let (stored, places) = text::read(&body, format, self, writable)?;
                let place = |error, row| places.place(error, row);
                target
                    .ingest(&stored, key, queues)
                    .map_err(|error| blame(error, &stored, |rows| admits(writable, rows), place))
            }
        }
    }
}

fn options_of(uri: &Uri) -> Result<Options> {
    let mut options = Options::default();
    for (key, value) in url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        // Options would read it from the server's environment.
        if value.contains("${") {
            return Err(Error::sql(format!("the parameter {key} cannot hold a variable")));
        }
        options = options.with(&key, &value, Span::empty());
    }
    options.allow("ingest", &[&TEXT_OPTIONS[..], &[IGNORE_UNKNOWN]].concat()).map(|()| options)
}

fn admits(writable: &Writable, stored: &RecordBatch) -> Result<()> {
    writable.admit(stored, &mut Watermark::default()).map(drop)
}

/// Finds the first row that fails `check` by halving, since errors of whole columns name none.
fn blame(
    error: Error,
    rows: &RecordBatch,
    check: impl Fn(&RecordBatch) -> Result<()>,
    place: impl Fn(Error, usize) -> Error,
) -> Error {
    if !matches!(error, Error::Data(_)) || rows.num_rows() == 0 {
        return error;
    }
    let (mut start, mut count) = (0, rows.num_rows());
    while count > 1 {
        let half = count / 2;
        (start, count) =
            if check(&rows.slice(start, half)).is_err() { (start, half) } else { (start + half, count - half) };
    }
    check(&rows.slice(start, 1)).map_or_else(|own| place(own, start), |()| error)
}

fn unknown_column(writable: &Writable, name: &str) -> Option<Error> {
    let error = writable.position(name).err()?;
    let hint =
        format!("{}?{IGNORE_UNKNOWN}=true leaves it out", error.hint().map_or(String::new(), |own| format!("{own} ")));
    Some(Error::data(error.message()).with_hint(hint))
}

/// Refuses sparse rows that would take far more room as columns than they did in the body.
fn check_cells(rows: usize, writable: &Writable, body_bytes: usize) -> Result<()> {
    const USUAL_CELLS: usize = 8 << 20;
    let (columns, most) = (writable.layout.stored.fields().len(), USUAL_CELLS.max(body_bytes));
    if rows.saturating_mul(columns) > most {
        return Err(Error::data(format!("the body has too many rows for {columns} columns"))
            .with_hint(format!("send at most {} at a time", most / columns)));
    }
    Ok(())
}
