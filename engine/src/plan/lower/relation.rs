//! A lowered relation, the lineage of its rows and columns, and the selection of columns from it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, SortExpr};
use datafusion::physical_expr::PhysicalExpr;

use super::Lowering;
use crate::error::{Error, Result};
use crate::operators::Transform;
use crate::operators::project::{ForgetWatermarks, Project};
use crate::plan::shortcuts::with_shortcuts;
use crate::plan::time_columns::column;
use crate::plan::{Bound, Clock, Kind, Node};
use crate::state::SortKey;

/// Stable across runs and versions, as snapshots keep it.
pub fn hash(text: impl Display) -> u64 {
    twox_hash::XxHash3_64::oneshot(text.to_string().as_bytes())
}

#[derive(Debug, Clone)]
pub struct Rel {
    pub node: Arc<Node>,
    /// The node's columns under their logical names. It has at least those that were needed.
    pub schema: DFSchema,
    /// A hash of which rows these are.
    pub rows: u64,
    /// A hash of what each column holds.
    pub lineage: Vec<u64>,
    pub bounds: usize,
    /// Why it withdraws rows, if it does.
    pub changes: Option<Error>,
}

/// `schema` under `names`. Columns past their end, or with none, get a name that no query can use.
pub fn named(schema: &Schema, names: impl IntoIterator<Item = Option<Column>>) -> Result<DFSchema> {
    let names = names.into_iter().chain(std::iter::repeat(None));
    let fields = schema.fields().iter().zip(names).enumerate().map(|(index, (field, name))| {
        let name = name.unwrap_or_else(|| Column::new_unqualified(format!("#{index} {}", field.name())));
        (name.relation, Arc::new(Field::new(name.name, field.data_type().clone(), true)))
    });
    Ok(DFSchema::new_with_metadata(fields.collect(), Default::default())?)
}

pub fn name_at(schema: &DFSchema, index: usize) -> Option<Column> {
    Some(schema.qualified_field(index).into())
}

/// `schema` with one more column.
pub fn extended(schema: &Schema, name: &str, data_type: DataType) -> SchemaRef {
    let fields = schema.fields().iter().cloned().chain([Arc::new(Field::new(name, data_type, true))]);
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

pub fn listed<'e>(exprs: impl IntoIterator<Item = &'e Expr>) -> String {
    exprs.into_iter().map(readable).collect::<Vec<_>>().join(", ")
}

/// ` by a, b`, or nothing.
pub fn keyed_by(keys: &[Expr]) -> String {
    if keys.is_empty() { String::new() } else { format!(" by {}", listed(keys)) }
}

fn readable(expr: &Expr) -> String {
    let bare = expr.clone().transform_up(|part| match part {
        Expr::Column(column) => Ok(Transformed::yes(Expr::Column(Column::new_unqualified(column.name)))),
        other => Ok(Transformed::no(other)),
    });
    bare.map_or_else(|_| expr.to_string(), |bare| bare.data.human_display().to_string())
}

impl Rel {
    pub fn leaf(kind: Kind, schema: SchemaRef, names: Vec<Option<Column>>, rows: u64, bounds: usize) -> Result<Self> {
        let lineage = schema.fields().iter().map(|field| hash(format_args!("{} {}", field.name(), field.data_type())));
        let (lineage, named) = (lineage.collect(), named(&schema, names)?);
        let node = Node { kind, inputs: Vec::new(), schema, changing: false, bounds: Vec::new(), meaning: rows };
        Ok(Self { node: Arc::new(node), schema: named, rows, lineage, bounds, changes: None })
    }

    pub fn changing(&self) -> bool {
        self.changes.is_some()
    }

