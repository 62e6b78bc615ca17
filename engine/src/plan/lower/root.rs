//! The top of a plan: the query's ending, its outermost `ORDER BY` and `LIMIT`, and the result's names.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, LogicalPlanBuilder, Sort};

use super::arrival::EventOrder;
use super::rank::{Ranked, range_of};
use super::relation::{Rel, Selection, hash};
use super::{Lowering, Need};
use crate::error::{Error, Result};
use crate::operators::Emit;
use crate::operators::rank::Ranking;
use crate::plan::compile::Compiler;
use crate::plan::derive::shape;
use crate::plan::logical::{Clause, Leaf, Streaming};
use crate::plan::time_columns::{checked_time, plain_column};
use crate::plan::{Goal, Lowered, Planned, Root, Shape};

/// Lowers an optimised plan whose columns are to be called `names`.
pub fn plan(
    plan: &LogicalPlan,
    names: Vec<String>,
    query: &tailrace_sql::Query,
    compiler: &Compiler,
    goal: Goal,
) -> Result<Planned> {
    let (ids, timing) = Default::default();
    let mut lowering = Lowering {
        compiler,
        goal,
        shows_watermark: false,
        named_times: HashMap::new(),
        ids,
        waits_for_time: false,
        timing,
    };
    plan.apply(|node| {
        lowering.survey(node);
        Ok(TreeNodeRecursion::Continue)
    })?;
    let (plan, stop_after) = match plan {
        LogicalPlan::Limit(limit) if query.emit.is_some() && goal != Goal::OneShot && is_unsorted_limit(plan) => {
            let (0, most) = range_of(limit)? else {
                return Err(Error::sql("OFFSET needs an ORDER BY where the query follows its input"));
            };
            lowering.timing.insert("LIMIT without ORDER BY".into());
            (&*limit.input, most)
        }
        _ => (plan, None),
    };
    let mut shape = shape(plan)?;
    let root = match goal {
        Goal::OneShot => lowering.one_shot(plan, &names)?,
        Goal::Final { .. } | Goal::Changes { .. } => {
            let rows = lowering.following(plan, &mut shape)?;
            if let (Some(reason), Goal::Final { .. }) = (&rows.changes, goal) {
                let hint =
                    reason.hint().unwrap_or("use EMIT CHANGES or a materialized view, or add a WINDOW").to_string();
                return Err(reason.clone().context("cannot emit final rows").with_hint(hint).at(query.emit_span));
            }
            shape.changing = rows.changing();
            let mut result = lowering.result(rows, plan, &names)?;
            Arc::make_mut(&mut result.node).meaning = hash(format_args!("{} {:?}", result.rows, result.lineage));
            Root::Incremental(result.node)
        }
    };
    let types = match &root {
        Root::Incremental(node) => node.schema.fields(),
        Root::Batch(plan) => plan.schema().fields(),
    };
    let fields = names.iter().zip(types).map(|(name, field)| Field::new(name, field.data_type().clone(), true));
    let schema: SchemaRef = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    let (waits_for_time, timing) = (lowering.waits_for_time, lowering.timing.into_iter().collect());
    let planned_at = compiler.props.query_execution_start_time;
    Ok(Planned { root, schema, shape, stop_after, reads: Vec::new(), waits_for_time, timing, planned_at })
}

fn is_unsorted_limit(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Limit(limit) if !matches!(*limit.input, LogicalPlan::Sort(_)))
}

/// The outermost `ORDER BY` if it has no `LIMIT`, and the columns that are selected after it.
fn outermost_sort(plan: &LogicalPlan) -> Option<(&Sort, Vec<Expr>)> {
    match plan {
        LogicalPlan::Sort(sort) => Some((sort, plan.schema().columns().into_iter().map(Expr::Column).collect())),
        LogicalPlan::Projection(projection) => match &*projection.input {
            LogicalPlan::Sort(sort) => Some((sort, projection.expr.clone())),
            inner @ LogicalPlan::Projection(_) => {
                let (sort, selected) = outermost_sort(inner)?;
                let pick =
                    |expr: &Expr| Some(selected[inner.schema().maybe_index_of_column(expr.try_as_col()?)?].clone());
                Some((sort, projection.expr.iter().map(pick).collect::<Option<_>>()?))
            }
            _ => None,
        },
        _ => None,
    }
}

/// The source and its column that `expr` over `plan` is.
fn source_column<'p>(expr: &Expr, plan: &'p LogicalPlan) -> Option<(&'p str, usize)> {
    let index = plain_column(expr, plan.schema())?;
    match plan {
        LogicalPlan::TableScan(scan) => Some((&Leaf::of(scan)?.name, index)),
        LogicalPlan::Projection(projection) => source_column(&projection.expr[index], &projection.input),
        LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            let input = plan.inputs()[0];
            source_column(&crate::plan::time_columns::column(input.schema(), index), input)
        }
        _ => None,
    }
}

fn as_leaf(rows: Rel) -> LogicalPlan {
    LogicalPlan::Extension(Extension { node: Arc::new(Lowered { node: rows.node, schema: Arc::new(rows.schema) }) })
}

