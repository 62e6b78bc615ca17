//! Values as JSON, the same from `to_json`, in sinks, over HTTP and for PostgreSQL.

use std::sync::Arc;

use arrow::array::{Array, AsArray, StringViewArray, StringViewBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

/// For Arrow's encoders. `timestamps` is a pattern, for another form than ISO 8601.
pub fn options(timestamps: Option<String>) -> EncoderOptions {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(AsText(timestamps)))
}

/// Each value's JSON.
pub fn texts(values: &dyn Array) -> Result<StringViewArray, ArrowError> {
    let field = Arc::new(Field::new("", values.data_type().clone(), true));
    let options = options(None);
    let mut encoder = make_encoder(&field, values, &options)?;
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

/// Writes values as plain text.
pub fn formatter<'a>(column: &'a dyn Array, timestamps: Option<&'a str>) -> Result<ArrayFormatter<'a>, ArrowError> {
    let options = FormatOptions::new().with_display_error(false).with_null("NULL");
    ArrayFormatter::try_new(column, &options.with_timestamp_format(timestamps).with_timestamp_tz_format(timestamps))
}

/// Writes as text what Arrow would write as null or unescaped, or not at all. Holds the pattern for timestamps.
#[derive(Debug)]
struct AsText(Option<String>);

/// Each row's JSON.
struct Encoded(Vec<String>);

impl Encoder for Encoded {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0[row].as_bytes());
    }
}

impl EncoderFactory for AsText {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        column: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let mut numbers = None;
        match column.data_type() {
            kind if kind.is_floating() => {
                let values = cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone();
                if numbers.insert(values).iter().all(|value| value.is_finite()) {
                    return Ok(None);
                }
            }
            DataType::Timestamp(..) if self.0.is_some() => {}
            DataType::Map(..) if !column.as_map().key_type().is_string() => {}
            DataType::Union(..) => {}
            _ => return Ok(None),
        }
        let formatter = formatter(column, self.0.as_deref())?;
        let encode = |row: usize| match numbers.as_ref().map(|numbers| numbers[row]) {
            Some(number) if number.is_finite() => formatter.value(row).try_to_string(),
            Some(number) => Ok(format!("\"{number}\"").replace("inf", "Infinity")),
            None => Ok(serde_json::Value::from(formatter.value(row).try_to_string()?).to_string()),
        };
        let encoded = Encoded((0..column.len()).map(encode).collect::<Result<_, _>>()?);
        Ok(Some(NullableEncoder::new(Box::new(encoded), column.logical_nulls())))
    }
}
