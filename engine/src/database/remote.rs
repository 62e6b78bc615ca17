//! Hands a query to other processes, which plan it again from its text and the definitions that it uses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tailrace_sql::{Parsed, Query, Statement};

use super::catalog::{Catalog, Object, Scope};
use super::connection::Call;
use super::define::{creation, goal_of};
use super::output::present;
use super::record::Inferred;
use super::{Engine, Watch};
use crate::connectors::{self, Options, Sink};
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::plan::{Goal, Planned, PlannedAt, Planner};
use crate::pool::Pool;
use crate::runtime::{Allowance, Dataflow, Emit, Environment, OneShot, Reading};

/// The processes that a database gives its queries to.
pub trait Remote: Debug + Send + Sync {
    /// Fails if they cannot be reached.
    fn check(&self) -> Result<()>;

    /// Whether `planned` can run there. If not, it warns, beginning with `label`.
    fn takes(&self, planned: &Planned, goal: Goal, label: &str) -> bool;

    /// Lines for `EXPLAIN`.
    fn explain(&self, planned: &Planned, goal: Goal, pool: &Pool) -> Result<Vec<String>>;

    /// Reads the sources to their present end. `emit` gets no row until all have been computed.
    fn run(&self, work: &Work<'_>, emit: &mut Emit<'_>) -> Result<Outcome>;
}

pub struct Work<'a> {
    pub recipe: &'a Recipe,
    pub planned: &'a Planned,
    /// How to read, the rows of the feeds, and the way to stop.
    pub run: &'a OneShot,
    /// From [`Sink::share`], if the rows are to be written where they are computed.
    pub sink: Option<String>,
}

#[derive(Default)]
pub struct Outcome {
    /// Unless the query was a one-shot: a dataflow that stands where the work ended.
    pub flow: Option<Dataflow>,
    /// For [`Sink::adopt`].
    pub staged: Vec<Value>,
    pub rows_staged: u64,
    /// Lines for `EXPLAIN ANALYZE`.
    pub figures: Vec<String>,
}

/// All that it takes to plan a query again. `${NAME}` stands in it as it was written.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Recipe {
    /// Each comes after all that it reads.
    definitions: Vec<(String, Inferred)>,
    statement: String,
    inferred: Inferred,
    pub goal: Goal,
    planned_at: Option<DateTime<Utc>>,
    #[serde(skip)]
    pub parameters: Vec<ScalarValue>,
}

impl Recipe {
    fn new(scope: &Scope<'_>, statement: &str, planned: &Planned, goal: Goal) -> Self {
        let read: Vec<_> = planned.reads.iter().filter_map(|name| scope.catalog.find(scope.namespace, name)).collect();
        let is_needed =
            |object: &&Arc<Object>| read.iter().any(|read| read.id == object.id || read.depends_on(&object.name));
        let needed = scope.catalog.within(scope.namespace).filter(is_needed);
        Self {
            definitions: needed.map(|object| (object.create.canonical.clone(), object.inferred.clone())).collect(),
            statement: statement.into(),
            inferred: scope.inferred.borrow().clone(),
            goal,
            planned_at: planned.planned_at,
            parameters: scope.parameters.to_vec(),
        }
    }
}

fn query_of(statement: &Statement) -> Option<&Query> {
    match statement {
        Statement::Query(query) | Statement::Copy { query, .. } => Some(query),
        Statement::Insert(insert) => Some(&insert.source),
        Statement::Explain { statement, .. } => query_of(statement),
        _ => creation(statement)?.1.query.as_ref(),
    }
}

fn parse(sql: &str) -> Result<Parsed> {
    tailrace_sql::parse(sql)?.pop().ok_or_else(|| Error::internal("a statement is empty"))
}

/// A query that is to run elsewhere.
pub struct Errand {
    remote: Arc<dyn Remote>,
    recipe: Recipe,
}

impl Errand {
    /// With a `sink` that can be shared, the rows go there and not to `emit`.
    pub fn run(&self, planned: &Planned, run: &OneShot, share: Option<String>, emit: &mut Emit<'_>) -> Result<Outcome> {
        self.remote.run(&Work { recipe: &self.recipe, planned, run, sink: share }, emit)
    }

    /// Runs a one-shot query.
    pub fn rows(
        &self,
        planned: &Planned,
        run: &OneShot,
        share: Option<String>,
        emit: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<Outcome> {
        self.run(planned, run, share, &mut |delta| {
            run.control.check()?;
            let rows = delta.unit_weights()?.batch;
            emit(batch_of(&planned.schema, rows.columns().to_vec(), rows.num_rows())?)
        })
    }
}

/// Lets a shared sink take over what was staged for it, or delete that if the work has failed.
pub fn settle(sink: &mut dyn Sink, outcome: Result<Outcome>) -> Result<Outcome> {
    let adopted = sink.adopt(outcome.as_ref().map_or(&[], |outcome| &outcome.staged));
    outcome.and_then(|outcome| adopted.map(|()| outcome))
}

/// The first read of the sources of a job or an `EMIT` query, which is to happen elsewhere.
pub struct Backfill {
    pub errand: Errand,
    pub planned: Planned,
    pub run: OneShot,
    /// Closing the database stops the work through this, for as long as it is held.
    _watch: Arc<Watch>,
}

impl Call<'_> {
    /// The errand for `query`, if it is this statement's own and there is somewhere else to run it.
    pub fn errand(&self, scope: &Scope<'_>, query: &Query, planned: &Planned, goal: Goal) -> Option<Errand> {
        let (remote, parsed) = self.engine.options.remote.clone().zip(self.parsed)?;
        let is_own = query_of(&parsed.statement).is_some_and(|own| std::ptr::eq(own, query));
        (is_own && remote.takes(planned, goal, "the query"))
            .then(|| Errand { remote, recipe: Recipe::new(scope, &parsed.text, planned, goal) })
    }
}

