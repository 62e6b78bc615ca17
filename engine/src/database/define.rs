//! From a `CREATE` statement to an object: its columns, its source or feed, and its job's plan.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use tailrace_sql::sqlparser::ast::{Expr, Ident};
use tailrace_sql::{ColumnKind, Create, Emit, ObjectKind, Query, Statement};

use super::catalog::{Body, JobPlan, Name, Object, Scope, Writable, column_position};
use super::feed::{FeedPlan, Retention, WindowColumns};
use super::output::with_op_column;
use super::record::Columns;
use crate::connectors::{Options, Source};
use crate::error::{Error, Result};
use crate::plan::{Clock, Goal, Layout, Planned, Relation, Root, Shape, StoredKind, walk};
use crate::time::Time;

/// The kind and the definition of a `CREATE`.
pub fn creation(statement: &Statement) -> Option<(ObjectKind, &Create)> {
    Some(match statement {
        Statement::CreateStream(create) => (ObjectKind::Stream, create),
        Statement::CreateTable(create) => (ObjectKind::Table, create),
        Statement::CreateView(create) => (ObjectKind::View, create),
        Statement::CreateMaterializedView(create) => (ObjectKind::MaterializedView, create),
        Statement::CreateSink(create) => (ObjectKind::Sink, create),
        _ => return None,
    })
}

/// What the query of a `CREATE` is planned for.
pub fn goal_of(kind: ObjectKind, create: &Create, query: &Query, replay: bool) -> Goal {
    let takes_changes = kind == ObjectKind::MaterializedView || Options::new(&create.options).has("key");
    match (kind, query.emit) {
        (ObjectKind::View | ObjectKind::Table, _) => Goal::OneShot,
        (_, Some(Emit::Changes)) => Goal::Changes { replay },
        (_, None) if takes_changes => Goal::Changes { replay },
        _ => Goal::Final { replay },
    }
}

impl JobPlan {
    pub fn new(planned: Planned, schema: SchemaRef) -> Result<Self> {
        match planned.root.clone() {
            Root::Incremental(root) => Ok(Self { planned, root, schema }),
            Root::Batch(_) => Err(Error::internal("a query that follows its input was planned as a batch")),
        }
    }
}

