//! The functions behind `?` and `@>` on JSON text, with the meaning that they have on PostgreSQL's `jsonb`.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};
use datafusion_functions_json::udfs::json_contains_udf;
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Predicate {
    /// `json ? key`
    HasKey,
    /// `json @> part`
    Includes,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct JsonPredicate {
    predicate: Predicate,
    signature: Signature,
}

impl JsonPredicate {
    pub fn new(predicate: Predicate) -> Self {
        Self { predicate, signature: Signature::exact(vec![DataType::Utf8View; 2], Volatility::Immutable) }
    }
}

impl ScalarUDFImpl for JsonPredicate {
    fn name(&self) -> &str {
        match self.predicate {
            Predicate::HasKey => "json_has_key",
            Predicate::Includes => "json_includes",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = call.number_rows;
        let (left, right) = (call.args[0].to_array(rows)?, call.args[1].to_array(rows)?);
        let pairs = left.as_string_view().iter().zip(right.as_string_view()).map(|(left, right)| left.zip(right));
        let results: BooleanArray = match self.predicate {
            Predicate::HasKey => {
                let in_objects = json_contains_udf().inner().invoke_with_args(call)?.into_array(rows)?;
                let pairs = pairs.zip(in_objects.as_boolean().values());
                pairs.map(|(pair, in_object)| pair.map(|(json, key)| in_object || has_string(json, key))).collect()
            }
            Predicate::Includes => {
                let (whole, part) = (constant(&call.args[0])?, constant(&call.args[1])?);
                let test = |(left, right)| {
                    let (own_whole, own_part) = (parse_unless(&whole, left), parse_unless(&part, right));
                    Some(includes_at_top(whole.as_ref().or(own_whole.as_ref())?, part.as_ref().or(own_part.as_ref())?))
                };
                pairs.map(|pair| pair.and_then(test)).collect()
            }
        };
        Ok(ColumnarValue::Array(Arc::new(results)))
    }
}

/// A constant side, parsed once. Broken JSON in the query is an error; in a row it gives NULL, as with `->`.
fn constant(side: &ColumnarValue) -> Result<Option<Value>> {
    let ColumnarValue::Scalar(value) = side else { return Ok(None) };
    let parse =
        |text| serde_json::from_str(text).map_err(|error| exec_datafusion_err!("'{text}' is not JSON: {error}"));
    value.try_as_str().flatten().map(parse).transpose()
}

fn parse_unless(constant: &Option<Value>, text: &str) -> Option<Value> {
    if constant.is_some() { None } else { serde_json::from_str(text).ok() }
}

/// Whether `json` is the string `key`, or an array with that string in it.
fn has_string(json: &str, key: &str) -> bool {
    json.trim_start().starts_with(['[', '"'])
        && serde_json::from_str(json).is_ok_and(|json| includes_at_top(&json, &key.into()))
}

/// Only at the top may an array include a bare scalar.
fn includes_at_top(whole: &Value, part: &Value) -> bool {
    match whole {
        Value::Array(items) if !part.is_array() && !part.is_object() => items.iter().any(|item| includes(item, part)),
        _ => includes(whole, part),
    }
}

fn includes(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(key, part)| whole.get(key).is_some_and(|whole| includes(whole, part)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            part.iter().all(|part| whole.iter().any(|item| includes(item, part)))
        }
        (Value::Number(whole), Value::Number(part)) if whole.is_f64() || part.is_f64() => {
            whole.as_f64() == part.as_f64()
        }
        _ => whole == part,
    }
}
