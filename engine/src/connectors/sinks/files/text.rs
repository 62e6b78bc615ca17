//! Rows as lines of CSV or JSON.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use arrow::error::ArrowError;
use arrow::json::writer::make_encoder;
use chrono::format::StrftimeItems;
use tailrace_udfs::json::{self, formatter};

use crate::connectors::Options;
use crate::error::{Error, Result};

fn timestamp_format(options: &Options) -> Result<Option<String>> {
    let valid = |text: &str| StrftimeItems::new(text).parse().is_ok().then(|| text.to_string());
    options.parsed("timestamp_format", "a pattern such as '%Y-%m-%d %H:%M:%S'", valid)
}

/// Unlike Arrow's writer, this quotes a text that would otherwise read as NULL, and writes lists and structs, as JSON.
#[derive(Debug)]
pub struct Csv {
    pub header: Vec<u8>,
    delimiter: u8,
    null: String,
    timestamps: Option<String>,
}

impl Csv {
    pub fn new(options: &Options, schema: &Schema, usual_delimiter: u8) -> Result<Self> {
        let delimiter =
            options.parsed("delimiter", "one character, such as ';' or '\\t'", |text| match text.as_bytes() {
                b"\\t" | b"tab" => Some(b'\t'),
                [byte] if !b"\"\r\n".contains(byte) => Some(*byte),
                _ => None,
            })?;
        let mut csv = Self {
            header: Vec::new(),
            delimiter: delimiter.unwrap_or(usual_delimiter),
            null: String::new(),
            timestamps: timestamp_format(options)?,
        };
        let plain = |text: &str| (!csv.needs_quotes(text.as_bytes())).then(|| text.to_string());
        csv.null =
            options.parsed("null", "a text without quotes, line breaks or the delimiter", plain)?.unwrap_or_default();
        if options.boolean("header")?.unwrap_or(true) {
            let mut header = Vec::new();
            for (index, field) in schema.fields().iter().enumerate() {
                header.extend((index > 0).then_some(csv.delimiter));
                csv.write_field(field.name().as_bytes(), &mut header);
            }
            header.push(b'\n');
            csv.header = header;
        }
        Ok(csv)
    }

    fn needs_quotes(&self, value: &[u8]) -> bool {
        value.iter().any(|&byte| byte == self.delimiter || matches!(byte, b'"' | b'\n' | b'\r'))
    }

    fn write_field(&self, value: &[u8], out: &mut Vec<u8>) {
        let reads_as_null = matches!(value, b"" | b"NULL" | b"\\N") || value == self.null.as_bytes();
        if !reads_as_null && !self.needs_quotes(value) {
            return out.extend_from_slice(value);
        }
        out.push(b'"');
        for part in value.split_inclusive(|&byte| byte == b'"') {
            out.extend_from_slice(part);
            out.extend(part.ends_with(b"\"").then_some(b'"'));
        }
        out.push(b'"');
    }

    pub fn write(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let options = json::options(self.timestamps.clone());
        let mut columns = Vec::new();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let nested = field.data_type().is_nested().then(|| make_encoder(field, column, &options)).transpose()?;
            columns.push((column.logical_nulls(), nested, formatter(column, self.timestamps.as_deref())?));
        }
        let (mut text, mut bytes) = (String::new(), Vec::new());
        for row in 0..batch.num_rows() {
            for (index, (nulls, nested, formatter)) in columns.iter_mut().enumerate() {
                out.extend((index > 0).then_some(self.delimiter));
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    out.extend_from_slice(self.null.as_bytes());
                } else if let Some(nested) = nested {
                    bytes.clear();
                    nested.encode(row, &mut bytes);
                    self.write_field(&bytes, out);
                } else {
                    text.clear();
                    formatter.value(row).write(&mut text).map_err(|error| unwritable(batch, index, error))?;
                    self.write_field(text.as_bytes(), out);
                }
            }
            out.push(b'\n');
        }
        Ok(())
    }
}

fn unwritable(batch: &RecordBatch, column: usize, cause: ArrowError) -> Error {
    Error::data(format!("cannot write a value of {}: {cause}", batch.schema_ref().field(column).name()))
}

#[derive(Debug)]
pub struct Json {
    /// What comes before each column's value: `"name":` or `,"name":`.
    keys: Vec<String>,
    timestamps: Option<String>,
}

impl Json {
    pub fn new(options: &Options, schema: &Schema) -> Result<Self> {
        let key = |(index, field): (usize, &FieldRef)| {
            format!("{}{}:", if index == 0 { "" } else { "," }, serde_json::Value::from(field.name().as_str()))
        };
        Ok(Self { keys: schema.fields().iter().enumerate().map(key).collect(), timestamps: timestamp_format(options)? })
    }

    pub fn write(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let (options, mut columns) = (json::options(self.timestamps.clone()), Vec::new());
        for (index, (field, column)) in batch.schema_ref().fields().iter().zip(batch.columns()).enumerate() {
            let encoder = make_encoder(field, column, &options).map_err(|error| unwritable(batch, index, error))?;
            columns.push((&self.keys[index], column.logical_nulls(), encoder));
        }
        for row in 0..batch.num_rows() {
            out.push(b'{');
            for (key, nulls, encoder) in &mut columns {
                out.extend_from_slice(key.as_bytes());
                match nulls {
                    Some(nulls) if nulls.is_null(row) => out.extend_from_slice(b"null"),
                    _ => encoder.encode(row, out),
                }
            }
            out.extend_from_slice(b"}\n");
        }
        Ok(())
    }
}
