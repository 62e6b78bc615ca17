//! A job: a task with a name, a status, and a place in the snapshots.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Instant;

use super::catalog::{Body, Catalog, JobPlan, Object};
use super::feed::{self, Feeds};
use super::inputs::Inputs;
use super::output::{Moment, Output};
use super::record::{JobRecord, Standing};
use super::task::Task;
use super::{Engine, JobInfo, JobStatus, Progress};
use crate::connectors::Options;
use crate::error::{Error, Result};
use crate::plan::Relation;
use crate::runtime::{Dataflow, Saved, Stats, operators_of};
use crate::storage::Changes;

pub struct Job {
    pub object: Arc<Object>,
    /// The error, once it has failed.
    pub task: Result<Task>,
    pub is_paused: bool,
    /// A statement is changing it, so it takes no steps and its sink keeps nothing back.
    pub is_suspended: bool,
    /// After `RESET JOB`, the scheduler leaves time for a `CREATE OR REPLACE`.
    pub rests_until: Option<Instant>,
    /// Where it stands in the newest snapshot, to which it goes back after a failure.
    pub durable: Standing,
    /// Its dataflow as last captured.
    pub captured: Option<Saved>,
    /// Its figures when it failed.
    pub last_stats: Stats,
}

impl Job {
    pub fn new(object: Arc<Object>, task: Result<Task>, durable: Standing) -> Self {
        let (is_paused, captured, last_stats) = (durable.job.is_paused, durable.job.flow.clone(), Stats::default());
        Self { object, task, is_paused, is_suspended: false, rests_until: None, durable, captured, last_stats }
    }

    pub fn status(&self) -> JobStatus {
        match &self.task {
            Err(_) => JobStatus::Failed,
            Ok(task) if task.has_ended() => JobStatus::Finished,
            Ok(_) if self.is_paused => JobStatus::Paused,
            Ok(_) => JobStatus::Running,
        }
    }

    /// Whether it owes work for commits, and so holds back the later jobs and the statements of its namespace.
    pub fn is_behind(&self) -> bool {
        !self.is_paused && !self.is_suspended && self.task.as_ref().is_ok_and(|task| task.is_behind)
    }

    /// Whether its sink has committed rows on their way, or has just found that they cannot arrive.
    pub fn is_delivering(&self) -> bool {
        !self.is_paused && self.task.as_ref().is_ok_and(|task| task.output.is_delivering().unwrap_or(true))
    }

    pub fn stats(&self) -> Stats {
        self.task.as_ref().map_or_else(|_| self.last_stats.clone(), |task| task.flow.stats())
    }

    pub fn info(&self) -> JobInfo {
        let (name, error) = (self.object.name.to_string(), self.task.as_ref().err().cloned());
        JobInfo {
            namespace: self.object.name.namespace.clone(),
            name,
            status: self.status(),
            progress: Progress::of(self.stats()),
            error,
        }
    }

    /// Where it stands now, with its dataflow as last captured.
    pub fn record(&self) -> JobRecord {
        let mut record = JobRecord { is_paused: self.is_paused, ..self.durable.job.clone() };
        if let Ok(task) = &self.task {
            record.has_output |= task.counted > 0;
            (record.is_closed, record.counted) = (task.inputs.is_closed, task.counted);
            record.flow = self.captured.clone();
            record.has_started = task.has_started;
            if task.has_started {
                record.positions = task.inputs.positions();
            }
            if task.has_ended() {
                // No feed need keep anything for it.
                record.positions.values_mut().for_each(|position| *position = u64::MAX);
            }
        }
        record
    }
}

impl Body {
    /// The columns and times of its rows, in words. Rows that were kept under one form do not fit another.
    pub fn form(&self) -> String {
        let columns: Vec<_> = self.schema.fields().iter().map(|f| format!("{} {}", f.name(), f.data_type())).collect();
        let mut form = columns.join(", ");
        if let (Some(Relation::Stored { shape, .. }), Some(feed)) = (&self.relation, &self.feed) {
            let times: Vec<_> = shape.clocks.iter().map(|clock| (&clock.columns, clock.bound)).collect();
            let _ = write!(form, "; key {:?}; times {times:?} of {}", feed.key, feed.bounds);
        }
        form
    }
}

impl Object {
    pub fn job_plan(&self) -> Result<&JobPlan> {
        self.body()?.job.as_ref().ok_or_else(|| Error::internal(format!("{self} is not a job")))
    }
}

impl Engine {
    /// Makes a job's task stand where `record` says, with its operators' state from the newest snapshot. Tables
    /// there that are no longer its own are dropped through `unsaved`.
    pub fn start_task(
        &self,
        object: &Object,
        record: &JobRecord,
        (catalog, feeds): (&Catalog, &Feeds),
        moment: Moment,
        unsaved: &mut Changes,
    ) -> Result<Task> {
        let (plan, owner) = (object.job_plan()?, object.name.qualified());
        let operators = operators_of(&plan.root);
        let is_kept = |(id, meaning): (&str, u64)| operators.iter().any(|own| own.0 == id && own.1 == meaning);
        if let Some((lost, _)) = record.flow.iter().flat_map(Saved::operators).find(|saved| !is_kept(*saved)) {
            return Err(Error::storage(format!("the saved state {lost} does not fit the plan of {object}"))
                .with_hint(format!("RESET JOB {} starts it afresh", object.name)));
        }
        let reading = self.reading(format!("job {owner}"));
        let mut flow = Dataflow::new(&plan.root, &self.job_environment(object), reading.clone(), record.flow.as_ref())?;
        flow.trace(self.settings.lock().trace_changes);
        if let Some(storage) = self.storage() {
            for key in storage.tables().iter().filter(|key| key.owner == owner && key.operator != feed::OPERATOR) {
                if record.flow.iter().flat_map(Saved::operators).any(|(id, _)| id == key.operator) {
                    storage.read(key)?.try_for_each(|rows| flow.restore(&key.operator, &key.table, rows?))?;
                } else {
                    unsaved.drop_tables(&owner, Some(&key.operator));
                }
            }
        }
        let mut inputs =
            Inputs::attach(flow.feeds(), (catalog, &object.name.namespace), feeds, &record.positions, moment)?;
        (inputs.is_closed, inputs.reading) = (record.is_closed, reading);
        let output = if object.body()?.feed.is_some() {
            Output::Feed(object.id)
        } else {
            let job = self.storage().map(|storage| format!("{}/{owner}", storage.id()));
            let resolver = self.resolver_of(&object.name.namespace, object.is_confined);
            let options = Options::new(&object.create.options).within(&resolver);
            let mut request = self.sink_request(&plan.schema, job, &options);
            request.outbox = self.storage().map(|storage| storage.outbox(&owner));
            let mut sink = self.sink(&options, request)?;
            sink.recover(self.storage().map_or(0, |storage| storage.number()), record.sink.as_ref())?;
            Output::Sink(sink)
        };
        let mut task = Task::new(plan, flow, inputs, output);
        (task.counted, task.has_started) = (record.counted, record.has_started);
        if !task.has_ended() {
            task.backfill = self.backfill_job(object, catalog, !record.has_started)?;
        }
        Ok(task)
    }
}
