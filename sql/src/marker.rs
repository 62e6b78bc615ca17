//! Markers: the table factors that stand for streaming clauses inside an ordinary syntax tree.
//!
//! A marker is a nested join of a tag and the clause's operands, so that sqlparser's visitors reach the operands.
//! The tag is not a relation, and holds a number that the tokenizer cannot produce, so no text can forge it.

use sqlparser::ast::{Expr, Join, JoinConstraint, JoinOperator, TableFactor, TableWithJoins, Value, ValueWithSpan};

const TAG: char = '#';

/// The marker of clause `index` over `operands`.
pub fn wrap(index: usize, operands: Vec<TableFactor>) -> TableFactor {
    let expr = Expr::value(Value::Number(format!("{TAG}{index}"), false));
    let relation = TableFactor::TableFunction { expr, alias: None };
    let joins = operands.into_iter().map(cross_join).collect();
    TableFactor::NestedJoin { table_with_joins: Box::new(TableWithJoins { relation, joins }), alias: None }
}

/// The clause index and operands of `factor`, if it is a marker. A marker never has an alias.
pub fn unwrap(factor: &TableFactor) -> Option<(usize, Vec<&TableFactor>)> {
    let TableFactor::NestedJoin { table_with_joins, .. } = factor else { return None };
    let TableFactor::TableFunction { expr, .. } = &table_with_joins.relation else { return None };
    let Expr::Value(ValueWithSpan { value: Value::Number(tag, _), .. }) = expr else { return None };
    let index = tag.strip_prefix(TAG)?.parse().ok()?;
    Some((index, table_with_joins.joins.iter().map(|join| &join.relation).collect()))
}

pub(crate) fn cross_join(relation: TableFactor) -> Join {
    Join { relation, global: false, join_operator: JoinOperator::CrossJoin(JoinConstraint::None) }
}
