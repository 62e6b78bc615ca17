//! Puts new definitions in the place of old ones, and decides what of their state can be kept.

use std::sync::Arc;

use arrow::array::RecordBatch;
use tailrace_sql::ObjectKind;

use super::Engine;
use super::catalog::{Catalog, Object};
use super::feed::Feed;
use super::job::Job;
use super::output::Moment;
use super::record::{JobRecord, Standing};
use super::state::State;
use crate::connectors::{FORMAT_OPTIONS, Options};
use crate::error::{Error, Result};
use crate::plan::{Kind, Node};
use crate::runtime::{Dataflow, feeds_of, operators_of};
use crate::state::SavedRows;
use crate::time::START;

/// How an object begins under its new definition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// With no state. A job's log keeps its rows.
    Afresh,
    /// Where it stands or, if it has failed, where its last snapshot does.
    Kept,
}

/// An option by which a source's new definition may make other rows of the same input.
pub struct Rereading<'a> {
    source: &'a Object,
    key: &'static str,
    /// It was left to be detected until now. Giving it is how a job that has met an ambiguous value is mended.
    only_settles: bool,
}

impl<'a> Rereading<'a> {
    /// The gravest, if there are several.
    pub fn of(old: &Object, source: &'a Object) -> Option<Self> {
        let [before, after] = [old, source].map(|object| Options::new(&object.create.options));
        let partitions = |options: &Options| options.written("partitions").unwrap_or("one").to_lowercase();
        let regrouped = (partitions(&before) != partitions(&after)).then_some(("partitions", false));
        let changed = FORMAT_OPTIONS.into_iter().filter(|key| before.written(key) != after.written(key));
        let changed = regrouped.into_iter().chain(changed.map(|key| (key, !before.has(key))));
        changed.min_by_key(|(_, only_settles)| *only_settles).map(|(key, only_settles)| Self {
            source,
            key,
            only_settles,
        })
    }

    fn reaches(&self, root: &Node) -> bool {
        let name = &self.source.name.local;
        any_node(root, &|node| matches!(&node.kind, Kind::Scan(scan) if scan.name.eq_ignore_ascii_case(name)))
    }
}

/// Restores an operator's tables as they are shown.
struct Transfer<'a>(&'a mut Dataflow, &'a str);

impl SavedRows for Transfer<'_> {
    fn add(&mut self, table: &str, rows: RecordBatch) -> Result<()> {
        self.0.restore(self.1, table, rows)
    }

    fn remove(&mut self, _table: &str, _ids: Vec<u64>) -> Result<()> {
        Ok(())
    }
}

fn any_node(node: &Node, is_meant: &dyn Fn(&Node) -> bool) -> bool {
    is_meant(node) || node.inputs.iter().any(|input| any_node(input, is_meant))
}

impl State {
    /// Whether a job has written rows that running it again would repeat.
    pub fn has_output(&self, job: &Job) -> bool {
        let discards = |option: &tailrace_sql::WithOption| {
            option.key == "connector" && option.text.eq_ignore_ascii_case("blackhole")
        };
        let record = if job.task.is_err() && self.is_durable { job.durable.job.clone() } else { job.record() };
        record.has_output
            && job.object.kind != ObjectKind::MaterializedView
            && !job.object.create.options.iter().any(discards)
    }

