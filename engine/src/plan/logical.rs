//! The streaming clauses as extension nodes of DataFusion's logical plan, and the relations at its leaves.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::{DFSchema, DFSchemaRef, Result, TableReference};
use datafusion::logical_expr::{
    Expr, Extension, JoinType, LogicalPlan, TableScan, TableSource, UserDefinedLogicalNodeCore,
};
use tailrace_sql::{Span, WindowKind};
use tailrace_udfs::host::BoundCall;

use super::Relation;
use crate::time::Time;

pub const WINDOW_START: &str = "window_start";
pub const WINDOW_END: &str = "window_end";
pub const WATERMARK: &str = "_watermark";

pub type NamedField = (Option<TableReference>, FieldRef);

/// Each variant says what the node's expressions are.
#[derive(Debug)]
pub enum Clause {
    /// `[time]`. It adds the two bounds, which hide any columns of those names.
    Window {
        kind: WindowKind,
        grace: Time,
    },
    Call(Call),
    /// `[left time, right time, condition]`.
    Within {
        kind: JoinType,
        before: Time,
        after: Time,
        grace: Time,
    },
    /// `[left time, right time, condition]`; the condition is equalities alone.
    Asof {
        kind: JoinType,
        strict: bool,
    },
    /// None. It adds each row's `_watermark` as a column.
    ShowWatermark,
}

/// Its expressions are the partition keys, the arguments, the event time if it is used, and further sort keys.
#[derive(Debug)]
pub struct Call {
    pub bound: Arc<BoundCall>,
    pub alias: Option<String>,
    pub keys: usize,
    /// With `ORDER BY`, how each key after the event time sorts.
    pub order: Option<Vec<SortOptions>>,
    pub ttl: Option<Time>,
    /// The lambda's text, which is part of the call's meaning.
    pub lambda: String,
}

pub struct CallExprs<'a> {
    pub keys: &'a [Expr],
    pub arguments: &'a [Expr],
    pub time: Option<&'a Expr>,
    pub then_by: &'a [Expr],
}

impl Call {
    pub fn split<'a>(&self, exprs: &'a [Expr]) -> CallExprs<'a> {
        let (keys, rest) = exprs.split_at(self.keys);
        let (arguments, rest) = rest.split_at(self.bound.inputs().len());
        CallExprs { keys, arguments, time: rest.first(), then_by: rest.get(1..).unwrap_or_default() }
    }
}

/// A streaming clause over its inputs. No optimiser rule of DataFusion's moves anything through it.
#[derive(Debug, Clone)]
pub struct Streaming {
    pub clause: Arc<Clause>,
    pub span: Span,
    pub inputs: Vec<LogicalPlan>,
    pub exprs: Vec<Expr>,
    /// The columns that follow those of the inputs.
    pub added: Vec<NamedField>,
    /// The position, among all the inputs' columns, of each column that is passed on.
    pub passed: Vec<usize>,
    pub schema: DFSchemaRef,
}

impl Streaming {
    pub fn new(
        clause: Arc<Clause>,
        span: Span,
        inputs: Vec<LogicalPlan>,
        exprs: Vec<Expr>,
        added: Vec<NamedField>,
    ) -> Result<Self> {
        let is_passed = |name: &str| match &*clause {
            Clause::Window { .. } => name != WINDOW_START && name != WINDOW_END,
            Clause::Call(call) => !call.bound.replaces_row(),
            _ => true,
        };
        let (passed, mut fields): (Vec<usize>, Vec<NamedField>) =
            (inputs.iter().flat_map(|input| input.schema().iter()))
                .map(|(qualifier, field)| (qualifier.cloned(), Arc::new(field.as_ref().clone().with_nullable(true))))
                .enumerate()
                .filter(|(_, (_, field))| is_passed(field.name()))
                .unzip();
        fields.extend(added.iter().cloned());
        let schema = Arc::new(DFSchema::new_with_metadata(fields, Default::default())?);
        Ok(Self { clause, span, inputs, exprs, added, passed, schema })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        match plan {
            LogicalPlan::Extension(extension) => extension.node.as_any().downcast_ref(),
            _ => None,
        }
    }

    pub fn with_inputs(&self, inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
        Ok(self.with_exprs_and_inputs(self.exprs.clone(), inputs)?.into())
    }
}

impl From<Streaming> for LogicalPlan {
    fn from(node: Streaming) -> Self {
        Self::Extension(Extension { node: Arc::new(node) })
    }
}

impl PartialEq for Streaming {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.clause, &other.clause) && self.exprs == other.exprs && self.inputs == other.inputs
    }
}

impl Eq for Streaming {}

impl PartialOrd for Streaming {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl Hash for Streaming {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.exprs, &self.inputs).hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Streaming {
    fn name(&self) -> &str {
        match *self.clause {
            Clause::Window { .. } => "WINDOW",
            Clause::Call(_) => "CALL",
            Clause::Within { .. } => "JOIN WITHIN",
            Clause::Asof { .. } => "ASOF JOIN",
            Clause::ShowWatermark => WATERMARK,
        }
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.exprs.clone()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }

    fn with_exprs_and_inputs(&self, exprs: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        let exprs = exprs.into_iter().map(Expr::unalias).collect();
        Self::new(self.clause.clone(), self.span, inputs, exprs, self.added.clone())
    }
}

/// A source or a stored relation. Its schema has the names in lower case, and hidden columns last.
#[derive(Debug)]
pub struct Leaf {
    pub name: String,
    pub relation: Relation,
    pub schema: SchemaRef,
}

impl Leaf {
    pub fn of(scan: &TableScan) -> Option<&Self> {
        (scan.source.as_ref() as &dyn std::any::Any).downcast_ref()
    }
}

impl TableSource for Leaf {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }
}
