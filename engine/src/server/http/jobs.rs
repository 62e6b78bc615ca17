//! Starting and stopping jobs, which is SQL underneath, and looking at them.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use tailrace_sql::{ObjectKind, Span, Statement, quoted};

use super::query::run_all;
use super::request::{self, PathName};
use super::response::{described, not_found};
use super::{App, Reply};
use crate::api::{JobStatus, Sql};
use crate::database::serving::{JobReport, Report, Served};
use crate::error::{Error, Location, Result};
use crate::server::{Caller, Refusal, Role, Session};

pub const STATUSES: [JobStatus; 4] = [JobStatus::Running, JobStatus::Paused, JobStatus::Finished, JobStatus::Failed];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    #[serde(alias = "name")]
    id: Option<String>,
    sql: Option<String>,
    retention: Option<String>,
}

pub async fn start(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, body: Body) -> Reply {
    let Start { id, sql, retention } = request::json(&app, &caller, body).await?;
    let session = caller.session()?;
    let (id, is_new) = match (id, sql) {
        (Some(id), None) if retention.is_none() => (id, false),
        (id, Some(sql)) => create(&caller, &session, id, &sql, retention).await?,
        _ => return Err(Error::sql("give the sql of a job, or only the id of one that was stopped").into()),
    };
    let job = Served::job(caller.engine(), caller.namespace(), &id).map_err(not_found)?;
    if !is_new {
        session.run(Sql::new(format!("RESUME JOB {}", quoted(job.name())))).await?;
    }
    let report = session.with(move |_| job.report()).await?;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(summary(&caller, &report))).into_response())
}

/// Runs a script that ends by creating a job, or makes a job of a query. Gives its name, and whether it is new.
async fn create(
    caller: &Caller,
    session: &Session,
    id: Option<String>,
    sql: &str,
    retention: Option<String>,
) -> Result<(String, bool), Refusal> {
    let is_new = |name: &str| Served::job(caller.engine(), caller.namespace(), name).is_err();
    let statements = request::statements(caller, sql, &[]).await?;
    let name = match &statements[statements.len() - 1].single()?.0.statement {
        Statement::Query(query) if statements.len() == 1 => {
            let name = id.unwrap_or_else(|| format!("job_{:08x}", rand::random::<u32>()));
            let kind = if query.emit.is_some() { ObjectKind::Stream } else { ObjectKind::MaterializedView };
            let options = retention.as_deref().map(retention_option).transpose()?.unwrap_or_default();
            let head = format!("CREATE {} {}{options} AS\n", kind.keyword(), quoted(&name));
            let is_new = is_new(&name);
            let created = session.run(Sql::new(format!("{head}{sql}"))).await;
            created.map_err(|refusal| Refusal::new(refusal.reason, placed_in_query(refusal.error, &head, sql)))?;
            return Ok((name, is_new));
        }
        Statement::CreateStream(create) | Statement::CreateMaterializedView(create) | Statement::CreateSink(create)
            if create.query.is_some() =>
        {
            create.name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.clone()).unwrap_or_default()
        }
        _ => {
            let hint = "give one query, or end with CREATE MATERIALIZED VIEW, CREATE STREAM ... AS or CREATE SINK";
            return Err(Error::sql("sql makes no job").with_hint(hint).into());
        }
    };
    if retention.is_some() || id.is_some_and(|id| !id.eq_ignore_ascii_case(&name)) {
        return Err(Error::sql("a CREATE statement gives the job's name and retention itself").into());
    }
    let is_new = is_new(&name);
    run_all(session, statements).await.map(|_| (name, is_new))
}

fn retention_option(text: &str) -> Result<String> {
    tailrace_sql::parse_duration(text).map_err(|cause| Error::from(cause).context("retention"))?;
    Ok(format!(" WITH (retention = '{}')", text.replace('\'', "''")))
}

/// Moves an error's place from the statement that was run, `head` and then `query`, to the query as it was given.
fn placed_in_query(error: Error, head: &str, query: &str) -> Error {
    let line = |at: &Location| at.line.saturating_sub(head.lines().count()) as u64;
    let place = |at: &Location, after: usize| (line(at), (at.column + after) as u64).into();
    let span = error.location().map_or(Span::empty(), |at| Span::new(place(at, 0), place(at, at.length)));
    error.unplaced().at(span).located(query)
}

pub async fn stop(Extension(caller): Extension<Caller>, id: PathName) -> Reply {
    let job = Served::job(caller.engine(), caller.namespace(), &request::path_name(id)?).map_err(not_found)?;
    let session = caller.session()?;
    session.run(Sql::new(format!("PAUSE JOB {}", quoted(job.name())))).await?;
    Ok(Json(summary(&caller, &session.with(move |_| job.report()).await?)).into_response())
}