    /// How `new` can begin in the place of `old`, after the objects in `afresh` have lost their rows.
    pub fn start_of(
        &self,
        old: &Object,
        new: &Object,
        afresh: &[Arc<Object>],
        rereading: Option<&Rereading<'_>>,
    ) -> Result<Start> {
        let body = new.body()?;
        let Some(job) = self.job(old.id) else {
            let keeps_rows = old.create.query.is_none() && old.body().is_ok_and(|old| old.form() == body.form());
            let has_rows = self.feeds.get(&old.id).is_some_and(|feed| feed.contents.is_none() && feed.size().0 > 0);
            return match (keeps_rows && self.feeds.contains_key(&old.id) == body.feed.is_some(), has_rows) {
                (true, _) => self.check_not_null(old, new).map(|()| Start::Kept),
                (false, false) => Ok(Start::Afresh),
                (false, true) => Err(Error::sql(format!("the new definition of {old} cannot keep its rows"))
                    .with_hint(format!("DROP STREAM {} deletes them", old.name))),
            };
        };
        let (plan, record, has_output) = (new.job_plan()?, job.record(), self.has_output(job));
        if new.kind == ObjectKind::Stream && has_output && record.form != body.form() {
            return Err(Error::sql(format!("{old} cannot keep its rows, since its columns or its event time change"))
                .with_hint(format!("RESET JOB never deletes output; DROP STREAM {} does", old.name)));
        }
        if !record.has_started {
            return Ok(Start::Afresh);
        }
        let operators = operators_of(&plan.root);
        let had: Vec<(String, u64)> = match (&job.task, &record.flow) {
            (Err(_), Some(saved)) => saved.operators().map(|(id, meaning)| (id.to_string(), meaning)).collect(),
            _ => operators_of(&old.job_plan()?.root),
        };
        let lost: Vec<&str> = had.iter().filter(|own| !operators.contains(own)).map(|(id, _)| id.as_str()).collect();
        let is_same = record.meaning == plan.root.meaning && record.form == body.form();
        let withdraws = new.kind == ObjectKind::MaterializedView || any_node(&plan.root, &|node| node.changing);
        let rereading = rereading.filter(|rereading| rereading.reaches(&plan.root));
        let what = if !lost.is_empty() {
            format!("the state of {}, whose meaning or input changes", lost.join(", "))
        } else if job.task.is_err() && !self.is_durable {
            "the state that it lost when it failed".to_string()
        } else if let Some(Rereading { source, key, only_settles: false }) = rereading {
            format!("what it has read of {source}, whose option {key} changes")
        } else if let Some(input) = afresh.iter().find(|input| new.depends_on(&input.name)) {
            format!("its position in {input}, which starts afresh")
        } else if old.job_plan().is_ok_and(|old| old.planned.stop_after.is_some_and(|most| record.counted >= most))
            && plan.planned.stop_after.is_none_or(|most| record.counted < most)
        {
            "its position, which it gave up when it reached its LIMIT".to_string()
        } else if withdraws && !is_same {
            "the rows that it has produced, which the new query would not".to_string()
        } else {
            for (id, _) in operators.iter().filter(|own| !had.contains(own)) {
                tracing::warn!("job {}: {id} is new, and sees only the rows from now on", new.name);
            }
            if let Some(Rereading { source, key, .. }) = rereading {
                tracing::warn!("job {}: the option {key} of {source} holds only for the rows from now on", new.name);
            }
            return Ok(Start::Kept);
        };
        if lost.is_empty() && !has_output && self.could_recompute(new)? {
            return Ok(Start::Afresh);
        }
        let reset = format!("RESET JOB {}{}", new.name, if has_output { " KEEP OUTPUT" } else { "" });
        Err(Error::sql(format!("job {} cannot keep {what}", new.name))
            .with_hint(format!("to start it afresh, put {reset}; just before this statement")))
    }

    /// Refuses to keep rows that a new `NOT NULL` would not have let in.
    fn check_not_null(&self, old: &Object, new: &Object) -> Result<()> {
        let (Ok(before), Ok(after), Some(feed)) = (old.writable(), new.writable(), self.feeds.get(&old.id)) else {
            return Ok(());
        };
        for &column in after.not_null.iter().filter(|column| !before.not_null.contains(column)) {
            for rows in feed.present_in_archive(START)?().chain(feed.present_in_memory(START)?.into_iter().map(Ok)) {
                if rows?.batch.column(column).logical_null_count() > 0 {
                    let name = after.layout.schema.field(column).name();
                    return Err(Error::data(format!("{old} has rows whose {name} is NULL"))
                        .with_hint("leave out NOT NULL, or remove those rows first"));
                }
            }
        }
        Ok(())
    }

    /// Whether the database still holds all that a job has read, so that starting it afresh loses nothing.
    fn could_recompute(&self, job: &Object) -> Result<bool> {
        let plan = job.job_plan()?;
        let forgets = |name: &str| {
            let feed = self.catalog.find(&job.name.namespace, name).and_then(|read| self.feeds.get(&read.id));
            feed.is_some_and(|feed| feed.plan.retention.is_some())
        };
        Ok(plan.planned.timing.is_empty()
            && !any_node(&plan.root, &|node| matches!(node.kind, Kind::Scan(_)))
            && !feeds_of(&plan.root).iter().any(|feed| feed.looked_up || forgets(&feed.name)))
    }
}