    pub fn must_grow(self, what: &str) -> Result<Self> {
        match self.changes {
            Some(reason) => Err(reason.context(format!("{what} takes only rows that are final"))),
            None => Ok(self),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = Option<Column>> + use<> {
        self.schema.columns().into_iter().map(Some)
    }

    pub fn renamed(self, names: impl IntoIterator<Item = Option<Column>>) -> Result<Self> {
        Ok(Self { schema: named(&self.node.schema, names)?, ..self })
    }

    /// A hash of what `expr` gives, whatever its columns are called.
    pub fn lineage_of(&self, expr: &Expr) -> Result<u64> {
        if let Expr::Column(column) = expr {
            return Ok(self.lineage[self.schema.index_of_column(column)?]);
        }
        let anonymous = expr.clone().unalias_nested().data.transform_up(|part| match &part {
            Expr::Column(column) => {
                let lineage = self.lineage[self.schema.index_of_column(column)?];
                Ok(Transformed::yes(Expr::Column(Column::new_unqualified(lineage.to_string()))))
            }
            _ => Ok(Transformed::no(part)),
        });
        Ok(hash(anonymous?.data))
    }

    pub fn same_bounds(&self, input: usize) -> Vec<Bound> {
        (0..self.bounds).map(|index| Bound::Input { input, index }).collect()
    }

    /// Puts a stateless operator on top. The columns that it adds mean `what` of these rows.
    pub fn through(self, transform: impl Transform + 'static, schema: SchemaRef, what: impl Display) -> Result<Self> {
        let bounds = self.same_bounds(0);
        self.through_with_bounds(transform, schema, what, bounds)
    }

    pub fn through_with_bounds(
        mut self,
        transform: impl Transform + 'static,
        schema: SchemaRef,
        what: impl Display,
        bounds: Vec<Bound>,
    ) -> Result<Self> {
        let meaning = hash(format_args!("{} {what}", self.rows));
        self.lineage.extend(
            (0..schema.fields().len().saturating_sub(self.lineage.len())).map(|n| meaning.wrapping_add(n as u64)),
        );
        (self.schema, self.bounds) = (named(&schema, self.names())?, bounds.len());
        let (kind, changing) = (Kind::Transform(Arc::new(transform)), self.changing());
        self.node = Arc::new(Node { kind, inputs: vec![self.node], schema, changing, bounds, meaning });
        Ok(self)
    }

    /// Readies the rows for a clause on `clock`. A `_watermark` says nothing of any other time than its own.
    pub fn timed_by(self, clock: &Clock) -> Result<Self> {
        if clock.may_be_late || !carries_watermarks(&self.node, clock) {
            return Ok(self);
        }
        let schema = self.node.schema.clone();
        self.through(ForgetWatermarks, schema, "")
    }

    /// As [`timed_by`](Self::timed_by), for a clause that decides which rows are late.
    pub fn judged_by(mut self, clock: &Clock) -> Result<Self> {
        super::leaf::leave_timeless_unmarked(&mut self.node);
        self.timed_by(clock)
    }

    /// Notes that the last operator chose rows, or made more, by `what`.
    pub fn rows_chosen_by(self, what: impl Display) -> Self {
        Self { rows: hash(format_args!("{} {what}", self.rows)), ..self }
    }
}

/// Whether rows that are read by a time other than their event time may still have a `_watermark`.
fn carries_watermarks(node: &Node, clock: &Clock) -> bool {
    match &node.kind {
        _ if clock.bound != 0 => false,
        Kind::Scan(scan) => scan.event_time.as_ref().is_some_and(|time| time.delay.is_some()),
        Kind::Feed(_) => true,
        _ => node.inputs.iter().any(|input| carries_watermarks(input, clock)),
    }
}

/// The columns that an operator takes, each once.
#[derive(Debug, Default)]
pub struct Selection {
    pub exprs: Vec<Expr>,
}

impl Selection {
    /// Begins with these columns of `schema`.
    pub fn of(schema: &DFSchema, columns: &BTreeSet<usize>) -> Self {
        Self { exprs: columns.iter().map(|&index| column(schema, index)).collect() }
    }

    pub fn add(&mut self, expr: &Expr) -> usize {
        let expr = expr.clone().unalias();
        self.exprs.iter().position(|known| *known == expr && !expr.is_volatile()).unwrap_or_else(|| {
            self.exprs.push(expr);
            self.exprs.len() - 1
        })
    }

    pub fn add_all<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Vec<usize> {
        exprs.into_iter().map(|expr| self.add(expr)).collect()
    }

    pub fn add_order(&mut self, order: &[SortExpr]) -> Vec<SortKey> {
        let options =
            |key: &SortExpr| arrow::compute::SortOptions { descending: !key.asc, nulls_first: key.nulls_first };
        order.iter().map(|key| SortKey { column: self.add(&key.expr), options: options(key) }).collect()
    }

    pub fn add_ascending(&mut self, exprs: &[Expr]) -> Vec<SortKey> {
        self.add_all(exprs).into_iter().map(SortKey::ascending).collect()
    }
}

/// The optimiser has turned into joins all the subqueries that it can.
pub fn check_no_subquery(expr: &Expr) -> Result<()> {
    use Expr::{Exists, InSubquery, OuterReferenceColumn, ScalarSubquery};
    if expr
        .exists(|part| Ok(matches!(part, ScalarSubquery(_) | InSubquery(_) | Exists(_) | OuterReferenceColumn(..))))?
    {
        let error = Error::sql("a subquery of this form, or in this place, cannot be turned into a join");
        return Err(error.with_hint("move it to WHERE, or write it as a join"));
    }
    Ok(())
}

impl Lowering<'_> {
    pub(super) fn compile(&mut self, expr: &Expr, schema: &DFSchema, changing: bool) -> Result<Arc<dyn PhysicalExpr>> {
        check_no_subquery(expr)?;
        let mut volatile = None;
        expr.exists(|part| {
            if let (Expr::ScalarFunction(call), true) = (part, part.is_volatile_node()) {
                volatile = Some(format!("{}()", call.name()));
            }
            Ok(volatile.is_some())
        })?;
        if let (Some(function), true) = (&volatile, changing) {
            return Err(Error::sql(format!("{function} would give another value when a row is withdrawn")).with_hint(
                "apply it before anything that changes; WHERE ts > now() - INTERVAL '1 hour' works anywhere",
            ));
        }
        self.timing.extend(volatile);
        self.compiler.compile(expr, schema)
    }

    /// `input` with just these columns. Plain ones keep their names.
    pub(super) fn select(&mut self, input: Rel, exprs: &[Expr]) -> Result<Rel> {
        let as_column = |expr: &Expr| expr.try_as_col().cloned();
        if exprs.iter().map(as_column).eq(input.names()) {
            return Ok(input);
        }
        let (mut columns, mut fields, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for expr in exprs {
            let compiled = self.compile(expr, &input.schema, input.changing())?;
            let name = if let Expr::Alias(alias) = expr { alias.name.clone() } else { readable(expr) };
            fields.push(Field::new(name, compiled.data_type(input.schema.as_arrow())?, true));
            names.push(as_column(expr).filter(|column| !names.iter().flatten().any(|known| known == column)));
            columns.push(with_shortcuts(compiled, &input.node.schema)?);
        }
        let lineage = exprs.iter().map(|expr| input.lineage_of(&expr.clone().unalias())).collect::<Result<_>>()?;
        let schema = Arc::new(Schema::new(fields));
        let bounds = input.same_bounds(0);
        let (kind, changing) =
            (Kind::Transform(Arc::new(Project { columns, schema: schema.clone() })), input.changing());
        let named = named(&schema, names)?;
        let node = Arc::new(Node { kind, inputs: vec![input.node], schema, changing, bounds, meaning: input.rows });
        Ok(Rel { node, schema: named, lineage, ..input })
    }
}
