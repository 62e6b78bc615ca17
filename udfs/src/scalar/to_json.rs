//! `to_json(x)`: any value as JSON text.

use std::sync::Arc;

use arrow::array::{Array, StringViewArray, StringViewBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use arrow::json::writer::{EncoderOptions, make_encoder};
use datafusion::common::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ToJson(Signature);

impl Default for ToJson {
    fn default() -> Self {
        Self(Signature::any(1, Volatility::Immutable))
    }
}

impl ScalarUDFImpl for ToJson {
    fn name(&self) -> &str {
        "to_json"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        let texts = json_texts(&values, &EncoderOptions::default().with_explicit_nulls(true))?;
        Ok(ColumnarValue::Array(cast(&texts, &DataType::Utf8)?))
    }
}

/// Each value's JSON.
pub fn json_texts(values: &dyn Array, options: &EncoderOptions) -> Result<StringViewArray> {
    let field = Arc::new(Field::new("", values.data_type().clone(), true));
    let mut encoder = make_encoder(&field, values, options)?;
    let (mut texts, mut text, nulls) = (StringViewBuilder::new(), vec![], values.logical_nulls());
    for row in 0..values.len() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            texts.append_null();
        } else {
            text.clear();
            encoder.encode(row, &mut text);
            texts.append_value(String::from_utf8_lossy(&text));
        }
    }
    Ok(texts.finish())
}
