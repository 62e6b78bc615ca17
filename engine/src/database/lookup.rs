//! Finds the keys that a `WHERE` names, so that reading a table or view by its key is not a scan.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::{concat, take};
use arrow::datatypes::Field;
use tailrace_sql::Query;
use tailrace_sql::sqlparser::ast::{BinaryOperator, Expr, SetExpr, TableFactor};

use super::catalog::{Object, Scope, column_position};
use super::write::{constant, exactly};
use crate::plan::walk;

/// Beyond this many combinations of listed values, a scan is as good.
const MOST_KEYS: usize = 1 << 16;

/// Keys that include those of all rows that a condition holds for. The condition is still applied.
#[derive(Debug)]
pub struct Lookup(pub Vec<ArrayRef>);

impl Lookup {
    /// For a query that reads `object` once, with nothing between it and the `WHERE`.
    pub fn of_query(scope: &Scope<'_>, object: &Object, query: &Query) -> Option<Self> {
        let SetExpr::Select(select) = &*query.body.body else { return None };
        let [from] = &select.from[..] else { return None };
        let TableFactor::Table { alias, sample: None, .. } = &from.relation else { return None };
        let is_plain = !walk::has_subquery(&query.body)
            && query.clauses.is_empty()
            && query.body.with.is_none()
            && from.joins.is_empty();
        if !is_plain || alias.as_ref().is_some_and(|alias| !alias.columns.is_empty()) {
            return None;
        }
        Self::of_condition(scope, object, select.selection.as_ref()?)
    }

    pub fn of_condition(scope: &Scope<'_>, object: &Object, condition: &Expr) -> Option<Self> {
        let feed = object.body.as_ref().ok()?.feed.as_ref()?;
        let key = feed.key.as_ref().filter(|key| !key.is_empty())?;
        let (mut conjuncts, mut open) = (Vec::new(), vec![condition]);
        while let Some(expr) = open.pop() {
            match expr {
                Expr::Nested(inner) => open.push(inner),
                Expr::BinaryOp { left, op: BinaryOperator::And, right } => open.extend([&**left, &**right]),
                other => conjuncts.push(other),
            }
        }
        let choices = |&column: &usize| {
            let is_column = |expr: &Expr| {
                let name = match expr {
                    Expr::Identifier(name) => name,
                    Expr::CompoundIdentifier(parts)
                        if parts.len() == 2 && column_position(&feed.schema, &parts[0].value).is_err() =>
                    {
                        &parts[1]
                    }
                    _ => return false,
                };
                let alike = feed.schema.fields().iter().filter(|field| field.name().eq_ignore_ascii_case(&name.value));
                alike.count() == 1 && column_position(&feed.schema, &name.value).is_ok_and(|found| found == column)
            };
            conjuncts.iter().find_map(|conjunct| {
                let listed = match conjunct {
                    Expr::BinaryOp { left, op: BinaryOperator::Eq, right } if is_column(left) => {
                        std::slice::from_ref(&**right)
                    }
                    Expr::BinaryOp { left, op: BinaryOperator::Eq, right } if is_column(right) => {
                        std::slice::from_ref(&**left)
                    }
                    Expr::InList { expr, list, negated: false } if is_column(expr) => list,
                    _ => return None,
                };
                values(scope, listed, feed.schema.field(column))
            })
        };
        combinations(&key.iter().map(choices).collect::<Option<Vec<_>>>()?).map(Self)
    }
}

/// Constants as values of `column`, if comparing them with it is the same as comparing those values.
fn values(scope: &Scope<'_>, listed: &[Expr], column: &Field) -> Option<ArrayRef> {
    let value = |expr: &Expr| {
        let is_open =
            |part: &Expr| matches!(part, Expr::Function(_) | Expr::Identifier(_) | Expr::CompoundIdentifier(_));
        let value = (!walk::any_expr(expr, is_open)).then(|| constant(scope, expr).ok())??;
        let (from, to) = (value.data_type(), column.data_type());
        let is_alike = (from.is_integer() && to.is_integer()) || (from.is_string() && to.is_string());
        let is_time =
            to.is_temporal() && (from.is_string() || std::mem::discriminant(from) == std::mem::discriminant(to));
        (is_alike || is_time || (from == to && !to.is_floating())).then(|| exactly(&value, column).ok())?
    };
    let values = listed.iter().map(value).collect::<Option<Vec<_>>>()?;
    concat(&values.iter().map(Arc::as_ref).collect::<Vec<_>>()).ok()
}

/// Every way to pick one value for each column.
fn combinations(choices: &[ArrayRef]) -> Option<Vec<ArrayRef>> {
    let total = choices.iter().try_fold(1_usize, |total, values| total.checked_mul(values.len()))?;
    let mut period = 1;
    let column = |values: &ArrayRef| {
        let picks: UInt32Array = (0..total).map(|row| (row / period % values.len()) as u32).collect();
        period *= values.len();
        take(values, &picks, None).ok()
    };
    (total <= MOST_KEYS).then(|| choices.iter().map(column).collect())?
}
