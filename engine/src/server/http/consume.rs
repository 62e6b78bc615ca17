//! `POST consume`: follows a log from a position, or any query, as lines of JSON.
//!
//! Rows are read only as the client takes them, and all of it is dropped with the connection.

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_sql::{Statement, quoted};
use tokio::time::{Instant, timeout, timeout_at};

use super::response::{SLICE_ROWS, error_body, not_found, write_lines};
use super::{App, Reply, request};
use crate::database::serving::{Position, Served, Start, Tail};
use crate::error::{Error, Result};
use crate::server::{Caller, Outcome, Permit, Reason, Refusal, Results, Role};

/// About the most that is encoded ahead of the client.
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    stream: Option<String>,
    from: Option<String>,
    sql: Option<String>,
    #[serde(default)]
    params: Vec<Value>,
    limit: Option<u64>,
    heartbeat_ms: Option<u64>,
}

enum Source {
    Log { log: Served, permit: Permit },
    Query(Results),
}

struct Consumer {
    app: Arc<App>,
    source: Source,
    /// In a log: after the last row that was sent.
    position: Option<Position>,
    /// Rows that were read and not sent, the next last.
    waiting: Vec<RecordBatch>,
    /// How many more rows are wanted.
    room: u64,
    heartbeat: Duration,
}

pub async fn consume(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Request { stream, from, sql, params, limit, heartbeat_ms } = request::json(&app, &caller, body).await?;
    let heartbeat = request::milliseconds("heartbeat_ms", heartbeat_ms, 5000, 10..=60_000)?;
    let start = from.as_deref().map(str::parse::<Start>).transpose()?;
    let mut waiting = Vec::new();
    let (source, position) = match (stream, sql) {
        (Some(name), None) if params.is_empty() => {
            let found = Served::find(caller.engine(), caller.namespace(), &name, "stream").map_err(not_found)?;
            if found.is_log() {
                let permit = caller.admit(Role::Read, "consume", found.name())?;
                let position = match read(&app, &found, &permit, start.unwrap_or(Start::Earliest)).await? {
                    // The earliest rows may be gone by the next read.
                    Tail::Rows(position, rows) => {
                        waiting.extend(rows.into_iter().rev());
                        position
                    }
                    Tail::CaughtUp(position, _) | Tail::Ended(position) => position,
                };
                (Source::Log { log: found, permit }, Some(position))
            } else {
                let sql = format!("SELECT * FROM {} EMIT CHANGES", quoted(found.name()));
                (follow(&caller, &sql, &[], start).await?, None)
            }
        }
        (None, Some(sql)) => (follow(&caller, &sql, &params, start).await?, None),
        _ => return Err(Error::sql("give either stream, or sql with its params").into()),
    };
    let consumer = Consumer { app, source, position, waiting, room: limit.unwrap_or(u64::MAX), heartbeat };
    let first = consumer.mark("heartbeat");
    let chunks = stream::unfold(Some(consumer), |consumer| async move {
        let mut consumer = consumer?;
        Some(match consumer.next_chunk().await {
            Ok(Some(chunk)) => (chunk, Some(consumer)),
            Ok(None) => (consumer.mark("end"), None),
            Err(refusal) => (line(&error_body(&refusal)), None),
        })
    });
    let body = Body::from_stream(stream::iter([first]).chain(chunks).map(Ok::<_, Infallible>));
    // The second header keeps nginx from holding lines back.
    let headers = [(header::CONTENT_TYPE.as_str(), "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, body).into_response())
}

async fn follow(caller: &Caller, sql: &str, params: &[Value], start: Option<Start>) -> Result<Source, Refusal> {
    if start.is_some() {
        let error = Error::sql("only the rows of a stream that the database keeps have positions");
        return Err(error.with_hint("make one with CREATE STREAM name AS query, and consume that").into());
    }
    let session = caller.session()?;
    let refused = || Error::sql("consume takes one query").with_hint("POST other statements to query").into();
    match &request::statements(caller, sql, params).await?[..] {
        [only] if matches!(only.single()?.0.statement, Statement::Query(_)) => match session.run(only.clone()).await? {
            Outcome::Rows(results) => Ok(Source::Query(results)),
            _ => Err(refused()),
        },
        _ => Err(refused()),
    }
}

async fn read(app: &Arc<App>, log: &Served, permit: &Permit, start: Start) -> Result<Tail, Refusal> {
    let (app, log) = (app.clone(), log.clone());
    let found = permit.run(move |_| log.tail(start, &app.pace)).await?;
    found.map_err(|gone| permit.failed(Refusal::new(Reason::Gone, gone)))
}

fn line(value: &Value) -> Vec<u8> {
    format!("{value}\n").into_bytes()
}

impl Consumer {
    /// A line without a row.
    fn mark(&self, kind: &str) -> Vec<u8> {
        let mut mark = json!({ kind: true });
        if let Some(position) = self.position {
            mark["position"] = position.to_string().into();
        }
        line(&mark)
    }

    /// Rows or a heartbeat; `None` at the end.
    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>, Refusal> {
        if self.room == 0 || (self.waiting.is_empty() && !self.wait_for_rows().await?) {
            return Ok(None);
        }
        Ok(Some(if self.waiting.is_empty() { self.mark("heartbeat") } else { self.encode()? }))
    }

    /// Waits until there are rows or a heartbeat is due, and says whether more may come.
    async fn wait_for_rows(&mut self) -> Result<bool, Refusal> {
        let (log, permit) = match &mut self.source {
            Source::Log { log, permit } => (&*log, &*permit),
            Source::Query(results) => {
                let Ok(next) = timeout(self.heartbeat, results.try_next()).await else { return Ok(true) };
                self.waiting.extend(next?);
                return Ok(!self.waiting.is_empty());
            }
        };
        let (due, stopping) = (Instant::now() + self.heartbeat, self.app.gate.stopping());
        while !stopping.is_cancelled() {
            match read(&self.app, log, permit, self.position.map_or(Start::Earliest, Start::At)).await? {
                Tail::Rows(_, rows) => self.waiting.extend(rows.into_iter().rev()),
                Tail::CaughtUp(_, wait) => drop(timeout_at(due, stopping.run_until_cancelled(wait.over())).await),
                Tail::Ended(_) => return Ok(false),
            }
            if !self.waiting.is_empty() || Instant::now() >= due {
                return Ok(true);
            }
        }
        Err(Refusal::stopping())
    }

    fn encode(&mut self) -> Result<Vec<u8>> {
        let (mut chunk, mut lines) = (Vec::new(), Vec::new());
        while let Some(batch) = self.waiting.pop_if(|_| self.room > 0 && chunk.len() < CHUNK_BYTES) {
            let count = batch.num_rows().min(self.room.min(SLICE_ROWS as u64) as usize);
            lines.clear();
            write_lines(&batch.slice(0, count), &mut lines)?;
            for row in lines.split(|&byte| byte == b'\n').take(count) {
                chunk.extend_from_slice(b"{\"row\":");
                chunk.extend_from_slice(row);
                if let Some(position) = &mut self.position {
                    *position = position.next();
                    write!(chunk, ",\"position\":\"{position}\"")?;
                }
                chunk.extend_from_slice(b"}\n");
            }
            self.room -= count as u64;
            self.waiting.extend((count < batch.num_rows()).then(|| batch.slice(count, batch.num_rows() - count)));
        }
        Ok(chunk)
    }
}
