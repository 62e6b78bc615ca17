//! How a subquery uses the columns of the query around it.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Distinct, Expr, FetchType, JoinType, LogicalPlan, Operator, SkipType};

fn add_outer_columns(expr: &Expr, columns: &mut Vec<Column>) {
    let _ = expr.apply(|part| {
        match part {
            Expr::OuterReferenceColumn(_, column) if !columns.contains(column) => columns.push(column.clone()),
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    });
}

fn own_outer_columns(node: &LogicalPlan, columns: &mut Vec<Column>) {
    let _ = node.apply_expressions(|expr| {
        add_outer_columns(expr, columns);
        Ok(TreeNodeRecursion::Continue)
    });
}

/// The outer columns that `plan` uses. Subqueries that are still inside it use only its own columns.
pub fn outer_columns(plan: &LogicalPlan) -> Vec<Column> {
    let mut columns = Vec::new();
    let _ = plan.apply(|node| {
        own_outer_columns(node, &mut columns);
        Ok(if matches!(node, LogicalPlan::Subquery(_)) { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    });
    columns
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Value,
    /// Only whether there is a row.
    Test,
    Rows,
}

/// Whether DataFusion can turn it into a join, by moving its conditions on `outer` to the top.
pub fn is_plain(subquery: &LogicalPlan, used_as: Use, outer: &DFSchema) -> bool {
    let columns = outer_columns(subquery);
    columns.is_empty() || columns.iter().all(|column| outer.has_column(column)) && has_plain_top(subquery, used_as)
}

fn has_plain_top(plan: &LogicalPlan, used_as: Use) -> bool {
    let mut own = Vec::new();
    own_outer_columns(plan, &mut own);
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => {
            own.is_empty() && has_plain_top(plan.inputs()[0], used_as)
        }
        LogicalPlan::Aggregate(aggregate) if used_as == Use::Value => {
            own.is_empty() && aggregate.group_expr.is_empty() && conditions_rise(&aggregate.input, true)
        }
        LogicalPlan::Limit(limit) if used_as == Use::Test => {
            let takes_first = matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
                && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(Some(1..))));
            takes_first && conditions_rise(&limit.input, false)
        }
        _ => used_as != Use::Value && conditions_rise(plan, false),
    }
}

/// Whether outer columns are used only in conditions that can be moved above `plan`. Above an aggregate, only
/// equalities can.
fn conditions_rise(plan: &LogicalPlan, only_equalities: bool) -> bool {
    let mut own = Vec::new();
    own_outer_columns(plan, &mut own);
    let inputs_rise = || plan.inputs().into_iter().all(|input| conditions_rise(input, only_equalities));
    match plan {
        LogicalPlan::Filter(filter) => {
            let rises = |conjunct: &Expr| {
                let mut used = Vec::new();
                add_outer_columns(conjunct, &mut used);
                used.is_empty() || !has_subquery(conjunct) && (!only_equalities || is_key(conjunct))
            };
            split_conjunction(&filter.predicate).into_iter().all(rises) && inputs_rise()
        }
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => own.is_empty() && inputs_rise(),
        LogicalPlan::Join(join) if join.join_type == JoinType::Inner => own.is_empty() && inputs_rise(),
        LogicalPlan::Distinct(Distinct::All(input)) => conditions_rise(input, true),
        _ => outer_columns(plan).is_empty(),
    }
}

fn has_subquery(expr: &Expr) -> bool {
    use Expr::{Exists, InSubquery, ScalarSubquery, SetComparison};
    let is_subquery =
        |part: &Expr| Ok(matches!(part, ScalarSubquery(_) | InSubquery(_) | Exists(_) | SetComparison(_)));
    expr.exists(is_subquery).unwrap_or(true)
}

/// Whether it says that a column equals something of the outer row alone.
fn is_key(conjunct: &Expr) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = conjunct else { return false };
    [(left, right), (right, left)].iter().any(|(own, outer)| own.try_as_col().is_some() && !outer.any_column_refs())
}