impl Lowering<'_> {
    /// Notes what the scans must know of a node above them.
    fn survey(&mut self, plan: &LogicalPlan) {
        let Some(node) = Streaming::of(plan) else { return };
        let times = match &*node.clause {
            Clause::ShowWatermark => return self.shows_watermark = true,
            Clause::Call(call) => call.split(&node.exprs).time.into_iter().collect(),
            _ => node.exprs.iter().collect::<Vec<_>>(),
        };
        let columns = times.into_iter().zip(&node.inputs).filter_map(|(time, input)| source_column(time, input));
        self.named_times.extend(columns.map(|(source, column)| (source.to_string(), column)));
    }

    /// All columns of `plan`, in order.
    fn whole(&mut self, plan: &LogicalPlan, emit: Emit) -> Result<Rel> {
        let need = Need::all(plan.schema(), emit);
        let rows = self.lower(plan, &need)?;
        self.select(rows, &Selection::of(plan.schema(), &need.columns).exprs)
    }

    /// `rows` has the columns of `plan`, in order.
    fn result(&mut self, rows: Rel, plan: &LogicalPlan, names: &[String]) -> Result<Rel> {
        debug_assert_eq!(rows.schema.fields().len(), plan.schema().fields().len());
        // The root's meaning is the whole result's, which must not take the place of an operator's own.
        let is_stateful = matches!(rows.node.kind, crate::plan::Kind::Stateful(_));
        if !is_stateful && rows.node.schema.fields().iter().map(|field| field.name()).eq(names) {
            return Ok(rows);
        }
        let columns =
            rows.schema.columns().into_iter().zip(names).map(|(column, name)| Expr::Column(column).alias(name));
        self.select(rows.clone(), &columns.collect::<Vec<_>>())
    }

    fn following(&mut self, plan: &LogicalPlan, result: &mut Shape) -> Result<Rel> {
        let Goal::Final { replay } = self.goal else { return self.whole(plan, Emit::Changes) };
        let Some((sort, selected)) = outermost_sort(plan) else { return self.whole(plan, Emit::Final) };
        let (below, schema, first) = (&*sort.input, sort.input.schema(), &sort.expr[0]);
        let (below_shape, need) = (shape(below)?, Need::all(schema, Emit::Final));
        let sorted = match below_shape.clock_of(&first.expr, schema).filter(|clock| first.asc && !clock.may_be_late) {
            Some(clock) => {
                let (rows, arrival) = self.with_arrival(below, need.clone(), false)?;
                let mut selection = Selection::of(schema, &need.columns);
                let time = selection.add(&checked_time(first.expr.clone(), schema)?);
                let then_by = [selection.add_order(&sort.expr[1..]), selection.add_ascending(&arrival)].concat();
                let rows = self.select(rows.must_grow("ORDER BY")?, &selection.exprs)?;
                result.clocks.retain(|other| other.bound == clock.bound);
                self.reorder(rows, EventOrder { time, clock, grace: 0, then_by, keep_timeless: true })?
            }
            None if replay && !below_shape.changing => {
                // The end of a replay makes everything final, as in a one-shot query.
                self.goal = Goal::OneShot;
                let (order, ranking) = (&sort.expr[..], Ranking::RowNumber);
                let all = Ranked { input: below, partition: &[], order, ranking, offset: 0, limit: None, rank: None };
                result.clocks.clear();
                self.rank(&all, &need)?
            }
            None if below_shape.changing => self.whole(below, Emit::Final)?,
            None => {
                return Err(Error::sql(
                    "this ORDER BY would wait for ever, as a row that belongs first can always come",
                )
                .with_hint("order by window_start first, or drop ORDER BY"));
            }
        };
        self.select(sorted, &selected)
    }

    fn one_shot(&mut self, plan: &LogicalPlan, names: &[String]) -> Result<Root> {
        // DataFusion's own sort spills, and its limit stops reading.
        if let Some((sort, selected)) = outermost_sort(plan) {
            let (input, ties) = match self.with_arrival(&sort.input, Need::all(sort.input.schema(), Emit::Final), true)
            {
                Ok((rows, ties)) => (as_leaf(rows), ties),
                Err(_) => (self.beneath_batch(&sort.input)?, Vec::new()),
            };
            let order = sort.expr.iter().cloned().chain(ties.into_iter().map(|tie| tie.sort(true, false))).collect();
            let sorted = LogicalPlan::Sort(Sort { expr: order, input: Arc::new(input), fetch: None });
            return Ok(Root::Batch(LogicalPlanBuilder::from(sorted).project(selected)?.build()?));
        }
        if is_unsorted_limit(plan) {
            self.timing.insert("LIMIT without ORDER BY".into());
        } else if let Ok(rows) = self.whole(plan, Emit::Final) {
            return Ok(Root::Incremental(self.result(rows, plan, names)?.node));
        }
        self.batch(plan).map(Root::Batch)
    }

    /// `plan` as DataFusion's own operator, over inputs that are incremental where they can be.
    fn batch(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let is_ours = matches!(plan, LogicalPlan::TableScan(scan) if Leaf::of(scan).is_some());
        if is_ours || Streaming::of(plan).is_some() {
            return self.whole(plan, Emit::Final).map(as_leaf);
        }
        for expr in plan.expressions() {
            super::relation::check_no_subquery(&expr)?;
        }
        Ok(plan.clone().map_children(|input| Ok(Transformed::yes(self.beneath_batch(&input)?)))?.data)
    }

    fn beneath_batch(&mut self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        self.whole(plan, Emit::Final).map(as_leaf).or_else(|_| self.batch(plan))
    }
}
