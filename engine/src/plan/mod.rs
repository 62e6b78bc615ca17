//! From a parsed query to a tree of operators.

mod node;
mod shape;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast;

pub use self::node::{Bound, EventTime, FeedSpec, Kind, Node, ScanSpec, Stateful};
pub use self::shape::{Clock, Shape};
use crate::connectors::{Source, SourcePolicy};
use crate::error::Result;
use crate::time::Time;

/// The names that a query can use.
pub trait Catalog {
    /// The relation called `name`, which is in lower case unless it was quoted.
    fn relation(&self, name: &str) -> Result<Option<Relation>>;
    /// For "did you mean".
    fn names(&self) -> Vec<String>;
    /// A quoted path, as a stream.
    fn path(&self, path: &str) -> Result<Relation>;
}

#[derive(Debug, Clone)]
pub enum Relation {
    /// `columns` renames the query's first columns.
    View { query: Arc<tailrace_sql::Query>, columns: Vec<String> },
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

/// The columns of a declared stream or table, and how they follow from the stored ones.
#[derive(Debug, Clone)]
pub struct Layout {
    /// What a source or an `INSERT` supplies.
    pub stored: SchemaRef,
    /// What queries see. All fields are nullable.
    pub schema: SchemaRef,
    /// Each column of `schema`, over `stored`.
    pub columns: Vec<Arc<dyn PhysicalExpr>>,
    /// The event time's position in `schema`, and the delay if there is a `WATERMARK`.
    pub event_time: Option<(usize, Option<Time>)>,
}

impl Layout {
    /// The shape of a stream with this layout, whose bounds are `[ended, watermark]`.
    pub fn shape(&self) -> Shape {
        let clock = |(column, delay): (usize, Option<Time>)| Clock {
            columns: vec![column],
            bound: 1,
            ticking: delay.is_some(),
            may_be_late: delay.is_some(),
        };
        Shape { changing: false, clocks: self.event_time.map(clock).into_iter().collect(), key: None, ordered: true }
    }
}

/// What a plan is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
}

#[derive(Debug, Clone)]
pub enum Root {
    Incremental(Arc<Node>),
    /// Only for [`Goal::OneShot`]: an optimised plan for DataFusion's own operators, over [`Lowered`] leaves.
    Batch(LogicalPlan),
}

/// A logical leaf that stands for a tree of incremental operators.
pub use self::lowered::Lowered;
mod lowered;

/// Plans statements against a catalog. Call it on a thread with a stack of `STACK_BYTES`.
pub struct Planner<'a> {
    pub catalog: &'a dyn Catalog,
    /// Functions, table functions and settings: a [`session`], and what the user has registered.
    pub session: &'a SessionState,
    pub operators: &'a tailrace_udfs::Registry,
    /// The values of `$1`, `$2`, ...
    pub parameters: &'a [ScalarValue],
}

/// DataFusion's functions and settings, as the dialect needs them.
pub fn session(runtime: Arc<datafusion::execution::runtime_env::RuntimeEnv>, threads: usize) -> Result<SessionState> {
    todo!()
}

impl Planner<'_> {
    /// Plans a query. Its own `emit` is not looked at: the caller turns that into the goal.
    pub fn query(&self, query: &tailrace_sql::Query, goal: Goal) -> Result<Planned> {
        todo!()
    }

    /// The Arrow type of a declared column.
    pub fn column_type(&self, declared: &ast::DataType) -> Result<arrow::datatypes::DataType> {
        todo!()
    }

    /// `stored` are the declared or inferred columns and `hidden` of them, the last, are hidden. `computed` gives each
    /// computed column's position among the visible ones, its name and its expression.
    pub fn layout(
        &self,
        stored: SchemaRef,
        hidden: usize,
        computed: &[(usize, ast::Ident, ast::Expr)],
        watermark: Option<(&ast::Ident, Time)>,
    ) -> Result<Layout> {
        todo!()
    }

    /// An expression without subqueries, over the columns of these named relations, one after another.
    pub fn expression(&self, expr: &ast::Expr, over: &[(&str, &Schema)]) -> Result<Arc<dyn PhysicalExpr>> {
        todo!()
    }
}
