//! The casts that are not left to DataFusion, and literals that its nanosecond timestamps cannot hold.

use arrow::array::{Array, ArrayRef};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, TimeUnit};
use arrow::util::display::array_value_to_string;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TryCast,
    Volatility, lit,
};

use super::conditions::compared;
use crate::connectors::cast::{TIMESTAMP_HINT, first_lost, is_text, read_timestamps};
use crate::connectors::text::parse_instant;
use crate::error::Error;

pub fn is_beyond_nanoseconds(text: &str) -> bool {
    parse_instant(text).is_some_and(|instant| i64::try_from(instant).is_err())
}

fn is_far_literal(expr: &Expr) -> bool {
    match expr {
        Expr::Cast(cast) => is_far_literal(&cast.expr),
        Expr::Literal(value, _) => value.try_as_str().flatten().is_some_and(is_beyond_nanoseconds),
        _ => false,
    }
}

/// Compares in microseconds with a literal such as `'9999-12-31'`.
pub fn compare_with_far_literal(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let mut is_far = false;
    if compared(&expr).is_some() {
        expr.apply_children(|operand| {
            is_far |= matches!(operand, Expr::Cast(_)) && is_far_literal(operand);
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    let data_type = compared(&expr).filter(|_| is_far).map(|operand| operand.get_type(schema)).transpose()?;
    let Some(DataType::Timestamp(TimeUnit::Nanosecond, zone)) = data_type else { return Ok(Transformed::no(expr)) };
    let wider = DataType::Timestamp(TimeUnit::Microsecond, zone);
    expr.map_children(|operand| {
        let operand = if let Expr::Cast(cast) = operand { *cast.expr } else { operand };
        operand.cast_to(&wider, schema).map(Transformed::yes)
    })
}

/// The digits after the point, if the type is an exact number.
fn scale(data_type: &DataType) -> Option<i8> {
    use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
    match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => Some(*scale),
        other => other.is_integer().then_some(0),
    }
}

/// Replaces a cast of text to a timestamp, so that it reads what a file's column would; and one that drops a decimal's
/// digits, which DataFusion would take out of `price::INT = 2`.
pub fn own_cast(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let (Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field })) = &expr else {
        return Ok(Transformed::no(expr));
    };
    let to = field.data_type().clone();
    let is_own = match (&to, scale(&to)) {
        (DataType::Timestamp(..), _) => value.get_type(schema).is_ok_and(|from| is_text(&from)),
        (_, Some(kept)) => value.get_type(schema).is_ok_and(|from| scale(&from) > Some(kept)),
        _ => false,
    };
    if !is_own {
        return Ok(Transformed::no(expr));
    }
    let is_try = matches!(expr, Expr::TryCast(_));
    let name = format!("{}cast_to_{to}", if is_try { "try_" } else { "" });
    let caster = Caster { name, to, is_try, signature: Signature::any(1, Volatility::Immutable) };
    Ok(Transformed::yes(match value.as_literal() {
        Some(literal) => lit(ScalarValue::try_from_array(&caster.cast(&literal.to_array()?)?, 0)?),
        None => ScalarUDF::from(caster).call(vec![Expr::clone(value)]),
    }))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Caster {
    name: String,
    to: DataType,
    is_try: bool,
    signature: Signature,
}

impl Caster {
    fn cast(&self, values: &ArrayRef) -> Result<ArrayRef> {
        if !is_text(values.data_type()) {
            return Ok(cast_with_options(values, &self.to, &CastOptions { safe: self.is_try, ..Default::default() })?);
        }
        let times = read_timestamps(values, &self.to)?;
        if !self.is_try
            && let Some(row) = first_lost(values, &times)
        {
            let message = format!("cannot read '{}' as {}", array_value_to_string(values, row)?, self.to);
            return Err(Error::data(message).with_hint(TIMESTAMP_HINT).into());
        }
        Ok(times)
    }
}

impl ScalarUDFImpl for Caster {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.cast(&call.args[0].to_array(1)?).map(ColumnarValue::Array)
    }
}