impl Engine {
    pub(super) fn backfill(&self, errand: Errand, planned: &Planned, reading: Reading, watch: Arc<Watch>) -> Backfill {
        let control = watch.control.clone();
        let run =
            OneShot { environment: self.environment(Allowance::default()), reading, feeds: HashMap::new(), control };
        Backfill { errand, planned: planned.clone(), run, _watch: watch }
    }

    /// The backfill of a job that has yet to end, if there is somewhere else to run it.
    pub(super) fn backfill_job(&self, object: &Object, catalog: &Catalog, is_new: bool) -> Result<Option<Backfill>> {
        let (Some(remote), Some(query)) = (self.options.remote.clone(), &object.create.query) else { return Ok(None) };
        let (planned, label) = (&object.job_plan()?.planned, format!("job {}", object.name));
        let goal = goal_of(object.kind, &object.create, query, true);
        if !is_new {
            tracing::warn!("{label} runs in this process, not on the cluster: it goes on from its saved state");
        }
        if !is_new || !remote.takes(planned, goal, &label) {
            return Ok(None);
        }
        let scope = Scope::new(self, catalog, &object.name.namespace, false);
        scope.inferred.replace(object.inferred.clone());
        let errand = Errand { remote, recipe: Recipe::new(&scope, &object.create.canonical, planned, goal) };
        let watch = Arc::new(Watch::new("".into(), tailrace_sql::Span::empty()));
        self.watches.lock().push(Arc::downgrade(&watch));
        Ok(Some(self.backfill(errand, planned, self.reading(label), watch)))
    }
}

/// Another process's query, planned here.
pub struct Replica {
    engine: Arc<Engine>,
    statement: Statement,
    pub planned: Planned,
    /// The columns of its sink.
    written: SchemaRef,
}

impl Replica {
    pub fn plan(options: super::Options, recipe: &Recipe) -> Result<Self> {
        let (engine, namespace) = (Engine::open(options)?, Arc::from(super::DEFAULT_NAMESPACE));
        let mut catalog = Catalog::default();
        for (sql, inferred) in &recipe.definitions {
            let statement = parse(sql)?.statement;
            let (kind, create) = creation(&statement).ok_or_else(|| Error::internal("a definition is no CREATE"))?;
            let scope =
                Scope { inferred: RefCell::new(inferred.clone()), ..Scope::new(&engine, &catalog, &namespace, false) };
            let object = scope.define(engine.new_object_id(), kind, create, true)?;
            catalog.objects.push(Arc::new(object));
        }
        let statement = parse(&recipe.statement)?.statement;
        let query = query_of(&statement).ok_or_else(|| Error::internal("the statement has no query"))?;
        let (inferred, parameters) = (RefCell::new(recipe.inferred.clone()), &recipe.parameters[..]);
        let scope = Scope { inferred, parameters, ..Scope::new(&engine, &catalog, &namespace, false) };
        let mut session = engine.session.clone();
        session.config_mut().set_extension(Arc::new(PlannedAt(recipe.planned_at)));
        let planned = Planner { session: &session, ..scope.planner() }.query(query, recipe.goal)?;
        let written = match &statement {
            Statement::CreateSink(create) => {
                let object = scope.define(engine.new_object_id(), tailrace_sql::ObjectKind::Sink, create, true)?;
                object.job_plan()?.schema.clone()
            }
            _ => planned.schema.clone(),
        };
        Ok(Self { engine, statement, planned, written })
    }

    pub fn environment(&self) -> Environment {
        self.engine.environment(Allowance::default())
    }

    pub fn session(&self) -> &SessionState {
        &self.engine.session
    }

    /// Its sink, which stages rows for the one that gave `share`.
    pub fn sink(&self, share: String) -> Result<Box<dyn Sink>> {
        let within = |options| Options::new(options).within(&self.engine.resolver);
        let request = |options: &Options| self.engine.sink_request(&self.written, Some(share), options);
        match &self.statement {
            Statement::CreateSink(create) => {
                let options = within(&create.options);
                self.engine.sink(&options, request(&options))
            }
            Statement::Copy { path, path_span, options, .. } => {
                let options = within(options).with("path", path, *path_span);
                connectors::copy_to(&options, request(&options))
            }
            _ => Err(Error::internal("the statement has no sink")),
        }
    }

    /// The root's rows as its sink takes them.
    pub fn present(&self, rows: Delta) -> Result<Delta> {
        present(rows, &self.written)
    }
}
