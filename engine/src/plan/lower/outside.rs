//! Turns a lookup in a table on a server into one that fetches just the keys that the stream brings.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::physical_expr::expressions::Column;

use crate::operators::Transform;
use crate::operators::join::{LookupJoinSpec, OutsideLookupSpec};
use crate::operators::project::Project;
use crate::plan::logical::Leaf;
use crate::plan::time_columns::column;
use crate::plan::{Kind, Node, Relation};
use crate::time::{Time, Unit, describe};

/// The operator, with what it fetches in words. `table` is the join's table, planned as `plan` with the keys `keys`.
pub fn lookup(
    join: &LookupJoinSpec,
    table: &Node,
    plan: &LogicalPlan,
    keys: &[Expr],
) -> Option<(OutsideLookupSpec, String)> {
    let (mut node, mut transforms) = (table, Vec::<Arc<dyn Transform>>::new());
    while let Kind::Transform(transform) = &node.kind {
        transforms.push(transform.clone());
        node = &node.inputs[0];
    }
    let Kind::Scan(scan) = &node.kind else { return None };
    let ttl = scan.source.keyed()?.caching().ttl;
    transforms.push(Arc::new(Project { columns: scan.columns.clone(), schema: node.schema.clone() }));
    transforms.reverse();
    let stored = scan.source.schema();
    let pair = |(key, &in_stream): (&Expr, &usize)| {
        let column = stored_column(plan, key).filter(|&column| !stored.field(column).data_type().is_nested())?;
        Some((in_stream, scan.read.iter().position(|&read| read == column)?))
    };
    // Where a NULL can match, no list of keys finds all the rows that matter.
    let by_key = !join.null_aware && !join.pairing.nulls_equal;
    let key: Vec<_> = keys.iter().zip(&join.pairing.keys[0]).filter(|_| by_key).filter_map(pair).collect();
    let names: Vec<_> = key.iter().map(|&(_, read)| stored.field(scan.read[read]).name().as_str()).collect();
    let how = if key.is_empty() { "whole".into() } else { format!("by {}", names.join(", ")) };
    let words = format!("fetches {} {how}, cached for {}", scan.name, describe(ttl.as_nanos() as Time));
    Some((
        OutsideLookupSpec { join: join.clone(), source: scan.source.clone(), read: scan.read.clone(), transforms, key },
        words,
    ))
}

/// The source's column that `expr` is, but for casts that keep all its values apart.
fn stored_column(plan: &LogicalPlan, expr: &Expr) -> Option<usize> {
    let index = match expr {
        Expr::Alias(alias) => return stored_column(plan, &alias.expr),
        Expr::Cast(cast) => {
            let (from, to) = (cast.expr.get_type(plan.schema()).ok()?, expr.get_type(plan.schema()).ok()?);
            return stored_column(plan, &cast.expr).filter(|_| widens(&from, &to));
        }
        Expr::Column(column) => plan.schema().maybe_index_of_column(column)?,
        _ => return None,
    };
    match plan {
        LogicalPlan::Projection(projection) => stored_column(&projection.input, &projection.expr[index]),
        LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            let input = plan.inputs()[0];
            stored_column(input, &column(input.schema(), index))
        }
        LogicalPlan::TableScan(scan) => match &Leaf::of(scan)?.relation {
            Relation::Source { layout, .. } => layout.columns[index].downcast_ref::<Column>().map(Column::index),
            _ => None,
        },
        _ => None,
    }
}

fn widens(from: &DataType, to: &DataType) -> bool {
    use DataType::{Decimal128, Decimal256, Timestamp};
    match (from, to) {
        (Decimal128(_, own) | Decimal256(_, own), Decimal128(_, scale) | Decimal256(_, scale)) => own <= scale,
        (Timestamp(_, own), Timestamp(_, zone)) => own == zone && Unit::of(to).nanos() <= Unit::of(from).nanos(),
        _ if from.is_integer() => to.is_numeric() || to.is_string(),
        _ => from.is_string() && to.is_string(),
    }
}
