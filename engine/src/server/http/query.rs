//! `POST query`: runs statements, and gives the rows of the last a page at a time.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::AbortHandle;

use super::response::{SLICE_ROWS, columns, with_rows, write_lines};
use super::{App, Reply, request};
use crate::api::Sql;
use crate::error::Error;
use crate::server::{Caller, Outcome, Reason, Refusal, Results, Session};

const USUAL_PAGE_ROWS: u64 = 1000;
const MOST_PAGE_ROWS: u64 = 100_000;
/// A page ends early once it is this large.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    sql: Option<String>,
    #[serde(default)]
    params: Vec<Value>,
    page_size: Option<u64>,
    cursor: Option<String>,
    #[serde(default)]
    close: bool,
}

/// A query between two pages. It holds one of its tenant's running queries, which bounds how many there are.
struct Paused {
    results: Results,
    /// Rows that were taken from it and not sent.
    rest: Option<RecordBatch>,
    page_rows: usize,
}

/// The tenant, the token's name and the cursor: nobody but its maker finds a cursor.
type CursorKey = (Arc<str>, String, String);

/// Each cursor gives one page, so a retry can never skip rows unnoticed.
#[derive(Default)]
pub struct Cursors(Arc<Mutex<HashMap<CursorKey, (Paused, AbortHandle)>>>);

impl Cursors {
    fn key(caller: &Caller, cursor: &str) -> CursorKey {
        (caller.namespace().clone(), caller.name().to_string(), cursor.to_string())
    }

    fn keep(&self, app: &App, caller: &Caller, query: Paused) -> String {
        let cursor = format!("{:032x}", rand::random::<u128>());
        let (key, all, lifetime) = (Self::key(caller, &cursor), self.0.clone(), app.gate.client_timeout());
        let mut kept = self.0.lock();
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(lifetime).await;
            let _expired = all.lock().remove(&key);
        });
        kept.insert(Self::key(caller, &cursor), (query, expiry.abort_handle()));
        cursor
    }

    fn take(&self, caller: &Caller, cursor: &str) -> Result<Paused, Refusal> {
        let Some((query, expiry)) = self.0.lock().remove(&Self::key(caller, cursor)) else {
            let error = Error::sql("the cursor has been used, has expired, or is unknown")
                .with_hint("run the query again, and ask for each page within client_timeout of the one before");
            return Err(Refusal::new(Reason::Gone, error));
        };
        expiry.abort();
        Ok(query)
    }
}

pub async fn query(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Request { sql, params, page_size, cursor, close } = request::json(&app, &caller, body).await?;
    let page_rows = request::within("page_size", page_size, USUAL_PAGE_ROWS, 1..=MOST_PAGE_ROWS)? as usize;
    match (sql, cursor) {
        (Some(sql), None) if !close => {
            let session = caller.session()?;
            match run_all(&session, request::statements(&caller, &sql, &params).await?).await? {
                Outcome::Rows(results) => page(&app, &caller, Paused { results, rest: None, page_rows }).await,
                Outcome::Affected(rows) => without_rows(Some(rows)),
                Outcome::Done => without_rows(None),
            }
        }
        (None, Some(cursor)) if params.is_empty() => {
            caller.pace()?;
            let mut query = app.cursors.take(&caller, &cursor)?;
            query.page_rows = page_size.map_or(query.page_rows, |_| page_rows);
            if close { without_rows(None) } else { page(&app, &caller, query).await }
        }
        _ => Err(Error::sql("give either sql with its params, or the cursor of the page before").into()),
    }
}

/// Runs the statements in order, and gives the outcome of the last.
pub async fn run_all(session: &Session, statements: Vec<Sql>) -> Result<Outcome, Refusal> {
    for statement in &statements {
        if request::emit_of(statement)?.is_some() {
            let error = Error::sql("a query with EMIT never ends").with_hint("POST it to consume, or leave out EMIT");
            return Err(error.at(statement.single()?.0.span).located(&statement.script).into());
        }
    }
    let mut outcome = Outcome::Done;
    for statement in statements {
        if let Outcome::Rows(mut unwanted) = outcome {
            while unwanted.try_next().await?.is_some() {}
        }
        outcome = session.run(statement).await?;
    }
    if session.in_transaction() {
        let error = Error::sql("the transaction was left open, and has been rolled back");
        return Err(error.with_hint("end it with COMMIT in the same request").into());
    }
    Ok(outcome)
}

fn without_rows(affected: Option<u64>) -> Reply {
    Ok(with_rows(&json!({ "columns": [], "cursor": null, "affected": affected }), &[]))
}

async fn page(app: &App, caller: &Caller, mut query: Paused) -> Reply {
    let (mut lines, mut room) = (Vec::new(), query.page_rows);
    let columns = columns(&query.results.schema());
    let cursor = loop {
        let batch = match query.rest.take().filter(|rest| rest.num_rows() > 0) {
            Some(rest) => rest,
            None => match query.results.try_next().await? {
                Some(batch) => batch,
                None => break None,
            },
        };
        if room == 0 || lines.len() >= PAGE_BYTES {
            query.rest = Some(batch);
            break Some(app.cursors.keep(app, caller, query));
        }
        let count = batch.num_rows().min(room).min(SLICE_ROWS);
        write_lines(&batch.slice(0, count), &mut lines)?;
        (room, query.rest) = (room - count, Some(batch.slice(count, batch.num_rows() - count)));
        tokio::task::coop::consume_budget().await;
    };
    Ok(with_rows(&json!({ "columns": columns, "cursor": cursor, "affected": null }), &lines))
}
