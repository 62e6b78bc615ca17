//! Casts of text to timestamps, which read what a file's column would, and literals that nanoseconds cannot hold.

use arrow::array::{Array, ArrayRef};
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

/// Takes the place of Arrow's cast, if `expr` is one from text to a timestamp.
pub fn read_text(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let (Expr::Cast(Cast { expr: text, field }) | Expr::TryCast(TryCast { expr: text, field })) = &expr else {
        return Ok(Transformed::no(expr));
    };
    let to = field.data_type().clone();
    if !matches!(to, DataType::Timestamp(..)) || !text.get_type(schema).is_ok_and(|from| is_text(&from)) {
        return Ok(Transformed::no(expr));
    }
    let is_try = matches!(expr, Expr::TryCast(_));
    let name = format!("{}cast_to_{to}", if is_try { "try_" } else { "" });
    let reader = Reader { name, to, is_try, signature: Signature::any(1, Volatility::Immutable) };
    Ok(Transformed::yes(match text.as_literal() {
        Some(literal) => lit(ScalarValue::try_from_array(&reader.read(&literal.to_array()?)?, 0)?),
        None => ScalarUDF::from(reader).call(vec![Expr::clone(text)]),
    }))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Reader {
    name: String,
    to: DataType,
    is_try: bool,
    signature: Signature,
}

impl Reader {
    fn read(&self, texts: &ArrayRef) -> Result<ArrayRef> {
        let times = read_timestamps(texts, &self.to)?;
        if !self.is_try
            && let Some(row) = first_lost(texts, &times)
        {
            let message = format!("cannot read '{}' as {}", array_value_to_string(texts, row)?, times.data_type());
            return Err(Error::data(message).with_hint(TIMESTAMP_HINT).into());
        }
        Ok(times)
    }
}

impl ScalarUDFImpl for Reader {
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
        self.read(&call.args[0].to_array(1)?).map(ColumnarValue::Array)
    }
}
