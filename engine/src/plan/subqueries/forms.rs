//! Puts subqueries in forms that turn into joins with SQL's meaning.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ExprSchema, Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery, SetComparison, SetQuantifier};
use datafusion::logical_expr::*;

use super::outer::outer_columns;
use crate::error::Error;
use crate::plan::optimize::filtered;
use crate::plan::time_columns::column;

/// A scalar subquery becomes a join, which would repeat rows where SQL asks for an error.
pub fn single_row(expr: Expr) -> Result<Transformed<Expr>> {
    let Expr::ScalarSubquery(subquery) = &expr else { return Ok(Transformed::no(expr)) };
    if !outer_columns(&subquery.subquery).is_empty() {
        return Ok(Transformed::no(expr));
    }
    Ok(Transformed::yes(scalar_subquery(Arc::new(at_most_one_row(&subquery.subquery)?))))
}

pub fn at_most_one_row(plan: &LogicalPlan) -> Result<LogicalPlan> {
    if plan.schema().fields().len() != 1 {
        return Err(Error::sql("a subquery that is used as a value must have one column").into());
    }
    if plan.max_rows().is_some_and(|rows| rows <= 1) {
        return Ok(plan.clone());
    }
    let only = |arguments: &[ColumnarValue]| {
        if arguments[0].to_array(1)?.as_primitive::<Int64Type>().iter().any(|rows| rows > Some(1)) {
            return Err(Error::data("a subquery that is used as a value gave more than one row").into());
        }
        Ok(arguments[1].clone())
    };
    let data_type = plan.schema().field(0).data_type().clone();
    let only = create_udf(
        "only_row",
        vec![DataType::Int64, data_type.clone()],
        data_type,
        Volatility::Immutable,
        Arc::new(only),
    );
    let aggregates = [count(lit(1)).alias("#rows"), first_value(column(plan.schema(), 0), Vec::new()).alias("#value")];
    LogicalPlanBuilder::from(plan.clone())
        .aggregate(Vec::<Expr>::new(), aggregates)?
        .project([only.call(vec![ident("#rows"), ident("#value")]).alias("#only")])?
        .build()
}

/// Rewrites `EXISTS` and `IN` as counts where DataFusion cannot plan them: outside a filter, and where `IN` must tell
/// NULL from false but is not a plain anti join.
pub fn tests_as_counts(expr: Expr, input: &DFSchema, in_filter: bool) -> Result<Transformed<Expr>> {
    if in_filter {
        return in_condition(expr, input, true);
    }
    expr.transform_up(|expr| match &expr {
        Expr::Exists(_) | Expr::SetComparison(_) | Expr::InSubquery(_) => as_values(expr, input).map(Transformed::yes),
        _ => Ok(Transformed::no(expr)),
    })
}

/// For a part of a filter in which NULL counts as false. A conjunct is one that every row must satisfy.
fn in_condition(expr: Expr, input: &DFSchema, is_conjunct: bool) -> Result<Transformed<Expr>> {
    let is_anti_join = |test: &Expr| {
        let Expr::InSubquery(test) = test else { return false };
        is_conjunct && test.expr.any_column_refs() && outer_columns(&test.subquery.subquery).is_empty()
    };
    match &expr {
        Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
            let is_conjunct = is_conjunct && *op == Operator::And;
            expr.map_children(|term| in_condition(term, input, is_conjunct))
        }
        Expr::InSubquery(test) if !test.negated || is_anti_join(&expr) => Ok(Transformed::no(expr)),
        Expr::Not(test) if is_anti_join(test) => Ok(Transformed::no(expr)),
        _ => expr.transform_up(|part| match &part {
            Expr::InSubquery(_) => as_values(part, input).map(Transformed::yes),
            _ => Ok(Transformed::no(part)),
        }),
    }
}

fn has_rows(subquery: &Subquery, condition: Option<Expr>) -> Result<Expr> {
    let rows = filtered(subquery.subquery.as_ref().clone(), condition.into_iter().collect())?;
    let counted = LogicalPlanBuilder::from(rows).aggregate(Vec::<Expr>::new(), [count(lit(1))])?.build()?;
    Ok(scalar_subquery(Arc::new(counted)).gt(lit(0i64)))
}

fn outside(expr: &Expr, input: &DFSchema) -> Result<Expr> {
    let from_outside = expr.clone().transform_up(|part| match part {
        Expr::Column(column) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(input.field_from_column(&column)?.clone(), column)))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(from_outside?.data)
}

/// A test of a subquery's rows, as an expression of scalar subqueries.
pub fn as_values(test: Expr, input: &DFSchema) -> Result<Expr> {
    let unknown = || lit(ScalarValue::Boolean(None));
    match &test {
        Expr::Exists(Exists { subquery, negated }) => {
            has_rows(subquery, None).map(|any| if *negated { !any } else { any })
        }
        Expr::InSubquery(InSubquery { expr, subquery, negated }) => {
            let value = column(subquery.subquery.schema(), 0);
            when(has_rows(subquery, Some(value.clone().eq(outside(expr, input)?)))?, lit(!negated))
                .when(has_rows(subquery, Some(value.is_null()))?, unknown())
                .when(expr.clone().is_null().and(has_rows(subquery, None)?), unknown())
                .otherwise(lit(*negated))
        }
        Expr::SetComparison(SetComparison { expr, subquery, op, quantifier }) => {
            let holds = binary_expr(outside(expr, input)?, *op, column(subquery.subquery.schema(), 0));
            let is_any = *quantifier == SetQuantifier::Any;
            when(has_rows(subquery, Some(if is_any { holds.clone() } else { !holds.clone() }))?, lit(is_any))
                .when(has_rows(subquery, Some(holds.is_null()))?, unknown())
                .otherwise(lit(!is_any))
        }
        _ => Ok(test),
    }
}
