//! The figures of one namespace's jobs and relations, all taken at one moment.

use chrono::{DateTime, Utc};
use tailrace_sql::ObjectKind;

use super::Served;
use crate::database::feed::Feed;
use crate::database::job::Job;
use crate::database::state::State;
use crate::database::{Engine, JobStatus, moment_of};
use crate::error::{Error, Result};
use crate::runtime::Stats;
use crate::time::{SECOND, Time};

/// Counting stops here, since it is done under the lock.
const MOST_WINDOWS_COUNTED: usize = 10_000;

#[derive(Debug)]
pub struct Report {
    pub jobs: Vec<JobReport>,
    pub relations: Vec<RelationReport>,
    /// When the newest snapshot was taken.
    pub snapshot: Option<DateTime<Utc>>,
}

#[derive(Debug)]
pub struct JobReport {
    pub name: String,
    pub kind: ObjectKind,
    /// As `SHOW CREATE` gives it.
    pub sql: String,
    pub status: JobStatus,
    pub error: Option<Error>,
    pub stats: Stats,
    pub watermark: Option<DateTime<Utc>>,
    /// How far its watermark is behind the clock.
    pub lag_seconds: Option<f64>,
    /// Each log, table or view that it reads, with the number of changes that it has yet to take.
    pub inputs: Vec<(String, u64)>,
    pub groups: Vec<GroupReport>,
}

#[derive(Debug)]
pub struct GroupReport {
    pub name: String,
    /// Closed windows that have not been handed out.
    pub waiting: usize,
    /// Those that have been, and are not acknowledged.
    pub leased: usize,
}

/// A log, table or materialized view.
#[derive(Debug)]
pub struct RelationReport {
    pub name: String,
    pub kind: ObjectKind,
    pub rows: usize,
    pub bytes: usize,
    /// Rows and withdrawals, since it was created.
    pub changes: u64,
}

impl JobReport {
    pub fn state_bytes(&self) -> usize {
        self.stats.nodes.iter().map(|node| node.size.bytes).sum()
    }

    pub fn busy_seconds(&self) -> f64 {
        self.stats.nodes.iter().map(|node| node.busy).sum::<std::time::Duration>().as_secs_f64()
    }

    pub fn pending_rows(&self) -> u64 {
        self.inputs.iter().map(|(_, rows)| rows).sum()
    }
}

impl Engine {
    pub fn report(&self, namespace: &str) -> Result<Report> {
        let snapshot = self.storage().and_then(|storage| storage.snapshots().last().map(|info| info.taken));
        let (state, now) = (self.lock()?, self.now());
        let objects = || state.catalog.within(namespace);
        let jobs = objects().filter_map(|object| state.job(object.id)).map(|job| job_report(&state, job, now));
        let relations = objects().filter_map(|object| {
            let feed = state.feeds.get(&object.id)?;
            let ((rows, bytes), changes) = (feed.size(), feed.entries.end_offset);
            Some(RelationReport { name: object.name.to_string(), kind: object.kind, rows, bytes, changes })
        });
        Ok(Report { jobs: jobs.collect(), relations: relations.collect(), snapshot })
    }
}

impl Served {
    pub fn report(&self) -> Result<JobReport> {
        let state = self.engine.lock()?;
        let job = state.job(self.object.id).ok_or_else(|| Error::sql(format!("{} was dropped", self.object)))?;
        Ok(job_report(&state, job, self.engine.now()))
    }
}

fn job_report(state: &State, job: &Job, now: Time) -> JobReport {
    let pending = |feed: &Feed, position: u64| feed.entries.end_offset - feed.entries.offset_of(position);
    let inputs = match &job.task {
        Ok(task) if task.has_ended() => Vec::new(),
        Ok(task) => task.inputs.list.iter().map(|input| (input.object.name.to_string(), input.position)).collect(),
        Err(_) => job.durable.job.positions.clone().into_iter().collect(),
    };
    let inputs = inputs.into_iter().filter_map(|(name, position)| {
        let feed = state.feeds.get(&state.catalog.find(&job.object.name.namespace, &name)?.id)?;
        Some((name, pending(feed, position)))
    });
    let groups = state.feeds.get(&job.object.id).into_iter().flat_map(|feed| {
        feed.groups.record.by_name.iter().map(|(name, group)| GroupReport {
            name: name.clone(),
            waiting: feed.closed_windows(group.next).take(MOST_WINDOWS_COUNTED).count(),
            leased: group.leases.len(),
        })
    });
    let stats = job.stats();
    let watermark = stats.watermark.and_then(moment_of);
    JobReport {
        name: job.object.name.to_string(),
        kind: job.object.kind,
        sql: crate::secrets::masked(&job.object.create.canonical).into_owned(),
        status: job.status(),
        error: job.task.as_ref().err().cloned(),
        lag_seconds: watermark.and(stats.watermark).map(|time| (now - time) as f64 / SECOND as f64),
        watermark,
        stats,
        inputs: inputs.collect(),
        groups: groups.collect(),
    }
}