impl Engine {
    /// Makes `catalog` the catalog, and starts these objects of it, in order. After an error nothing has changed.
    pub fn install(&self, state: &mut State, catalog: Arc<Catalog>, objects: &[(Arc<Object>, Start)]) -> Result<()> {
        let (mut displaced, mut jobs) = (Vec::new(), Vec::new());
        let started = objects.iter().try_for_each(|(object, start)| {
            let (standing, feed) = self.beginning(state, object, *start)?;
            displaced.extend(feed.map(|feed| (object.id, state.feeds.insert(object.id, feed))));
            jobs.extend(object.is_job().then(|| self.start_job(state, &catalog, object, standing)).transpose()?);
            Ok(())
        });
        if started.is_err() {
            for (id, feed) in displaced {
                state.feeds.remove(&id);
                state.feeds.extend(feed.map(|feed| (id, feed)));
            }
            return started;
        }
        for (object, start) in objects {
            match (&object.body()?.feed, state.feeds.get_mut(&object.id)) {
                (Some(plan), Some(feed)) => {
                    feed.redefine(plan)?;
                    if *start == Start::Afresh {
                        feed.rewind();
                    }
                }
                _ => drop(state.feeds.remove(&object.id)),
            }
        }
        state.jobs.retain(|job| !jobs.iter().any(|new: &Job| new.object.id == job.object.id));
        state.jobs.extend(jobs);
        self.adopt_catalog(state, catalog, &objects.iter().map(|(object, _)| object.clone()).collect::<Vec<_>>());
        Ok(())
    }

    /// Drops what `catalog` no longer has, and ends the queries that follow one of the `changed` objects.
    pub fn adopt_catalog(&self, state: &mut State, catalog: Arc<Catalog>, changed: &[Arc<Object>]) {
        let place = |id: u64| catalog.objects.iter().position(|object| object.id == id);
        state.feeds.retain(|id, _| place(*id).is_some());
        state.jobs.retain(|job| place(job.object.id).is_some());
        state.jobs.sort_by_cached_key(|job| place(job.object.id));
        for object in changed {
            let error = Error::cancelled(format!("{object} was dropped, replaced or reset"));
            state.end_subscribers(
                |reader| reader.task.inputs.list.iter().any(|input| input.object.id == object.id),
                &error,
            );
        }
        *self.catalog.lock() = catalog.clone();
        (state.catalog, state.has_unsaved_catalog) = (catalog, state.is_durable);
    }

    /// Where an object begins, and its feed unless that stays as it is.
    fn beginning(&self, state: &mut State, object: &Object, start: Start) -> Result<(Standing, Option<Feed>)> {
        let old = state.job(object.id);
        let has_output = old.is_some_and(|old| state.has_output(old));
        let mut standing = Standing { feed: old.and_then(|old| old.durable.feed.clone()), ..Standing::default() };
        match (old, start) {
            (Some(old), Start::Kept) => standing.job = old.record(),
            _ => {
                standing.job = JobRecord { is_paused: old.is_some_and(|old| old.is_paused), has_output, ..standing.job }
            }
        }
        let goes_back = state.is_durable && old.is_some_and(|old| old.task.is_err());
        let feed = if start == Start::Afresh && !has_output {
            standing.feed = None;
            self.load_feed(object, None, &mut state.unsaved)?
        } else if goes_back {
            self.load_feed(object, standing.feed.as_ref(), &mut state.unsaved)?
        } else {
            None
        };
        Ok((standing, feed))
    }

    fn start_job(
        &self,
        state: &mut State,
        catalog: &Catalog,
        object: &Arc<Object>,
        mut standing: Standing,
    ) -> Result<Job> {
        let moment = Moment { commit: state.commit, now: self.now() };
        (standing.job.meaning, standing.job.form) = (object.job_plan()?.root.meaning, object.body()?.form());
        let is_reading = |name: &String, _: &mut u64| object.reads.contains(name);
        standing.job.positions.retain(is_reading);
        // Without snapshots, the state moves straight from the old dataflow to the new.
        let old = state.jobs.iter_mut().find(|old| old.object.id == object.id).and_then(|old| old.task.as_mut().ok());
        let mut old = old.filter(|_| !state.is_durable && standing.job.has_started);
        if let Some(old) = &mut old {
            standing.job.flow = Some(old.save(&mut state.feeds, moment, &self.row_ids)?.saved);
        }
        let mut task = self.start_task(object, &standing.job, (catalog, &state.feeds), moment, &mut state.unsaved)?;
        if let (Some(old), Some(saved)) = (old, &standing.job.flow) {
            saved.operators().try_for_each(|(id, _)| old.flow.inspect(id, &mut Transfer(&mut task.flow, id)))?;
        }
        Ok(Job::new(object.clone(), Ok(task), standing))
    }
}
