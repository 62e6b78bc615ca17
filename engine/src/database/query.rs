//! Queries: one shot, or following their input. Each takes what it needs under the lock, and runs without it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use tailrace_sql::{Emit, Query};

use super::catalog::{Catalog, JobPlan, Object};
use super::connection::{Answer, Call};
use super::feed::Feeds;
use super::inputs::Inputs;
use super::lookup::Lookup;
use super::output::{Moment, Output, feed_of, with_op_column};
use super::remote::{Errand, settle};
use super::scheduler::{BRIEFLY, POLL, REFRESH};
use super::state::{State, Subscriber};
use super::task::Task;
use super::write::Target;
use super::{Engine, Watch, threads};
use crate::connectors::{self, Options};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result, guarded};
use crate::plan::{Goal, Planned};
use crate::runtime::{AtEnd, Contents, Dataflow, OneShot, Reading, bytes_of, feeds_of};

/// A one-shot query that is planned, and has yet to be given its rows.
pub struct Prepared {
    pub planned: Planned,
    /// The logs, tables and views that it reads, by the names that it knows them by.
    pub reads: Vec<(String, Arc<Object>)>,
    lookup: Option<Lookup>,
    pub errand: Option<Errand>,
}

impl Prepared {
    fn run(&self, run: &OneShot, engine: &Engine, emit: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        match &self.errand {
            Some(errand) => errand.rows(&self.planned, run, None, emit).map(drop),
            None => run.run(&self.planned, &engine.session, emit),
        }
    }
}

impl State {
    /// Refuses an object that has been replaced since a statement was planned, or whose job has failed.
    pub fn check_current(&self, object: &Arc<Object>) -> Result<()> {
        if !self.catalog.objects.iter().any(|present| Arc::ptr_eq(present, object)) {
            return Err(Error::sql(format!("{object} was dropped or replaced meanwhile")).with_hint("try again"));
        }
        self.check_readable(object)
    }
}

/// Plain rows, in batches that are not too small. They are made anew for each scan of the relation.
pub fn plain(deltas: Vec<Delta>) -> Contents {
    let deltas = Arc::new(deltas);
    Arc::new(move || {
        let (deltas, mut start) = (deltas.clone(), 0);
        Box::new(std::iter::from_fn(move || {
            let mut rows = 0;
            let mut end = start;
            while end < deltas.len() && (end == start || rows + deltas[end].len() <= BATCH_ROWS) {
                rows += deltas[end].len();
                end += 1;
            }
            let group = &deltas[std::mem::replace(&mut start, end)..end];
            (!group.is_empty()).then(|| Delta::concat(group)?.unit_weights())
        }))
    })
}

fn after_archived(archived: Contents, held: Contents, object: Arc<Object>, reading: Reading) -> Contents {
    Arc::new(move || {
        let (object, reading) = (object.clone(), reading.clone());
        Box::new(archived().map(move |rows| object.as_read(rows?, &reading)).chain(held()))
    })
}

