//! Faster ways to evaluate some of DataFusion's expressions, for the usual case of one column and constants.
//!
//! A shortcut gives exactly what the expression would, and leaves to it any batch that it has no good way for.

mod divisor;
mod memo;
mod repeats;
#[cfg(test)]
mod tests;
mod text;
mod time;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::{datetime, regex, string, unicode};
use datafusion::functions_nested::extract::array_element_udf;
use datafusion::logical_expr::{ColumnarValue, Operator, ScalarUDF};
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, LikeExpr, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

type Expression = Arc<dyn PhysicalExpr>;

/// Evaluates the expression itself on some values of its operand.
type Plain<'a> = &'a dyn Fn(ArrayRef) -> Result<ArrayRef>;

/// The expression's values for those of its operand, or `None` to leave them to the expression.
type Kernel = Arc<dyn Fn(&ArrayRef, Plain<'_>) -> Result<Option<ArrayRef>> + Send + Sync>;

/// `expression`, with a shortcut in place of each part that has one.
pub fn with_shortcuts(expression: Expression, schema: &Schema) -> Result<Expression> {
    let replaced = expression.transform_down(|part| {
        let Some(text) = only_text(&part, schema) else { return Ok(Transformed::no(part)) };
        let mut shortcut = Shortcut::new(&part, text, repeats::once_a_value(), schema)?;
        shortcut.plain = with_kernels(shortcut.plain, &shortcut.input)?;
        Ok(Transformed::yes(Arc::new(shortcut) as Expression))
    });
    with_kernels(replaced?.data, schema)
}

fn with_kernels(expression: Expression, schema: &Schema) -> Result<Expression> {
    let replaced = expression.transform_down(|part| match choose(&part, schema) {
        Some((operand, kernel)) => Ok(Transformed::yes(Arc::new(Shortcut::new(&part, operand, kernel, schema)?) as _)),
        None => Ok(Transformed::no(part)),
    });
    Ok(replaced?.data)
}

/// The text column of which `expression` is a function, if it calls any and depends on nothing else.
fn only_text(expression: &Expression, schema: &Schema) -> Option<Expression> {
    let (mut text, mut calls) = (None::<Expression>, false);
    let has_more = expression.exists(|part| {
        calls |= part.is::<ScalarFunctionExpr>() || part.is::<LikeExpr>();
        Ok(match part.is::<Column>() {
            true => **text.get_or_insert_with(|| part.clone()) != **part,
            false => part.is_volatile_node() || (part.children().is_empty() && !part.is::<Literal>()),
        })
    });
    text.filter(|text| calls && matches!((has_more, text.data_type(schema)), (Ok(false), Ok(DataType::Utf8View))))
}

/// The one operand of `expression` that is not constant, and its kernel.
fn choose(expression: &Expression, schema: &Schema) -> Option<(Expression, Kernel)> {
    let type_of = |operand: &Expression| operand.data_type(schema).ok();
    let is_text = |operand: &Expression| type_of(operand) == Some(DataType::Utf8View);
    let call = |function: Arc<ScalarUDF>| arguments(expression, function);
    let (operand, kernel) = if let Some(binary) = expression.downcast_ref::<BinaryExpr>() {
        let (operand, divisor) = (binary.left(), integer(binary.right())?);
        let is_division = matches!(binary.op(), Operator::Modulo | Operator::Divide);
        (is_division && type_of(operand)? == DataType::Int64).then_some(())?;
        (operand, divisor::divide(divisor, *binary.op() == Operator::Modulo)?)
    } else if let Some(cast) = expression.downcast_ref::<CastExpr>() {
        (*cast.cast_type() == DataType::Date32).then_some(())?;
        (cast.expr(), time::of_part("day", &type_of(cast.expr())?)?)
    } else if let Some([part, operand]) = call(datetime::date_part()).or_else(|| call(datetime::date_trunc())) {
        (operand, time::of_part(words(part)?, &type_of(operand)?)?)
    } else if let Some([operand, format]) = call(datetime::to_char()) {
        (operand, time::of_format(words(format)?, &type_of(operand)?)?)
    } else if let Some([operand, delimiter, position]) = call(string::split_part()) {
        (is_text(operand).then_some(operand)?, text::split_part(words(delimiter)?, integer(position)?)?)
    } else if let Some([operand, from, to]) = call(string::replace()) {
        (type_of(expression)? == DataType::Utf8).then_some(())?;
        (is_text(operand).then_some(operand)?, text::replace(words(from)?, words(to)?)?)
    } else if let Some([operand]) = call(unicode::character_length()) {
        (type_of(expression)? == DataType::Int32).then_some(())?;
        (operand, text::character_length())
    } else if let Some([list, position]) = call(array_element_udf())
        && let Some([operand, pattern]) = arguments(list, regex::regexp_match())
    {
        (is_text(operand).then_some(operand)?, text::group(words(pattern)?, integer(position)?)?)
    } else {
        return None;
    };
    Some((operand.clone(), kernel))
}

/// Its arguments, if it calls this very function and not one that was registered under its name.
fn arguments(expression: &Expression, function: Arc<ScalarUDF>) -> Option<&[Expression]> {
    let call = expression.downcast_ref::<ScalarFunctionExpr>()?;
    (*call.fun() == *function).then(|| call.args())
}

fn integer(expression: &Expression) -> Option<i64> {
    if let ScalarValue::Int64(value) = expression.downcast_ref::<Literal>()?.value() { *value } else { None }
}

fn words(expression: &Expression) -> Option<&str> {
    expression.downcast_ref::<Literal>()?.value().try_as_str()?
}

#[derive(Clone)]
struct Shortcut {
    operand: Expression,
    kernel: Kernel,
    /// The expression that it stands for, over a batch of the operand alone.
    plain: Expression,
    input: SchemaRef,
    field: FieldRef,
}

impl Shortcut {
    fn new(expression: &Expression, operand: Expression, kernel: Kernel, schema: &Schema) -> Result<Self> {
        let is_operand = |part: &Expression| Arc::ptr_eq(part, &operand) || (part.is::<Column>() && **part == *operand);
        let alone = expression.clone().transform_down(|part| match is_operand(&part) {
            true => Ok(Transformed::yes(Arc::new(Column::new("operand", 0)) as Expression)),
            false => Ok(Transformed::no(part)),
        });
        let input = Arc::new(Schema::new(vec![Field::new("operand", operand.data_type(schema)?, true)]));
        Ok(Self { plain: alone?.data, input, field: expression.return_field(schema)?, operand, kernel })
    }
}

impl PhysicalExpr for Shortcut {
    fn return_field(&self, _: &Schema) -> Result<FieldRef> {
        Ok(self.field.clone())
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let plain = |values: ArrayRef| {
            let field = self.input.field(0).clone().with_data_type(values.data_type().clone());
            let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![values])?;
            self.plain.evaluate(&batch)?.into_array(batch.num_rows())
        };
        let values = self.operand.evaluate(batch)?.into_array(batch.num_rows())?;
        let is_as_planned = values.data_type() == self.input.field(0).data_type();
        let result = if is_as_planned { (self.kernel)(&values, &plain)? } else { None };
        result.map_or_else(|| plain(values), Ok).map(ColumnarValue::Array)
    }

    fn children(&self) -> Vec<&Expression> {
        vec![&self.operand]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expression>) -> Result<Expression> {
        Ok(Arc::new(Self { operand: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Shortcut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shortcut for {} of {}", self.plain, self.operand)
    }
}

impl fmt::Debug for Shortcut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Shortcut {
    fn eq(&self, other: &Self) -> bool {
        [&self.plain, &self.operand] == [&other.plain, &other.operand]
    }
}

impl Eq for Shortcut {}

impl Hash for Shortcut {
    fn hash<H: Hasher>(&self, state: &mut H) {
        [&self.plain, &self.operand].hash(state);
    }
}
