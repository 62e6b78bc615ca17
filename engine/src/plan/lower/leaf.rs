//! The leaves: sources, stored relations and constant rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::{Field, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, TableScan};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::utils::collect_columns;

use super::relation::{Rel, hash, name_at};
use super::{Lowering, Need, always_changes};
use crate::delta::batch_of;
use crate::error::{Error, Result};
use crate::plan::layout::substitute;
use crate::plan::logical::Leaf;
use crate::plan::time_columns::working_type;
use crate::plan::{EventTime, FeedSpec, Goal, Kind, Node, Relation, ScanSpec, StoredKind};

impl Lowering<'_> {
    pub(super) fn scan(&mut self, scan: &TableScan, need: &Need) -> Result<Rel> {
        let Some(Leaf { name, relation, schema }) = Leaf::of(scan) else {
            return Err(Error::sql("the rows of WITH RECURSIVE cannot pass through a streaming clause"));
        };
        let wanted: Vec<usize> = need.columns.iter().copied().collect();
        let names = wanted.iter().map(|&index| name_at(&scan.projected_schema, index)).collect();
        let schema = Arc::new(schema.project(&wanted)?);
        match relation {
            Relation::Source { source, policy, layout, is_table } => {
                if policy.idle_timeout.is_some() {
                    self.timing.insert(format!("the idle_timeout of {name}"));
                }
                if source.keyed().is_some() {
                    self.timing.insert(format!("what the outside table {name} holds when it is read"));
                }
                if source.is_partitioned() {
                    self.timing.insert(format!("the order of arrival across the partitions of {name}"));
                }
                let named_time = self.named_times.get(name).map(|&index| (index, None));
                let time = layout.event_time.or(named_time).filter(|_| !is_table);
                let used = wanted.iter().chain(time.iter().map(|(index, _)| index));
                let used = used.flat_map(|&index| collect_columns(&layout.columns[index]));
                let read: Vec<usize> =
                    std::collections::BTreeSet::from_iter(used.map(|c| c.index())).into_iter().collect();
                let over_read = |expr: &Arc<dyn PhysicalExpr>| {
                    substitute(expr, |c| Arc::new(Column::new(c.name(), read.partition_point(|&i| i < c.index()))))
                };
                let mut event_time = None;
                if let Some((index, delay)) = time
                    && let Some(working) = working_type(layout.schema.field(index).data_type())
                {
                    let expression = over_read(&cast(layout.columns[index].clone(), &layout.stored, working)?)?;
                    event_time = Some(EventTime { expression, delay });
                }
                // A column means its expression over the source's names, wherever in the source those stand.
                let definition = |index: usize| {
                    let by_name = substitute(&layout.columns[index], |c| Arc::new(Column::new(c.name(), 0)))?;
                    Ok::<_, Error>(format!("{by_name} {}", layout.schema.field(index).data_type()))
                };
                let lateness = layout.event_time.and_then(|(index, delay)| Some((index, delay?)));
                let lateness =
                    lateness.map(|(index, delay)| definition(index).map(|time| (time, delay))).transpose()?;
                let lineage = wanted.iter().map(|&index| definition(index).map(hash)).collect::<Result<_>>()?;
                let spec = ScanSpec {
                    name: name.clone(),
                    source: source.clone(),
                    policy: policy.clone(),
                    columns: wanted.iter().map(|&index| over_read(&layout.columns[index])).collect::<Result<_>>()?,
                    read,
                    event_time,
                    shows_watermark: self.shows_watermark,
                    marks_timeless: true,
                    is_table: *is_table,
                };
                let rows = hash(format_args!("{name} {lateness:?}"));
                Ok(Rel { lineage, ..Rel::leaf(Kind::Scan(Box::new(spec)), schema, names, rows, 2)? })
            }
            Relation::Stored { kind, shape, .. } => {
                let bounds = shape.clocks.iter().map(|clock| clock.bound + 1).max().unwrap_or(1);
                let feed = FeedSpec { name: name.clone(), columns: wanted, bounds, looked_up: false };
                let mut feed = Rel::leaf(Kind::Feed(feed), schema, names, hash(name), bounds)?;
                if *kind != StoredKind::Stream && self.goal != Goal::OneShot {
                    Arc::make_mut(&mut feed.node).changing = true;
                    feed.changes = Some(always_changes(name));
                }
                Ok(feed)
            }
            _ => Err(Error::internal(format!("{name} was not resolved"))),
        }
    }

    pub(super) fn values(&mut self, rows: &[Vec<Expr>], logical: &DFSchema) -> Result<Rel> {
        let (nothing, mut columns) = (DFSchema::empty(), Vec::<ArrayRef>::new());
        let one_row = batch_of(nothing.inner(), Vec::new(), 1)?;
        for (index, field) in logical.fields().iter().enumerate() {
            let mut values = Vec::with_capacity(rows.len());
            for row in rows {
                let value = match row.get(index) {
                    Some(Expr::Literal(value, _)) => value.clone(),
                    Some(expr) => {
                        let value = self.compile(expr, &nothing, false)?.evaluate(&one_row)?;
                        ScalarValue::try_from_array(&value.into_array(1)?, 0)?
                    }
                    None => ScalarValue::Null,
                };
                values.push(if value.data_type() == *field.data_type() {
                    value
                } else {
                    value.cast_to(field.data_type())?
                });
            }
            columns.push(if rows.is_empty() {
                new_empty_array(field.data_type())
            } else {
                ScalarValue::iter_to_array(values)?
            });
        }
        let field =
            |(field, column): (&Arc<Field>, &ArrayRef)| Field::new(field.name(), column.data_type().clone(), true);
        let schema = Arc::new(Schema::new(logical.fields().iter().zip(&columns).map(field).collect::<Vec<_>>()));
        // Only a job's meaning is ever compared, and an INSERT's rows can be many.
        let written = rows.iter().flatten().filter(|_| self.goal != Goal::OneShot).map(Expr::to_string);
        let meaning = hash(written.collect::<Vec<_>>().join(","));
        let batches = vec![batch_of(&schema, columns, rows.len())?];
        Rel::leaf(Kind::Values(batches), schema, logical.columns().into_iter().map(Some).collect(), meaning, 1)
    }
}

/// Tells the scans beneath the stateless operators of `node` that a row without an event time needs no `_watermark`.
pub fn leave_timeless_unmarked(node: &mut Arc<Node>) {
    if matches!(node.kind, Kind::Stateful(_)) {
        return;
    }
    let node = Arc::make_mut(node);
    match &mut node.kind {
        Kind::Scan(scan) => scan.marks_timeless = false,
        _ => node.inputs.iter_mut().for_each(leave_timeless_unmarked),
    }
}

/// Marks the feed beneath the stateless operators of `node` as the table of a lookup.
pub fn mark_looked_up(node: &mut Arc<Node>) {
    let node = Arc::make_mut(node);
    match &mut node.kind {
        Kind::Feed(feed) => feed.looked_up = true,
        _ => node.inputs.iter_mut().for_each(mark_looked_up),
    }
}
