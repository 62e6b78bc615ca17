//! Chooses an incremental operator for each logical node, and computes only the columns that are needed above it.

mod aggregate;
mod arrival;
mod call;
mod join;
mod leaf;
mod outside;
mod over;
mod rank;
mod relation;
mod root;
mod rowwise;
mod stateful;

use std::collections::{BTreeSet, HashMap, HashSet};

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan};

use self::relation::Rel;
pub use self::root::plan;
use super::compile::Compiler;
use super::logical::{Clause, Streaming};
use super::window_functions::top_n;
use super::{Clock, Goal};
use crate::error::{Error, Result};
use crate::operators::Emit;

/// What a node's consumer asks of it.
#[derive(Debug, Clone)]
struct Need {
    /// Positions in the node's logical schema.
    columns: BTreeSet<usize>,
    /// A wish: what cannot be final still comes as changes, with the reason.
    emit: Emit,
    /// The rows should come in their arrival order even where an operator emits them in none.
    ordered: bool,
}

impl Need {
    fn new(emit: Emit) -> Self {
        Self { columns: BTreeSet::new(), emit, ordered: false }
    }

    fn all(schema: &DFSchema, emit: Emit) -> Self {
        Self { columns: (0..schema.fields().len()).collect(), ..Self::new(emit) }
    }

    /// Also the columns of `schema` that `exprs` use.
    fn using<'e>(mut self, exprs: impl IntoIterator<Item = &'e Expr>, schema: &DFSchema) -> Self {
        let used = exprs.into_iter().flat_map(Expr::column_refs);
        self.columns.extend(used.filter_map(|column| schema.maybe_index_of_column(column)));
        self
    }
}

struct Lowering<'a> {
    compiler: &'a Compiler,
    goal: Goal,
    shows_watermark: bool,
    /// For each source without an event time of its own, the column that a clause names as one.
    named_times: HashMap<String, usize>,
    ids: HashSet<String>,
    waits_for_time: bool,
    timing: BTreeSet<String>,
}

fn no_watermark() -> Error {
    Error::sql("this would wait for ever, as its stream has no watermark")
        .with_hint("declare the stream with WATERMARK FOR ts AS ts - INTERVAL '5 seconds', or run it as a replay")
}

impl Lowering<'_> {
    fn lower(&mut self, plan: &LogicalPlan, need: &Need) -> Result<Rel> {
        if need.ordered
            && let Some(sorted) = self.sorted(plan, need)?
        {
            return Ok(sorted);
        }
        if let Some(node) = Streaming::of(plan) {
            let lowered = match &*node.clause {
                Clause::Window { .. } => self.label(plan, node, need),
                Clause::Call(call) => self.call(plan, node, call, need),
                Clause::Within { .. } | Clause::Asof { .. } => self.time_join(plan, node, need),
                Clause::ShowWatermark => self.show_watermark(node, need),
            };
            return lowered.map_err(|error| error.at(node.span));
        }
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan, need),
            LogicalPlan::Values(values) => self.values(&values.values, &values.schema),
            LogicalPlan::EmptyRelation(empty) => {
                self.values(&vec![Vec::new(); empty.produce_one_row.into()], &empty.schema)
            }
            LogicalPlan::Projection(projection) => self.projection(projection, need),
            LogicalPlan::SubqueryAlias(alias) => self.renamed(&alias.input, &alias.schema, need),
            LogicalPlan::Filter(filter) => match top_n(filter) {
                Some(top) => self.top_n(filter, &top, need),
                None => self.filter(filter, need),
            },
            LogicalPlan::Unnest(unnest) => self.unnest(unnest, need),
            LogicalPlan::Union(union) => self.union(plan, union, need),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate, need),
            LogicalPlan::Join(join) => self.join(plan, join, need),
            LogicalPlan::Window(_) => self.window_functions(plan, need),
            LogicalPlan::Limit(limit) => self.limit(limit, need),
            // Only the outermost order shows.
            LogicalPlan::Sort(sort) => self.lower(&sort.input, need),
            LogicalPlan::RecursiveQuery(_) => Err(Error::sql("WITH RECURSIVE cannot be kept up to date incrementally")
                .with_hint("run it as a one-shot query, outside any streaming clause")),
            other => Err(Error::sql(format!("this cannot run incrementally: {}", other.display()))),
        }
    }

    /// Whether the bound of `clock` will ever move.
    fn passes(&self, clock: &Clock) -> bool {
        clock.ticking
            || matches!(self.goal, Goal::OneShot | Goal::Final { replay: true } | Goal::Changes { replay: true })
    }

    /// For an operator that can only wait for `clock`.
    fn wait_for(&mut self, clock: &Clock) -> Result<()> {
        self.waits_for_time = true;
        if self.passes(clock) { Ok(()) } else { Err(no_watermark()) }
    }

    /// How an operator emits whose rows are final when `closing` passes, and if as changes, why.
    fn emit(&mut self, need: &Need, closing: Option<&Clock>, what: &str) -> (Emit, Option<Error>) {
        let reason = match closing {
            _ if self.goal == Goal::OneShot => None,
            Some(clock) if !self.passes(clock) => Some(no_watermark()),
            Some(_) if need.emit == Emit::Final => None,
            _ => Some(always_changes(what)),
        };
        self.waits_for_time |= reason.is_none();
        (if reason.is_none() { Emit::Final } else { Emit::Changes }, reason)
    }

    /// Lowers the input of `what`, which cannot take withdrawals.
    fn growing(&mut self, plan: &LogicalPlan, need: Need, what: &str) -> Result<Rel> {
        self.lower(plan, &Need { emit: Emit::Final, ..need })?.must_grow(what)
    }
}

fn always_changes(what: &str) -> Error {
    Error::sql(format!("the rows of {what} can always change"))
}
