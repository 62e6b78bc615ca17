//! `GET /metrics`: the caller's tenant, and no other, in Prometheus' text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::jobs::{STATUSES, kind_name, report};
use super::traffic::{BUCKETS, RouteTraffic};
use super::{App, Reply};
use crate::database::serving::{GroupReport, JobReport, RelationReport};
use crate::server::Caller;

/// A metric's name, its help, and how to read it. One whose name ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

// Prometheus keeps the label `job` for itself, so ours is `name`.
const OF_JOBS: [Metric<JobReport>; 9] = [
    ("job_rows_read_total", "Rows taken from its inputs.", |job| Some(job.stats.rows_read as f64)),
    ("job_rows_emitted_total", "Rows and withdrawals produced.", |job| Some(job.stats.rows_emitted as f64)),
    ("job_late_rows_total", "Rows dropped as late.", |job| Some(job.stats.late_rows as f64)),
    ("job_skipped_rows_total", "Bad rows skipped.", |job| Some(job.stats.skipped_rows as f64)),
    ("job_busy_seconds_total", "Time spent in its operators.", |job| Some(job.busy_seconds())),
    ("job_state_bytes", "The size of its operators' state.", |job| Some(job.state_bytes() as f64)),
    ("job_pending_rows", "Rows of logs, tables and views that it has yet to take.", |job| {
        Some(job.pending_rows() as f64)
    }),
    ("job_source_lag", "What its sources hold unread: Kafka messages, or bytes of files.", |job| {
        Some(job.stats.unread as f64)
    }),
    ("job_watermark_lag_seconds", "How far its watermark is behind the clock.", |job| job.lag_seconds),
];

const OF_GROUPS: [Metric<GroupReport>; 2] = [
    ("group_waiting_windows", "Closed windows not yet handed out, up to 10000.", |group| Some(group.waiting as f64)),
    ("group_leased_windows", "Windows handed out and not acknowledged.", |group| Some(group.leased as f64)),
];

const OF_RELATIONS: [Metric<RelationReport>; 3] = [
    ("relation_rows", "Rows that a log, table or materialized view holds.", |own| Some(own.rows as f64)),
    ("relation_bytes", "Their size, were they all in memory.", |own| Some(own.bytes as f64)),
    ("relation_changes_total", "Rows added and withdrawn.", |own| Some(own.changes as f64)),
];

type Labels = Vec<(&'static str, String)>;

struct Page<'a> {
    tenant: &'a str,
    text: String,
}

impl Page<'_> {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.text, "# HELP tailrace_{name} {help}\n# TYPE tailrace_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &[(&str, String)], value: f64) {
        let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: String = labels.iter().map(|(key, text)| format!(",{key}=\"{}\"", escaped(text))).collect();
        let _ = writeln!(self.text, "tailrace_{name}{{tenant=\"{}\"{labels}}} {value}", escaped(self.tenant));
    }

    fn families<T>(&mut self, metrics: &[Metric<T>], subjects: &[(Labels, &T)]) {
        for (name, help, read) in metrics {
            self.family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
            for (labels, subject) in subjects {
                read(subject).into_iter().for_each(|value| self.sample(name, labels, value));
            }
        }
    }

    fn jobs(&mut self, jobs: &[JobReport]) {
        self.family("job_status", "gauge", "1 for the status that a job has, and 0 for the others.");
        for job in jobs {
            for status in STATUSES {
                let labels = [("name", job.name.clone()), ("status", status.to_string())];
                self.sample("job_status", &labels, u8::from(job.status == status).into());
            }
        }
        self.families(&OF_JOBS, &jobs.iter().map(|job| (vec![("name", job.name.clone())], job)).collect::<Vec<_>>());
        let groups = jobs.iter().flat_map(|job| {
            job.groups.iter().map(|group| (vec![("name", job.name.clone()), ("group", group.name.clone())], group))
        });
        self.families(&OF_GROUPS, &groups.collect::<Vec<_>>());
    }

    fn limits(&mut self, caller: &Caller) {
        let (tenant, limits) = (caller.engine().tenant(caller.namespace()), caller.limits());
        let used = [("memory", tenant.memory.used()), ("stored_state", tenant.stored.used())];
        let most = [("memory", limits.memory), ("stored_state", limits.stored_state)];
        for (name, help, figures) in
            [("used_bytes", "What counts against a limit.", used), ("limit_bytes", "The limit itself.", most)]
        {
            self.family(name, "gauge", help);
            figures.into_iter().for_each(|(key, bytes)| self.sample(name, &[("limit", key.into())], bytes as f64));
        }
    }

    fn traffic(&mut self, routes: &BTreeMap<String, RouteTraffic>) {
        self.family("http_requests_total", "counter", "Requests answered.");
        for (route, traffic) in routes {
            for (status, &count) in &traffic.by_status {
                let labels = [("route", route.clone()), ("status", status.to_string())];
                self.sample("http_requests_total", &labels, count as f64);
            }
        }
        self.family("http_request_seconds", "histogram", "The time until a response began.");
        for (route, traffic) in routes {
            let all: u64 = traffic.by_status.values().sum();
            let buckets = BUCKETS.iter().map(f64::to_string).zip(traffic.within);
            for (bound, count) in buckets.chain([("+Inf".to_string(), all)]) {
                self.sample("http_request_seconds_bucket", &[("route", route.clone()), ("le", bound)], count as f64);
            }
            self.sample("http_request_seconds_sum", &[("route", route.clone())], traffic.seconds);
            self.sample("http_request_seconds_count", &[("route", route.clone())], all as f64);
        }
    }
}

pub async fn metrics(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>) -> Reply {
    let report = report(&caller, "metrics").await?;
    let mut page = Page { tenant: caller.tenant(), text: String::new() };
    page.jobs(&report.jobs);
    let labels = |own: &RelationReport| vec![("name", own.name.clone()), ("kind", kind_name(own.kind))];
    page.families(&OF_RELATIONS, &report.relations.iter().map(|own| (labels(own), own)).collect::<Vec<_>>());
    page.limits(&caller);
    page.traffic(&app.traffic.of(caller.namespace()));
    if let Some(taken) = report.snapshot {
        page.family("snapshot_timestamp_seconds", "gauge", "When the newest snapshot was taken.");
        page.sample("snapshot_timestamp_seconds", &[], taken.timestamp_millis() as f64 / 1000.0);
    }
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text).into_response())
}
