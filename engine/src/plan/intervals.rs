//! Compares intervals by their length, with months of 30 days, as PostgreSQL does.
//!
//! Arrow compares months, then days, then nanoseconds. The difference of two timestamps has only nanoseconds, so it
//! would never be more than `INTERVAL '1 day'`.

use std::sync::{Arc, LazyLock};

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Decimal128Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, Operator, ScalarUDF, Volatility, create_udf};

use crate::time::{DAY, Time};

const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const NANOSECONDS: DataType = DataType::Decimal128(38, 0);

pub fn length(interval: IntervalMonthDayNano) -> Time {
    (30 * Time::from(interval.months) + Time::from(interval.days)) * DAY + Time::from(interval.nanoseconds)
}

static LENGTH: LazyLock<ScalarUDF> = LazyLock::new(|| {
    let lengths = |arguments: &[ColumnarValue]| {
        let intervals = arguments[0].to_array(1)?;
        let lengths = intervals.as_primitive::<IntervalMonthDayNanoType>().unary::<_, Decimal128Type>(length);
        Ok(ColumnarValue::Array(Arc::new(lengths.with_data_type(NANOSECONDS))))
    };
    create_udf("length_of", vec![INTERVAL], NANOSECONDS, Volatility::Immutable, Arc::new(lengths))
});

/// `expr` has had its types coerced.
pub fn compare_lengths(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::*;
    expr.transform_up(|expr| {
        let compared = match &expr {
            Expr::BinaryExpr(binary) if matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq) => &binary.left,
            Expr::BinaryExpr(binary) if matches!(binary.op, IsDistinctFrom | IsNotDistinctFrom) => &binary.left,
            Expr::Between(between) => &between.expr,
            Expr::InList(list) => &list.expr,
            _ => return Ok(Transformed::no(expr)),
        };
        if compared.get_type(schema).ok() != Some(INTERVAL) {
            return Ok(Transformed::no(expr));
        }
        expr.map_children(|operand| Ok(Transformed::yes(LENGTH.call(vec![operand]))))
    })
}
