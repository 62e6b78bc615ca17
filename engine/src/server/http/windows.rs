//! `POST window/next`, `window/ack` and `window/remove`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout_at};

use super::response::{not_found, with_rows, write_lines};
use super::{App, Reply, request};
use crate::database::serving::{Acknowledged, Leased, Offer, Served, Start, Ticket};
use crate::error::{Error, Result};
use crate::server::{Caller, Permit, Reason, Refusal, Role};

const LONGEST_GROUP_NAME: usize = 128;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Next {
    job: String,
    group: String,
    from: Option<String>,
    timeout_ms: Option<u64>,
    lease_ms: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Acknowledge {
    job: String,
    group: String,
    lease: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Remove {
    job: String,
    group: String,
}

fn admit(caller: &Caller, action: &'static str, job: &str, group: &str) -> Result<(Permit, Served), Refusal> {
    if group.is_empty() || group.len() > LONGEST_GROUP_NAME {
        return Err(Error::sql(format!("the name of a group has from 1 to {LONGEST_GROUP_NAME} bytes")).into());
    }
    let permit = caller.admit(Role::Write, action, job)?;
    Ok((permit, Served::job(caller.engine(), caller.namespace(), job).map_err(not_found)?))
}

fn no_group(job: &str, group: &str) -> Refusal {
    not_found(Error::sql(format!("job {job} has no group {group}")).with_hint("GET :id/lag lists its groups"))
}

pub async fn next(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Next { job, group, from, timeout_ms, lease_ms } = request::json(&app, &caller, body).await?;
    let due = Instant::now() + request::milliseconds("timeout_ms", timeout_ms, 20_000, 0..=300_000)?;
    let lease = request::milliseconds("lease_ms", lease_ms, 30_000, 1..=3_600_000)?;
    let start = match from.as_deref() {
        None | Some("earliest") => Start::Earliest,
        Some("latest") => Start::Latest,
        Some(_) => return Err(Error::sql("from must be earliest or latest").into()),
    };
    let (permit, job) = admit(&caller, "window/next", &job, &group)?;
    loop {
        let (asked, name) = (job.clone(), group.clone());
        let wait = match permit.run(move |_| asked.next_window(&name, start, lease)).await? {
            Offer::Leased(leased) => return permit.run(move |_| present(job.name(), &group, &leased)).await,
            Offer::Missed(error) => return Err(permit.failed(Refusal::new(Reason::Gone, error))),
            Offer::Nothing(wait) => wait,
        };
        let woken = timeout_at(due, app.gate.stopping().run_until_cancelled(wait.over())).await;
        if !matches!(woken, Ok(Some(()))) || Instant::now() >= due {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
    }
}

fn present(job: &str, group: &str, leased: &Leased) -> Result<axum::response::Response> {
    let bound = |column: Option<usize>| -> Result<Option<Value>> {
        let (Some(column), mut line) = (column, Vec::new()) else { return Ok(None) };
        write_lines(&leased.rows[0].slice(0, 1).project(&[column])?, &mut line)?;
        Ok(serde_json::from_slice::<Map<String, Value>>(&line).map_err(Error::internal)?.into_values().next())
    };
    let fields = json!({
        "job": job,
        "group": group,
        "window_start": bound(leased.bounds[0])?,
        "window_end": bound(leased.bounds[1])?,
        "lease": leased.ticket.to_string(),
        "lease_expires": leased.expires,
        "attempt": leased.attempt,
    });
    let mut lines = Vec::new();
    leased.rows.iter().try_for_each(|rows| write_lines(rows, &mut lines))?;
    Ok(with_rows(&fields, &lines))
}

pub async fn acknowledge(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Acknowledge { job, group, lease } = request::json(&app, &caller, body).await?;
    let (permit, found) = admit(&caller, "window/ack", &job, &group)?;
    let (ticket, name) = (lease.parse::<Ticket>()?, group.clone());
    let is_duplicate = match permit.run(move |_| found.acknowledge(&name, ticket)).await? {
        Acknowledged::Now => false,
        Acknowledged::Earlier => true,
        Acknowledged::NoSuchGroup => return Err(no_group(&job, &group)),
        Acknowledged::NotHeld => {
            let error = Error::sql("the window is not under this lease")
                .with_hint("once a lease has run out, another member may take its window; ask for a longer lease_ms");
            return Err(permit.failed(Refusal::new(Reason::Conflict, error)));
        }
    };
    Ok(Json(json!({ "duplicate": is_duplicate })).into_response())
}

pub async fn remove(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Remove { job, group } = request::json(&app, &caller, body).await?;
    let ((permit, found), name) = (admit(&caller, "window/remove", &job, &group)?, group.clone());
    match permit.run(move |_| found.remove_group(&name)).await? {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => Err(no_group(&job, &group)),
    }
}