impl Scope<'_> {
    /// With `replay`, a job may wait for the end of its input.
    pub fn define(&self, id: u64, kind: ObjectKind, create: &Create, replay: bool) -> Result<Object> {
        let name = Name::parse(self.namespace, &create.name)?;
        let (options, is_confined) = (self.options(&create.options), self.tenant.is_some());
        let mut reads = BTreeSet::new();
        let body = match &create.query {
            Some(query) if kind != ObjectKind::Table => {
                let planned = self.planner().query(query, goal_of(kind, create, query, replay))?;
                for read in planned.reads.iter().filter_map(|read| self.catalog.find(self.namespace, read)) {
                    reads.extend(read.reads.iter().cloned().chain([read.name.to_string()]));
                }
                derived(kind, create, query, &options, planned)?
            }
            Some(query) => self.written(kind, create, &options, self.columns_of(query)?)?,
            None if options.without(&["retention"]).is_empty() => {
                self.written(kind, create, &options, self.stored_columns(create)?)?
            }
            None => self.outside(kind, create, &options)?,
        };
        Ok(Object {
            id,
            name,
            kind,
            create: create.clone(),
            is_confined,
            inferred: self.inferred.take(),
            reads,
            body: Ok(body),
        })
    }

    /// The columns of `CREATE TABLE ... AS`, whose query is never needed again.
    fn columns_of(&self, query: &Query) -> Result<SchemaRef> {
        if let Some(remembered) = self.inferred.borrow().get("") {
            return remembered.schema();
        }
        let schema = renamed(&self.planner().query(query, Goal::OneShot)?.schema, &[])?;
        self.inferred.replace([(String::new(), Columns::of(&schema, 0))].into());
        Ok(schema)
    }

    fn stored_columns(&self, create: &Create) -> Result<SchemaRef> {
        let mut fields = Vec::new();
        for column in &create.columns {
            if let ColumnKind::Stored { data_type, .. } = &column.kind {
                let data_type = self.planner().column_type(data_type).map_err(|error| error.at(column.span))?;
                fields.push(Field::new(&column.name.value, data_type, true));
            }
        }
        Ok(Arc::new(Schema::new(fields)))
    }

    fn layout(&self, create: &Create, stored: SchemaRef, hidden: usize) -> Result<Arc<Layout>> {
        let declares = create.columns.iter().any(|column| matches!(column.kind, ColumnKind::Stored { .. }));
        let skipped = if declares { 0 } else { stored.fields().len() - hidden };
        let mut computed = Vec::new();
        for (position, column) in create.columns.iter().enumerate() {
            if let ColumnKind::Computed(expr) = &column.kind {
                computed.push((skipped + position, column.name.clone(), at_time_of_writing(expr)?));
            }
        }
        let watermark = create.watermark.as_ref().map(|watermark| (&watermark.column, Time::from(watermark.delay)));
        Ok(Arc::new(self.planner().layout(stored, hidden, &computed, watermark)?))
    }

    /// A stream or table that a connector reads.
    fn outside(&self, kind: ObjectKind, create: &Create, options: &Options) -> Result<Body> {
        let mut has_constraints = !create.primary_key.is_empty();
        for column in &create.columns {
            if let ColumnKind::Stored { default, not_null, .. } = &column.kind {
                has_constraints |= not_null;
                if default.is_some() {
                    return Err(Error::sql("DEFAULT applies only to rows that are inserted")
                        .with_hint("add a computed column with coalesce")
                        .at(column.span));
                }
            }
        }
        if options.has("backfill") && (kind == ObjectKind::Table || create.watermark.is_none()) {
            return Err(Error::sql("backfill needs a stream with a WATERMARK, whose column is compared with cutover")
                .at(options.span("backfill")));
        }
        let declared = Some(self.stored_columns(create)?).filter(|columns| !columns.fields().is_empty());
        let (mut source, policy) = self.source("", options, declared)?;
        if let Some(columns) = create.watermark.as_ref().and_then(|time| showing(&*source, &time.column.value)) {
            source = self.source("", options, Some(columns))?.0;
        }
        if kind != ObjectKind::Table && source.keyed().is_some() {
            return Err(Error::sql("the rows of a table on a server change and have no order, so they are no stream")
                .with_hint("use CREATE TABLE")
                .at(options.span("connector")));
        }
        let layout = self.layout(create, source.schema(), source.hidden_columns())?;
        positions(&layout.schema, &create.primary_key)?;
        if has_constraints {
            tracing::warn!("{} is read from outside, so its PRIMARY KEY and NOT NULL are not checked", create.name);
        }
        let schema =
            Arc::new(Schema::new(&layout.schema.fields()[..layout.schema.fields().len() - source.hidden_columns()]));
        let relation = Some(Relation::Source { source, policy, layout, is_table: kind == ObjectKind::Table });
        Ok(Body { schema, relation, feed: None, writable: None, job: None })
    }

    /// A log or table that `INSERT` fills.
    fn written(&self, kind: ObjectKind, create: &Create, options: &Options, stored: SchemaRef) -> Result<Body> {
        if stored.fields().is_empty() {
            return Err(Error::sql(format!("{} has no stored columns", create.name))
                .with_hint("declare some, or say where its rows are: WITH (path = '...')"));
        }
        let layout = self.layout(create, stored, 0)?;
        let schema = layout.schema.clone();
        let key = positions(&schema, &create.primary_key)?;
        let (mut defaults, mut not_null) = (Vec::new(), key.clone());
        for column in &create.columns {
            if let ColumnKind::Stored { default, not_null: is_required, .. } = &column.kind {
                let plan = |expr| self.planner().expression(&at_time_of_writing(expr)?, &[]);
                defaults.push(default.as_ref().map(plan).transpose()?);
                not_null.extend(is_required.then(|| column_position(&schema, &column.name.value)).transpose()?);
            }
        }
        defaults.resize(layout.stored.fields().len(), None);
        let (relation, feed) = if kind == ObjectKind::Table {
            options.forbid(&create.options.iter().map(|option| &*option.key).collect::<Vec<_>>(), "to this table")?;
            changing(&schema, StoredKind::Table, key, 1, None)
        } else {
            log(&schema, layout.shape(), 2, options)?
        };
        let writable = Some(Writable { layout, defaults, not_null });
        Ok(Body { schema, relation: Some(relation), feed: Some(feed), writable, job: None })
    }
}

/// If `name` is a hidden timestamp of `source`, the columns that declare it too: windows see only what is shown.
fn showing(source: &dyn Source, name: &str) -> Option<SchemaRef> {
    let schema = source.schema();
    let (stored, hidden) = schema.fields().split_at(schema.fields().len() - source.hidden_columns());
    let time =
        hidden.iter().find(|field| field.name().eq_ignore_ascii_case(name) && field.data_type().is_temporal())?;
    let fields: Vec<_> = stored.iter().chain([time]).cloned().collect();
    Some(Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone())))
}