impl Call<'_> {
    pub fn query(&self, query: &Query) -> Result<Answer> {
        if let Some(emit) = query.emit {
            return self.follow(query, emit);
        }
        let prepared = self.prepare(&self.engine.catalog(), query)?;
        let run = self.one_shot(&prepared)?;
        let (engine, watch, schema) = (self.engine.clone(), self.watch.clone(), prepared.planned.schema.clone());
        threads::run_aside(move || {
            let planned = &prepared.planned;
            let mut emit = |rows: RecordBatch| {
                watch.send(batch_of(&planned.schema, rows.columns().to_vec(), rows.num_rows())?)?;
                watch.wait_for_room()
            };
            watch.end(guarded(|| prepared.run(&run, &engine, &mut emit)).err());
        })?;
        Ok(Answer { schema, emit: None, watch: self.watch.clone() })
    }

    pub fn prepare(&self, catalog: &Catalog, query: &Query) -> Result<Prepared> {
        self.prepare_for(catalog, query, Goal::OneShot)
    }

    pub fn prepare_for(&self, catalog: &Catalog, query: &Query, goal: Goal) -> Result<Prepared> {
        if !self.engine.is_live() {
            // Planning reads the state of jobs, where the query asks for it.
            drop(self.engine.caught_up(&self.watch.control)?);
        }
        let scope = self.scope(catalog);
        let planned = scope.planner().query(query, goal)?;
        let held = |name: &String| {
            let object = catalog.find(self.namespace, name)?;
            object.body.as_ref().ok()?.feed.as_ref().map(|_| (name.clone(), object.clone()))
        };
        let reads: Vec<_> = planned.reads.iter().filter_map(held).collect();
        let lookup = match &reads[..] {
            [(_, object)] if planned.reads.len() == 1 => Lookup::of_query(&scope, object, query),
            _ => None,
        };
        let errand = self.errand(&scope, query, &planned, goal);
        Ok(Prepared { planned, reads, lookup, errand })
    }

    /// Takes the rows that a query reads, once the jobs have caught up.
    pub fn one_shot(&self, prepared: &Prepared) -> Result<OneShot> {
        self.one_shot_under(&mut *self.engine.caught_up(&self.watch.control)?, prepared)
    }

    pub fn one_shot_under(&self, state: &mut State, prepared: &Prepared) -> Result<OneShot> {
        let reading = Reading { at_end: AtEnd::Close, ..self.engine.reading(String::new()) };
        let mut feeds = HashMap::new();
        for (name, object) in &prepared.reads {
            state.check_current(object)?;
            let mut transaction = self.transaction.borrow_mut();
            let (feed, now) = (feed_of(&mut state.feeds, object.id)?, self.engine.now());
            let archived = feed.present_in_archive(now)?;
            let rows = Target::new(object, feed, transaction.as_mut()).rows(prepared.lookup.as_ref(), now)?;
            let held = plain(rows.into_iter().map(|rows| object.as_read(rows, &reading)).collect::<Result<_>>()?);
            feeds.insert(name.clone(), after_archived(archived, held, object.clone(), reading.clone()));
        }
        Ok(OneShot {
            environment: self.engine.environment(self.allowance(false)),
            reading,
            feeds,
            control: self.watch.control.clone(),
        })
    }

    /// Runs a query, and gives all its rows as one batch.
    pub fn gather(&self, run: &OneShot, prepared: &Prepared) -> Result<RecordBatch> {
        let (planned, mut batches, mut charge) = (&prepared.planned, Vec::new(), self.memory().charge());
        prepared.run(run, self.engine, &mut |rows| {
            charge.grow(bytes_of(&rows.clone().into()))?;
            batches.push(batch_of(&planned.schema, rows.columns().to_vec(), rows.num_rows())?);
            Ok(())
        })?;
        Ok(arrow::compute::concat_batches(&planned.schema, &batches)?)
    }

    pub fn collect(&self, query: &Query) -> Result<RecordBatch> {
        let prepared = self.prepare(&self.engine.catalog(), query)?;
        self.gather(&self.one_shot(&prepared)?, &prepared)
    }

    pub fn copy(&self, query: &Query, options: &Options) -> Result<u64> {
        let prepared = self.prepare(&self.engine.catalog(), query)?;
        let (planned, mut count) = (&prepared.planned, 0);
        let mut sink = connectors::copy_to(options, self.engine.sink_request(&planned.schema, None, options))?;
        let run = self.one_shot(&prepared)?;
        if let Some(errand) = &prepared.errand
            && let Some(share) = sink.share()?
        {
            let outcome = settle(&mut *sink, errand.rows(planned, &run, Some(share), &mut |_| Ok(())))?;
            return sink.finish().map(|()| outcome.rows_staged);
        }
        prepared.run(&run, self.engine, &mut |rows| {
            count += rows.num_rows() as u64;
            sink.write(&batch_of(&planned.schema, rows.columns().to_vec(), rows.num_rows())?.into())
        })?;
        sink.finish().map(|()| count)
    }

    pub fn goal_of(&self, emit: Option<Emit>) -> Goal {
        let replay = self.engine.is_replay();
        match emit {
            None => Goal::OneShot,
            Some(Emit::Changes) => Goal::Changes { replay },
            Some(Emit::Final) => Goal::Final { replay },
        }
    }

    /// An `EMIT` query. If feeds may still bring it rows the scheduler steps it, and otherwise a thread of its own.
    pub fn follow(&self, query: &Query, emit: Emit) -> Result<Answer> {
        if self.in_transaction() {
            let error = Error::sql("a query with EMIT cannot be part of a transaction");
            return Err(error.with_hint("COMMIT or ROLLBACK first").at(query.emit_span));
        }
        let (engine, catalog) = (self.engine, self.engine.catalog());
        let (scope, goal) = (self.scope(&catalog), self.goal_of(Some(emit)));
        let planned = scope.planner().query(query, goal)?;
        let errand = self.errand(&scope, query, &planned, goal);
        let schema = if emit == Emit::Changes { with_op_column(&planned.schema)? } else { planned.schema.clone() };
        let plan = JobPlan::new(planned, schema.clone())?;
        let is_alone = feeds_of(&plan.root).is_empty() || !engine.is_live();
        let environment = engine.environment(self.allowance(!is_alone));
        let mut flow = Dataflow::new(&plan.root, &environment, engine.reading(String::new()), None)?;
        flow.warn_through(&self.watch.control);
        flow.trace(engine.settings.lock().trace_changes);
        let mut state = engine.caught_up(&self.watch.control)?;
        let mut moment = Moment { commit: state.commit, now: engine.now() };
        let mut inputs =
            Inputs::attach(flow.feeds(), (&catalog, self.namespace), &state.feeds, &BTreeMap::new(), moment)?;
        inputs.list.iter().try_for_each(|input| state.check_current(&input.object))?;
        (inputs.is_closed, inputs.reading) = (engine.is_replay(), engine.reading(String::new()));
        let output = Output::Reader { watch: self.watch.clone(), step: Vec::new(), may_wait: is_alone };
        let (mut task, watch) = (Task::new(&plan, flow, inputs, output), self.watch.clone());
        let reading = engine.reading(String::new());
        task.backfill = errand.map(|errand| engine.backfill(errand, &plan.planned, reading, watch.clone()));
        if is_alone {
            let ids = task.inputs.list.iter().map(|input| input.object.id);
            let mut feeds: Feeds = ids.filter_map(|id| Some((id, state.feeds.get(&id)?.detached()))).collect();
            let is_live = engine.is_live();
            threads::run_aside(move || {
                let outcome = guarded(|| run_alone(&mut task, &mut feeds, &mut moment, &watch, is_live));
                Subscriber { task, watch }.end(outcome.err());
            })?;
        } else {
            state.subscribers.push(Subscriber { task, watch });
            drop(state);
            engine.start_threads()?;
        }
        Ok(Answer { schema, emit: Some(emit), watch: self.watch.clone() })
    }
}

fn run_alone(task: &mut Task, feeds: &mut Feeds, moment: &mut Moment, watch: &Watch, is_live: bool) -> Result<()> {
    let mut refreshed = Instant::now();
    loop {
        watch.wait_for_room()?;
        let activity = task.take_turn(feeds, moment, true)?;
        if task.has_ended() || !(activity.has_worked || activity.is_waiting || is_live) {
            return Ok(());
        }
        if refreshed.elapsed() >= REFRESH || !activity.has_worked {
            watch.publish(task.flow.stats());
            refreshed = Instant::now();
        }
        if !activity.has_worked {
            watch.rest(if activity.is_waiting { BRIEFLY } else { POLL })?;
        }
    }
}
