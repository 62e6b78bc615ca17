//! From a parsed query to a tree of operators.

mod arithmetic;
mod bind;
mod casts;
mod compile;
mod conditions;
mod derive;
mod guards;
mod inflating;
mod intervals;
mod keys;
mod layout;
mod logical;
mod lower;
mod lowered;
mod node;
mod optimize;
#[cfg(feature = "server")]
mod parameters;
mod provider;
mod rewrite;
mod session;
mod shape;
mod shortcuts;
mod subqueries;
mod time_columns;
pub mod walk;
mod window_functions;

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast;

use self::bind::{Binder, distinct_names};
use self::compile::Compiler;
pub use self::compile::PlannedAt;
pub use self::inflating::{Room, guard_inflating};
pub use self::layout::Layout;
pub use self::lowered::Lowered;
pub use self::node::{Bound, EventTime, FeedSpec, Kind, Node, ScanSpec, Stateful};
pub use self::session::session;
pub use self::shape::{Clock, Role, Shape};
use crate::connectors::{Source, SourcePolicy};
use crate::error::Result;

/// The names that a query can use.
pub trait Catalog {
    /// The relation called `name`, which is in lower case unless it was quoted.
    fn relation(&self, name: &str) -> Result<Option<Relation>>;
    /// For "did you mean".
    fn names(&self) -> Vec<String>;
    /// A quoted path, as a stream. `is_confined` says whether the text that quotes it came from the network.
    fn path(&self, path: &str, is_confined: bool) -> Result<Relation>;
    /// Whether the statement came from the network.
    fn is_confined(&self) -> bool {
        false
    }
}

#[derive(Debug, Clone)]
pub enum Relation {
    /// `columns` renames the query's first columns. Its quoted paths reach what its author may, whoever reads it.
    View { query: Arc<tailrace_sql::Query>, columns: Vec<String>, is_confined: bool },
    /// A stream or table that a connector reads.
    Source { source: Arc<dyn Source>, policy: SourcePolicy, layout: Arc<Layout>, is_table: bool },
    /// Rows that the database holds. A stream's bounds are those of the job that fills it, or `[ended, watermark]`.
    Stored { schema: SchemaRef, kind: StoredKind, shape: Shape },
    /// Only for one-shot queries and lookups.
    Provider(Arc<dyn TableProvider>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoredKind {
    Stream,
    Table,
    MaterializedView,
}

/// What a plan is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Goal {
    /// Final rows over what is there now. Every feed gives its present contents as plain rows, and ends.
    OneShot,
    /// Each row once, when it is final. `replay`: all inputs will end, so waiting for that is allowed.
    Final { replay: bool },
    /// Additions and withdrawals, of which those that cancel within a step are left out.
    Changes { replay: bool },
}

#[derive(Debug, Clone)]
pub struct Planned {
    pub root: Root,
    /// The result's columns, as the user spelled them. The root's have the same types.
    pub schema: SchemaRef,
    pub shape: Shape,
    /// With `EMIT` and no `ORDER BY`: end after this many rows.
    pub stop_after: Option<usize>,
    /// Every catalog name that it uses, through views too.
    pub reads: Vec<String>,
    /// Whether some operator holds rows back until a watermark passes, so that closing its inputs matters.
    pub waits_for_time: bool,
    /// What makes its answer depend on timing, for `EXPLAIN`.
    pub timing: Vec<String>,
    /// What `now()` is in a one-shot query.
    pub planned_at: Option<chrono::DateTime<chrono::Utc>>,
}

#[derive(Debug, Clone)]
pub enum Root {
    Incremental(Arc<Node>),
    /// Only for [`Goal::OneShot`]: an optimised plan for DataFusion's own operators, over [`Lowered`] leaves.
    Batch(LogicalPlan),
}

/// Plans statements against a catalog. Call it on a thread with a stack of `STACK_BYTES`.
pub struct Planner<'a> {
    pub catalog: &'a dyn Catalog,
    /// Functions, table functions and settings: a [`session`], and what the user has registered.
    pub session: &'a SessionState,
    pub operators: &'a tailrace_udfs::Registry,
    /// The values of `$1`, `$2`, ...
    pub parameters: &'a [ScalarValue],
}

impl Planner<'_> {
    /// Plans a query. The caller turns its `emit` into the goal.
    pub fn query(&self, query: &tailrace_sql::Query, goal: Goal) -> Result<Planned> {
        let compiler = Compiler::new(self.session, self.parameters);
        let binder = Binder::new(self, &compiler);
        let bound = binder.query(query)?;
        let reads = binder.reads.take().into_iter().collect();
        let planned = optimize::optimize(bound.plan, self.session, &compiler, goal)
            .and_then(|plan| lower::plan(&plan, distinct_names(bound.spelled), query, &compiler, goal));
        Ok(Planned { reads, ..planned.map_err(|error| error.at(query.span))? })
    }

    /// An expression without subqueries, over the columns of these named relations, one after another.
    pub fn expression(&self, expr: &ast::Expr, over: &[(&str, &Schema)]) -> Result<Arc<dyn PhysicalExpr>> {
        let compiler = Compiler::new(self.session, self.parameters);
        let (expr, schema) = Binder::new(self, &compiler).expression(expr, over)?;
        compiler.compile(&expr, &schema)
    }
}