/// A view or a job.
fn derived(kind: ObjectKind, create: &Create, query: &Query, options: &Options, planned: Planned) -> Result<Body> {
    if let Some(watermark) = &create.watermark {
        return Err(Error::sql("a stream with a query takes its watermark from that query")
            .with_hint("declare WATERMARK on the stream that it reads")
            .at(watermark.span));
    }
    let mut schema = renamed(&planned.schema, &create.column_names)?;
    if kind == ObjectKind::View {
        options.allow("a view", &[])?;
        let columns = create.column_names.iter().map(|name| name.value.clone()).collect();
        let is_confined = options.resolver().is_confined();
        let relation = Some(Relation::View { query: Arc::new(query.clone()), columns, is_confined });
        return Ok(Body { schema, relation, feed: None, writable: None, job: None });
    }
    let mut shape = planned.shape.clone();
    if query.emit == Some(Emit::Changes) && kind != ObjectKind::MaterializedView && !options.has("key") {
        schema = with_op_column(&schema)?;
        shape.clocks.iter_mut().flat_map(|clock| &mut clock.columns).for_each(|column| *column += 1);
        (shape.changing, shape.key) = (false, None);
    }
    let job = JobPlan::new(planned, schema.clone())?;
    // A leaf's bounds are given, and so not listed.
    let bounds = shape.clocks.iter().map(|clock| clock.bound + 1).chain([job.root.bounds.len(), 1]).max().unwrap_or(1);
    let windows = WindowColumns::of(&shape, &schema);
    let stored = match kind {
        ObjectKind::Stream if options.has("path") || options.has("connector") => {
            return Err(Error::sql("a stream with a query is kept in the database").with_hint("use CREATE SINK"));
        }
        ObjectKind::Stream => Some(log(&schema, shape, bounds, options)?),
        ObjectKind::MaterializedView => {
            let retention = view_retention(&shape, options)?;
            Some(changing(&schema, StoredKind::MaterializedView, shape.key.unwrap_or_default(), bounds, retention))
        }
        _ => None,
    };
    let (relation, feed) = stored.map(|(relation, feed)| (relation, FeedPlan { windows, ..feed })).unzip();
    Ok(Body { schema, relation, feed, writable: None, job: Some(job) })
}

fn log(schema: &SchemaRef, shape: Shape, bounds: usize, options: &Options) -> Result<(Relation, FeedPlan)> {
    options.allow("a stream that the database keeps", &["retention"])?;
    let clock = shape.clocks.first().filter(|clock| clock.ticking).map(|clock| (clock.columns[0], clock.bound));
    let retention = options.duration("retention")?.map(|keep| Retention { keep, clock });
    let event_time = clock.map(|(column, _)| column);
    let feed = FeedPlan { schema: schema.clone(), key: None, bounds, event_time, retention, windows: None };
    Ok((Relation::Stored { schema: schema.clone(), kind: StoredKind::Stream, shape }, feed))
}

fn changing(
    schema: &SchemaRef,
    kind: StoredKind,
    key: Vec<usize>,
    bounds: usize,
    retention: Option<Retention>,
) -> (Relation, FeedPlan) {
    let shape = Shape { changing: true, key: (!key.is_empty()).then(|| key.clone()), ..Shape::default() };
    let feed = FeedPlan { schema: schema.clone(), key: Some(key), bounds, event_time: None, retention, windows: None };
    (Relation::Stored { schema: schema.clone(), kind, shape }, feed)
}

fn view_retention(shape: &Shape, options: &Options) -> Result<Option<Retention>> {
    options.allow("a materialized view", &["retention"])?;
    let Some(keep) = options.duration("retention")? else { return Ok(None) };
    // Of a window's bounds, the end comes last.
    match shape.clocks.iter().rfind(|clock| clock.columns.len() == 1) {
        Some(Clock { columns, bound, .. }) => Ok(Some(Retention { keep, clock: Some((columns[0], *bound)) })),
        None => Err(Error::sql("retention needs a view whose rows have an event time")
            .with_hint("give it a WINDOW, and select window_start or window_end")
            .at(options.span("retention"))),
    }
}

/// `schema` with its first columns renamed, and no name twice.
fn renamed(schema: &Schema, names: &[Ident]) -> Result<SchemaRef> {
    if let Some(extra) = names.get(schema.fields().len()) {
        return Err(Error::sql(format!("the query has only {} columns", schema.fields().len())).at(extra.span));
    }
    let mut fields: Vec<Field> = Vec::new();
    for (position, field) in schema.fields().iter().enumerate() {
        let name = names.get(position).map_or(field.name(), |name| &name.value);
        if fields.iter().any(|earlier| earlier.name() == name) {
            return Err(Error::sql(format!("two columns are called {name}")).with_hint("rename one with AS"));
        }
        fields.push(Field::new(name, field.data_type().clone(), true));
    }
    Ok(Arc::new(Schema::new(fields)))
}

pub fn positions(schema: &Schema, names: &[Ident]) -> Result<Vec<usize>> {
    names.iter().map(|name| column_position(schema, &name.value).map_err(|error| error.at(name.span))).collect()
}

/// Makes `now()` mean the time of each row's writing, not that of the definition.
fn at_time_of_writing(expr: &Expr) -> Result<Expr> {
    let mut expr = expr.clone();
    let outcome = walk::edit_exprs(&mut expr, |part| {
        let Expr::Function(function) = part else { return ControlFlow::Continue(()) };
        let replacement = match function.name.to_string().to_lowercase().as_str() {
            "now" | "current_timestamp" => "proctime()",
            "today" | "current_date" => "CAST(proctime() AS DATE)",
            "current_time" => "CAST(proctime() AS TIME)",
            _ => return ControlFlow::Continue(()),
        };
        tailrace_sql::parse_expr(replacement)
            .map(|new| *part = new)
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    });
    outcome.break_value().map_or(Ok(expr), |error| Err(error.into()))
}
