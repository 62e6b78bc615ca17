//! One JSON object a line, on Arrow's encoders.

use std::sync::Arc;

use tailrace::arrow::array::{Array, AsArray, RecordBatch};
use tailrace::arrow::compute::cast;
use tailrace::arrow::datatypes::{DataType, FieldRef, Float64Type, Schema};
use tailrace::arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use tailrace::arrow::util::display::{ArrayFormatter, FormatOptions};

use super::timestamp::Timestamps;
use super::{Printer, Result};
use crate::text::is_unsafe;

pub struct Json {
    /// What comes before each column's value: `"name":` or `,"name":`.
    keys: Vec<Vec<u8>>,
    options: EncoderOptions,
    is_terminal: bool,
}

impl Json {
    pub fn new(schema: &Schema, is_terminal: bool) -> Self {
        let mut taken = std::collections::HashSet::new();
        let keys = schema.fields().iter().enumerate().map(|(index, field)| {
            // A reader would keep only one of two columns of the same name.
            let numbered = (1..).map(|number| format!("{}_{number}", field.name()));
            let mut names =
                [field.name().clone()].into_iter().chain(numbered.filter(|name| schema.index_of(name).is_err()));
            let mut key = if index == 0 { Vec::new() } else { vec![b','] };
            string(&names.find(|name| taken.insert(name.clone())).unwrap_or_default(), &mut key);
            key.push(b':');
            key
        });
        let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Factory));
        Self { keys: keys.collect(), options, is_terminal }
    }
}

impl Printer for Json {
    fn push(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        let mut columns = Vec::new();
        for ((field, column), key) in batch.schema_ref().fields().iter().zip(batch.columns()).zip(&self.keys) {
            columns.push((key, column.logical_nulls(), make_encoder(field, column, &self.options)?));
        }
        for row in 0..batch.num_rows() {
            out.push(b'{');
            for (key, nulls, encoder) in &mut columns {
                out.extend_from_slice(key);
                match nulls {
                    Some(nulls) if nulls.is_null(row) => out.extend_from_slice(b"null"),
                    _ => encoder.encode(row, out),
                }
            }
            out.extend_from_slice(b"}\n");
        }
        if self.is_terminal {
            // JSON itself lets DEL, the C1 controls and direction marks through.
            for c in String::from_utf8_lossy(&out.split_off(start)).chars() {
                let shown = if c != '\n' && is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
                out.extend_from_slice(shown.as_bytes());
            }
        }
        Ok(())
    }
}

fn string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}

struct Encode<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for Encode<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        self.0(row, out);
    }
}

/// Encoders for what Arrow's own would write slowly, as null, or not at all.
#[derive(Debug)]
struct Factory;

impl EncoderFactory for Factory {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        column: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>> {
        let encoder: Box<dyn Encoder> = match column.data_type() {
            _ if let Some(mut timestamps) = Timestamps::new(column) => {
                Box::new(Encode(move |row, out: &mut Vec<u8>| {
                    out.push(b'"');
                    timestamps.write(row, out);
                    out.push(b'"');
                }))
            }
            kind if kind.is_floating() => {
                let values = cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone();
                if values.iter().all(|value| value.is_finite()) {
                    return Ok(None);
                }
                let finite = ArrayFormatter::try_new(column, &FormatOptions::new())?;
                Box::new(Encode(move |row: usize, out: &mut Vec<u8>| match values[row] {
                    value if value.is_finite() => out.extend_from_slice(finite.value(row).to_string().as_bytes()),
                    value if value.is_nan() => string("NaN", out),
                    value => string(if value > 0.0 { "Infinity" } else { "-Infinity" }, out),
                }))
            }
            DataType::Map(..) if column.as_map().key_type().is_string() => return Ok(None),
            DataType::Map(..) | DataType::Union(..) => {
                let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))?;
                Box::new(Encode(move |row, out: &mut Vec<u8>| string(&formatter.value(row).to_string(), out)))
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, column.logical_nulls())))
    }
}
