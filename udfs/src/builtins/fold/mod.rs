//! `fold`: a running value defined by a SQL expression.

mod program;
mod rounds;
mod stepping;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;

use self::program::Program;
use self::rounds::Folding;
use self::stepping::Stepping;
use super::number::scale;
use crate::slots::Slots;
use crate::{Arguments, Binding, CallOperator, CallSignature};

pub struct Fold;

impl CallOperator for Fold {
    fn signature(&self) -> CallSignature {
        let description = "A running value of your own. acc starts as initial, and for each row becomes the expression \
                           over acc and the row's columns. Its type widens to hold both.";
        CallSignature::new("fold", description).per_row("initial").lambda("expression").columns(["fold"])
    }

    fn bind(&self, arguments: &Arguments<'_>) -> Result<Binding> {
        let mut acc = arguments.data_type("initial")?;
        for _ in 0..8 {
            let (body, types) = arguments.lambda("expression", &acc)?;
            let fields = types.into_iter().enumerate().map(|(index, of)| Field::new(format!("c{index}"), of, true));
            let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
            let result = body.data_type(&schema)?;
            let Some(wider) = widen(&acc, &result) else {
                return plan_err!("fold starts with {acc} but its expression gives {result}; CAST one to the other");
            };
            if wider == acc {
                let converter = Arc::new(RowConverter::new(vec![SortField::new(acc.clone())])?);
                let folding = Folding { body, schema, converter, acc: acc.clone() };
                let binding = match Program::compile(&folding.body, &folding.schema) {
                    Some(program) => {
                        let stepping = Stepping { program, folding };
                        Binding::new(move |_| Slots::new(stepping.clone()))
                    }
                    None => Binding::new(move |_| Slots::new(folding.clone())),
                };
                return Ok(binding
                    .arguments([acc.clone()])
                    .columns([acc.clone()])
                    .state([("acc", acc), ("started", DataType::Boolean)]));
            }
            acc = wider;
        }
        plan_err!("the type of fold's expression grows with every row; CAST it, and the initial value, to one type")
    }
}

/// A type that holds both. Arithmetic adds digits to a decimal at every row, so a decimal takes the most at once, and
/// a product keeps the scale that it then has.
fn widen(acc: &DataType, result: &DataType) -> Option<DataType> {
    let result = if let DataType::Dictionary(_, values) = result { values } else { result };
    if acc == result || (matches!(acc, DataType::Decimal128(38, _)) && result.is_decimal() && scale(acc) > 0) {
        return Some(acc.clone());
    }
    Some(match type_union_coercion(acc, result)? {
        _ if acc.is_numeric() && result.is_floating() && !acc.is_floating() => DataType::Float64,
        DataType::Decimal128(_, scale) => DataType::Decimal128(38, scale),
        other => other,
    })
}
