//! Turns subqueries and `LATERAL` into joins.
//!
//! DataFusion's rules take those that are correlated only by plain conditions, and give the cheapest joins. The others
//! are taken here: the subquery runs once for all distinct values of the outer columns, and is joined back on them.

mod domain;
mod forms;
mod outer;

use std::sync::Arc;

use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{NullHandling, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::*;

use self::domain::{Domain, as_named, projected};
use self::forms::{as_values, at_most_one_row};
pub use self::forms::{single_row, tests_as_counts};
use self::outer::{Use, is_plain, outer_columns};
use super::time_columns::{column, columns_of};

/// Replaces by joins the subqueries in the expressions of `plan` that DataFusion would leave.
pub fn join_subqueries(plan: LogicalPlan, aliases: &AliasGenerator) -> Result<LogicalPlan> {
    let mut is_needed = false;
    plan.apply_expressions(|expr| {
        is_needed |= expr.exists(|part| Ok(is_left_to_us(part, &plan)))?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    if !is_needed {
        return Ok(plan);
    }
    if let LogicalPlan::Join(join @ Join { join_type: JoinType::Inner, filter: Some(condition), .. }) = &plan {
        let pairs = LogicalPlan::Join(Join { filter: None, ..join.clone() });
        return join_subqueries(LogicalPlan::Filter(Filter::try_new(condition.clone(), Arc::new(pairs))?), aliases);
    }
    let (written, names) = (plan.clone(), NamePreserver::new(&plan));
    let outers = written.inputs();
    let (schema, mut inputs) = (utils::merge_schema(&outers), outers.iter().copied().cloned().collect::<Vec<_>>());
    let mut join = |expr: Expr| {
        let Expr::ScalarSubquery(Subquery { subquery, .. }) = &expr else { return Ok(Transformed::no(expr)) };
        let used = outer_columns(subquery);
        let has_all = |input: &&LogicalPlan| used.iter().all(|c| input.schema().has_column(c) || !schema.has_column(c));
        let Some(side) = outers.iter().position(has_all).filter(|_| is_left_to_us(&expr, &written)) else {
            return Ok(Transformed::no(expr));
        };
        let (name, rows) = (aliases.next("#value"), at_most_one_row(subquery)?);
        let value = column(rows.schema(), 0).alias(&name);
        let rows = LogicalPlanBuilder::from(rows).project([value])?.build()?;
        inputs[side] = join_for_each(inputs[side].clone(), outers[side], &rows, JoinType::Left, None, aliases)?;
        Ok(Transformed::yes(ident(name)))
    };
    let plan = plan.map_expressions(|expr| {
        let name = names.save(&expr);
        let expr = expr.transform_up(|part| match is_left_to_us(&part, &written) {
            true => as_values(part, &schema).map(Transformed::yes),
            false => Ok(Transformed::no(part)),
        })?;
        Ok(expr.transform_data(|expr| expr.transform_up(&mut join))?.update_data(|expr| name.restore(expr)))
    })?;
    let mut inputs = inputs.into_iter();
    let plan = plan.data.map_children(|input| Ok(Transformed::yes(inputs.next().unwrap_or(input))))?.data;
    projected(plan.recompute_schema()?, columns_of(written.schema()))
}

fn is_left_to_us(expr: &Expr, host: &LogicalPlan) -> bool {
    let (subquery, used_as) = match expr {
        Expr::ScalarSubquery(subquery) => (subquery, Use::Value),
        Expr::Exists(test) => (&test.subquery, Use::Test),
        Expr::InSubquery(test) => (&test.subquery, Use::Rows),
        Expr::SetComparison(test) => (&test.subquery, Use::Rows),
        _ => return false,
    };
    match host {
        LogicalPlan::Filter(Filter { input, .. }) | LogicalPlan::Projection(Projection { input, .. }) => {
            !is_plain(&subquery.subquery, used_as, input.schema())
        }
        LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) | LogicalPlan::Sort(_) | LogicalPlan::Join(_) => true,
        _ => false,
    }
}

/// Replaces a `LATERAL` join that DataFusion would leave by a plain one.
pub fn join_lateral(plan: LogicalPlan, aliases: &AliasGenerator) -> Result<LogicalPlan> {
    let plan = without_first_lateral(plan)?;
    let LogicalPlan::Join(join @ Join { join_type: JoinType::Inner | JoinType::Left, .. }) = &plan else {
        return Ok(plan);
    };
    let Some(rows) = lateral_rows(&join.right)? else { return Ok(plan) };
    if is_plain(&rows, Use::Rows, join.left.schema()) {
        return Ok(plan);
    }
    let keys = join.on.iter().map(|(left, right)| left.clone().eq(right.clone()));
    let condition = conjunction(keys.chain(join.filter.clone())).filter(|condition| *condition != lit(true));
    let each_row = match join.join_type {
        JoinType::Inner => is_row_by_row(&rows).then(|| rows.clone()),
        _ => keeping_empty_lists(&rows).filter(|_| condition.is_none()),
    };
    let Some(rows) = each_row else {
        let joined = join_for_each(join.left.as_ref().clone(), &join.left, &rows, join.join_type, condition, aliases)?;
        return projected(joined, columns_of(&join.schema));
    };
    // With no join, a stream stays a stream, with its order and event time.
    let domain = Domain::of_rows(&join.left, aliases)?;
    let rows = domain.run(&rows)?;
    let own = rows.schema().columns().into_iter().filter(|name| join.right.schema().has_column(name));
    let exprs: Vec<_> = domain.keys(&rows)?.into_iter().chain(own.map(Expr::Column)).collect();
    let rows = projected(rows, as_named(exprs, &join.schema))?;
    super::optimize::filtered(rows, condition.into_iter().collect())
}

/// What `LATERAL` stands before, if it does.
fn lateral_rows(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    match plan {
        LogicalPlan::Subquery(lateral) => Ok(Some(lateral.subquery.as_ref().clone())),
        LogicalPlan::SubqueryAlias(named) if let LogicalPlan::Subquery(lateral) = &*named.input => {
            builder::subquery_alias(lateral.subquery.as_ref().clone(), named.alias.clone()).map(Some)
        }
        _ => Ok(None),
    }
}

/// The first item of a `FROM` has nothing to its left, so its outer columns are those of the subquery that it is in.
fn without_first_lateral(plan: LogicalPlan) -> Result<LogicalPlan> {
    let first = plan.inputs().into_iter().next().filter(|_| !matches!(plan, LogicalPlan::SubqueryAlias(_)));
    let Some(rows) = first.map(lateral_rows).transpose()?.flatten() else { return Ok(plan) };
    let mut rows = Some(rows);
    Ok(plan.map_children(|input| Ok(Transformed::yes(rows.take().unwrap_or(input))))?.data)
}

/// Whether `plan` reads nothing but the outer row.
fn is_row_by_row(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    match plan {
        Projection(_) | Filter(_) | SubqueryAlias(_) | Unnest(_) => is_row_by_row(plan.inputs()[0]),
        EmptyRelation(empty) => empty.produce_one_row,
        _ => false,
    }
}

/// A bare `UNNEST` of the outer row, changed to give a row of NULLs where it would give none.
fn keeping_empty_lists(plan: &LogicalPlan) -> Option<LogicalPlan> {
    let is_column = |expr: &Expr| matches!(expr.clone().unalias_nested().data, Expr::Column(_));
    let input = match plan {
        LogicalPlan::SubqueryAlias(alias) => &alias.input,
        LogicalPlan::Projection(projection) if projection.expr.iter().all(is_column) => &projection.input,
        LogicalPlan::Unnest(unnest) if unnest.schema.fields().len() == unnest.list_type_columns.len() => {
            let LogicalPlan::Projection(lists) = &*unnest.input else { return None };
            let options = unnest.options.clone().with_null_handling(NullHandling::PreserveAndExpandEmpty);
            let is_bare = matches!(&*lists.input, LogicalPlan::EmptyRelation(empty) if empty.produce_one_row);
            return is_bare.then(|| LogicalPlan::Unnest(Unnest { options, ..unnest.clone() }));
        }
        _ => return None,
    };
    let input = keeping_empty_lists(input)?;
    Some(plan.clone().map_children(|_| Ok(Transformed::yes(input.clone()))).ok()?.data)
}

/// Joins each row of `left` with the `rows` that its values give. `outer` has the same values, with less to compute.
fn join_for_each(
    left: LogicalPlan,
    outer: &LogicalPlan,
    rows: &LogicalPlan,
    kind: JoinType,
    condition: Option<Expr>,
    aliases: &AliasGenerator,
) -> Result<LogicalPlan> {
    let mut used = outer_columns(rows);
    used.retain(|column| outer.schema().has_column(column));
    let (rows, keys) = if used.is_empty() {
        (rows.clone(), Vec::new())
    } else {
        let domain = Domain::of_values(outer, &used, aliases)?;
        let rows = domain.run(rows)?;
        let keys = domain.keys(&rows)?;
        (rows, keys)
    };
    let condition = domain::all_same(used.into_iter().map(Expr::Column), keys).chain(condition);
    LogicalPlanBuilder::from(left).join_on(rows, kind, [conjunction(condition).unwrap_or(lit(true))])?.build()
}
