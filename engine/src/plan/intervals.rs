//! Compares and orders intervals by their length, with months of 30 days, as PostgreSQL does.
//!
//! Arrow compares months, then days, then nanoseconds. The difference of two timestamps has only nanoseconds, so it
//! would never be more than `INTERVAL '1 day'`.

use std::sync::{Arc, LazyLock};

use arrow::array::AsArray;
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, ScalarUDF, SortExpr, Volatility, create_udf};

use super::conditions::compared;
use crate::time::{DAY, Time};

pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

pub fn length(interval: IntervalMonthDayNano) -> Time {
    (30 * Time::from(interval.months) + Time::from(interval.days)) * DAY + Time::from(interval.nanoseconds)
}

/// The same length as days and a part of one, which Arrow orders rightly.
static IN_DAYS: LazyLock<ScalarUDF> = LazyLock::new(|| {
    let in_days = |arguments: &[ColumnarValue]| {
        let intervals = arguments[0].to_array(1)?;
        let days =
            intervals.as_primitive::<IntervalMonthDayNanoType>().unary::<_, IntervalMonthDayNanoType>(|interval| {
                let length = length(interval);
                let days = (length / DAY).clamp(i32::MIN.into(), i32::MAX.into());
                IntervalMonthDayNano::new(0, days as i32, (length % DAY) as i64)
            });
        Ok(ColumnarValue::Array(Arc::new(days)))
    };
    create_udf("in_days", vec![INTERVAL], INTERVAL, Volatility::Immutable, Arc::new(in_days))
});

fn is_interval(expr: &Expr, schema: &DFSchema) -> bool {
    expr.get_type(schema).is_ok_and(|data_type| data_type == INTERVAL)
}

/// Puts the intervals among `exprs` in days, and says whether there were any.
fn measure<'e>(exprs: impl IntoIterator<Item = &'e mut Expr>, schema: &DFSchema) -> bool {
    let mut any = false;
    for expr in exprs.into_iter().filter(|expr| is_interval(expr, schema)) {
        *expr = IN_DAYS.call(vec![expr.clone()]);
        any = true;
    }
    any
}

pub fn order_by_length(keys: &mut [SortExpr], schema: &DFSchema) -> bool {
    measure(keys.iter_mut().map(|key| &mut key.expr), schema)
}

/// Mends `expr` itself, and not its parts. It has had its types coerced.
pub fn compare_lengths(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if compared(&expr).is_some_and(|operand| is_interval(operand, schema)) {
        return expr.map_children(|operand| Ok(Transformed::yes(IN_DAYS.call(vec![operand]))));
    }
    let is_changed = match &mut expr {
        Expr::ScalarFunction(call) if matches!(call.name(), "greatest" | "least") => measure(&mut call.args, schema),
        Expr::AggregateFunction(call) => match (call.func.name(), &call.params.args[..]) {
            // This gives the interval as it was written.
            (name @ ("min" | "max"), [value]) if is_interval(value, schema) => {
                call.params.order_by = vec![IN_DAYS.call(vec![value.clone()]).sort(name == "min", false)];
                call.params.distinct = false;
                call.func = first_value_udaf();
                true
            }
            _ => !call.params.distinct && order_by_length(&mut call.params.order_by, schema),
        },
        Expr::WindowFunction(call) => {
            let is_extreme = matches!(call.fun.name(), "min" | "max") && measure(&mut call.params.args, schema);
            order_by_length(&mut call.params.order_by, schema) || is_extreme
        }
        _ => false,
    };
    Ok(Transformed::new_transformed(expr, is_changed))
}
