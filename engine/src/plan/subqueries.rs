//! Puts subqueries in forms that DataFusion turns into joins with SQL's meaning.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ExprSchema, Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::*;

use super::optimize::filtered;
use super::time_columns::column;
use crate::error::Error;

/// A scalar subquery becomes a join, which would repeat rows where SQL asks for an error.
pub fn single_row(expr: Expr) -> Result<Transformed<Expr>> {
    let Expr::ScalarSubquery(subquery) = &expr else { return Ok(Transformed::no(expr)) };
    let plan = &subquery.subquery;
    if !subquery.outer_ref_columns.is_empty() || plan.max_rows().is_some_and(|rows| rows <= 1) {
        return Ok(Transformed::no(expr));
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
    let checked = LogicalPlanBuilder::from(plan.clone())
        .aggregate(Vec::<Expr>::new(), aggregates)?
        .project([only.call(vec![ident("#rows"), ident("#value")]).alias("#only")])?;
    Ok(Transformed::yes(Expr::ScalarSubquery(subquery.with_plan(Arc::new(checked.build()?)))))
}

/// Rewrites `EXISTS` and `IN` as counts where DataFusion cannot plan them: outside a filter, and where `NOT IN` must
/// tell NULL from false but is not a plain anti join.
pub fn tests_as_counts(expr: Expr, input: &DFSchema, in_filter: bool) -> Result<Transformed<Expr>> {
    let rewrite = |expr: Expr| {
        expr.transform_up(|expr| match &expr {
            Expr::Exists(Exists { subquery, negated }) if !in_filter => {
                let any = has_rows(subquery, None)?;
                Ok(Transformed::yes(if *negated { !any } else { any }))
            }
            Expr::InSubquery(test) if !in_filter || test.negated => is_among(test, input).map(Transformed::yes),
            _ => Ok(Transformed::no(expr)),
        })
    };
    if !in_filter || !expr.exists(|part| Ok(matches!(part, Expr::InSubquery(test) if test.negated)))? {
        return rewrite(expr);
    }
    let conjuncts = split_conjunction(&expr).into_iter().map(|conjunct| match conjunct {
        Expr::InSubquery(test) if test.subquery.outer_ref_columns.is_empty() => Ok(conjunct.clone()),
        _ => rewrite(conjunct.clone()).map(|rewritten| rewritten.data),
    });
    Ok(Transformed::yes(conjunction(conjuncts.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true))))
}

fn has_rows(subquery: &Subquery, condition: Option<Expr>) -> Result<Expr> {
    let rows = filtered(subquery.subquery.as_ref().clone(), condition.into_iter().collect())?;
    let counted = LogicalPlanBuilder::from(rows).aggregate(Vec::<Expr>::new(), [count(lit(1))])?.build()?;
    Ok(scalar_subquery(Arc::new(counted)).gt(lit(0i64)))
}

fn is_among(InSubquery { expr, subquery, negated }: &InSubquery, input: &DFSchema) -> Result<Expr> {
    let from_outside = expr.as_ref().clone().transform_up(|part| match part {
        Expr::Column(column) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(input.field_from_column(&column)?.clone(), column)))
        }
        other => Ok(Transformed::no(other)),
    });
    let (value, unknown) = (column(subquery.subquery.schema(), 0), lit(ScalarValue::Boolean(None)));
    when(has_rows(subquery, Some(value.clone().eq(from_outside?.data)))?, lit(!negated))
        .when(has_rows(subquery, Some(value.is_null()))?, unknown.clone())
        .when(expr.clone().is_null().and(has_rows(subquery, None)?), unknown)
        .otherwise(lit(*negated))
}