async fn look_at(caller: &Caller, action: &'static str, id: PathName, show: impl Fn(&JobReport) -> Value) -> Reply {
    let id = request::path_name(id)?;
    let permit = caller.admit(Role::Read, action, &id)?;
    let job = Served::job(caller.engine(), caller.namespace(), &id).map_err(not_found)?;
    Ok(Json(show(&permit.run(move |_| job.report()).await?)).into_response())
}

pub async fn report(caller: &Caller, action: &'static str) -> Result<Report, Refusal> {
    let (engine, namespace) = (caller.engine().clone(), caller.namespace().clone());
    caller.admit(Role::Read, action, "")?.run(move |_| engine.report(&namespace)).await
}

pub fn kind_name(kind: ObjectKind) -> String {
    kind.keyword().to_lowercase().replace(' ', "_")
}

fn summary(caller: &Caller, job: &JobReport) -> Value {
    json!({
        "id": job.name,
        "kind": kind_name(job.kind),
        "status": job.status.to_string(),
        // A definition may hold a password.
        "sql": (caller.role() == Role::Admin).then_some(&job.sql),
        "error": job.error.as_ref().map(described),
    })
}

pub async fn status(Extension(caller): Extension<Caller>, id: PathName) -> Reply {
    look_at(&caller, "status", id, |job| summary(&caller, job)).await
}

pub async fn list(Extension(caller): Extension<Caller>) -> Reply {
    let jobs: Value = report(&caller, "list").await?.jobs.iter().map(|job| summary(&caller, job)).collect();
    Ok(Json(json!({ "jobs": jobs })).into_response())
}

pub async fn metrics(Extension(caller): Extension<Caller>, id: PathName) -> Reply {
    let show = |job: &JobReport| {
        let operators = job.stats.nodes.iter().map(|node| {
            json!({
                "kind": node.name,
                "state": node.id,
                "rows_in": node.rows_in,
                "rows_out": node.rows_out,
                "keys": node.size.keys,
                "state_bytes": node.size.bytes,
                "spilled_bytes": node.spilled_bytes,
                "late_rows": node.dropped.late,
                "busy_seconds": node.busy.as_secs_f64(),
            })
        });
        json!({
            "id": job.name,
            "rows_read": job.stats.rows_read,
            "rows_emitted": job.stats.rows_emitted,
            "late_rows": job.stats.late_rows,
            "skipped_rows": job.stats.skipped_rows,
            "state_bytes": job.state_bytes(),
            "busy_seconds": job.busy_seconds(),
            "operators": operators.collect::<Value>(),
        })
    };
    look_at(&caller, "metrics", id, show).await
}

pub async fn lag(Extension(caller): Extension<Caller>, id: PathName) -> Reply {
    let show = |job: &JobReport| {
        let inputs = job.inputs.iter().map(|(name, rows)| json!({ "name": name, "pending_rows": rows }));
        let groups = job.groups.iter().map(
            |group| json!({ "name": group.name, "waiting_windows": group.waiting, "leased_windows": group.leased }),
        );
        json!({
            "id": job.name,
            "watermark": job.watermark,
            "watermark_lag_seconds": job.lag_seconds,
            "waiting_for": job.stats.waiting_for,
            "source_lag": job.stats.unread,
            "fraction_read": job.stats.fraction,
            "pending_rows": job.pending_rows(),
            "inputs": inputs.collect::<Value>(),
            "groups": groups.collect::<Value>(),
        })
    };
    look_at(&caller, "lag", id, show).await
}

pub async fn stats(Extension(caller): Extension<Caller>) -> Reply {
    let Report { jobs, relations, snapshot } = report(&caller, "stats").await?;
    let count = |status: JobStatus| (status.to_string(), jobs.iter().filter(|job| job.status == status).count());
    let total = |figure: fn(&JobReport) -> u64| jobs.iter().map(figure).sum::<u64>();
    let listed = relations.iter().map(|own| {
        json!({ "name": own.name, "kind": kind_name(own.kind), "rows": own.rows, "bytes": own.bytes, "changes": own.changes })
    });
    let stats = json!({
        "tenant": caller.tenant(),
        "jobs": STATUSES.map(count).into_iter().collect::<Value>(),
        "rows_read": total(|job| job.stats.rows_read),
        "rows_emitted": total(|job| job.stats.rows_emitted),
        "late_rows": total(|job| job.stats.late_rows),
        "state_bytes": total(|job| job.state_bytes() as u64),
        "relations": listed.collect::<Value>(),
        "last_snapshot": snapshot,
    });
    Ok(Json(stats).into_response())
}
