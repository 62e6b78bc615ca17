//! Arithmetic that DataFusion lacks: an interval times or over a number, and a difference of ranks that is negative.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, IntervalMonthDayNanoArray};
use arrow::compute::try_binary;
use arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType};
use arrow::error::ArrowError;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{ColumnarValue, ExprSchemable, ScalarUDF, Volatility, cast, create_udf};
use datafusion::sql::sqlparser::ast::BinaryOperator::{Divide, Minus, Multiply};

use super::intervals::INTERVAL;
use crate::time::{DAY, Time};

#[derive(Debug)]
pub struct Arithmetic;

impl ExprPlanner for Arithmetic {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        if !matches!(expr.op, Multiply | Divide | Minus) {
            return Ok(PlannerResult::Original(expr));
        }
        let (Ok(left), Ok(right)) = (expr.left.get_type(schema), expr.right.get_type(schema)) else {
            return Ok(PlannerResult::Original(expr));
        };
        let is_span = |data_type: &DataType| matches!(data_type, DataType::Interval(_) | DataType::Duration(_));
        let (function, interval, number) = match expr.op {
            // `row_number()` is unsigned.
            Minus if left == DataType::UInt64 && right == DataType::UInt64 => {
                let difference = cast(expr.left, DataType::Int64) - cast(expr.right, DataType::Int64);
                return Ok(PlannerResult::Planned(difference));
            }
            Multiply if is_span(&left) && right.is_numeric() => (&TIMES, expr.left, expr.right),
            Multiply if left.is_numeric() && is_span(&right) => (&TIMES, expr.right, expr.left),
            Divide if is_span(&left) && right.is_numeric() => (&OVER, expr.left, expr.right),
            _ => return Ok(PlannerResult::Original(expr)),
        };
        Ok(PlannerResult::Planned(function.call(vec![cast(interval, INTERVAL), cast(number, DataType::Float64)])))
    }
}

static TIMES: LazyLock<ScalarUDF> = LazyLock::new(|| scaling("interval_times", |factor| (factor, 1.0)));
static OVER: LazyLock<ScalarUDF> = LazyLock::new(|| scaling("interval_over", |divisor| (1.0, divisor)));

fn scaling(name: &str, as_ratio: fn(f64) -> (f64, f64)) -> ScalarUDF {
    let scale = move |arguments: &[ColumnarValue]| {
        let columns = ColumnarValue::values_to_arrays(arguments)?;
        let intervals = columns[0].as_primitive::<IntervalMonthDayNanoType>();
        let results: IntervalMonthDayNanoArray =
            try_binary(intervals, columns[1].as_primitive::<Float64Type>(), |interval, number| {
                match as_ratio(number) {
                    (_, 0.0) => Err(ArrowError::DivideByZero),
                    (factor, divisor) => scaled(interval, factor, divisor)
                        .ok_or_else(|| ArrowError::ArithmeticOverflow(format!("an interval scaled by {number}"))),
                }
            })?;
        Ok(ColumnarValue::Array(Arc::new(results)))
    };
    create_udf(name, vec![INTERVAL, DataType::Float64], INTERVAL, Volatility::Immutable, Arc::new(scale))
}

/// A fraction of a month becomes days, and one of a day becomes time.
fn scaled(interval: IntervalMonthDayNano, factor: f64, divisor: f64) -> Option<IntervalMonthDayNano> {
    let ratio = Some(factor / divisor).filter(|ratio| ratio.is_finite())?;
    let months = f64::from(interval.months) * factor / divisor;
    let days = f64::from(interval.days) * factor / divisor + months.fract() * 30.0;
    // A float would round the nanoseconds of `epoch_ms * INTERVAL '1 millisecond'`.
    let whole = Time::from(interval.nanoseconds).checked_mul(ratio as Time)?;
    let parts = interval.nanoseconds as f64 * ratio.fract() + days.fract() * DAY as f64;
    let nanoseconds = whole.checked_add(parts.round() as Time)?.try_into().ok()?;
    Some(IntervalMonthDayNano::new((months as i64).try_into().ok()?, (days as i64).try_into().ok()?, nanoseconds))
}
