//! CSV with a header. NULL is an empty field, and an empty string is `""`.

use tailrace::arrow::array::RecordBatch;
use tailrace::arrow::datatypes::SchemaRef;
use tailrace::arrow::util::display::{ArrayFormatter, FormatOptions};

use super::timestamp::Timestamps;
use super::{Printer, Result};
use crate::text;

pub struct Csv {
    /// The schema, until the header is written.
    header: Option<SchemaRef>,
    is_terminal: bool,
    escape_formulas: bool,
}

impl Csv {
    pub fn new(schema: &SchemaRef, is_terminal: bool, escape_formulas: bool) -> Self {
        Self { header: Some(schema.clone()), is_terminal, escape_formulas }
    }

    fn write_header(&mut self, out: &mut Vec<u8>) {
        let Some(schema) = self.header.take() else { return };
        for (index, field) in schema.fields().iter().enumerate() {
            out.extend((index > 0).then_some(b','));
            self.write_text(field.name(), out);
        }
        out.push(b'\n');
    }

    fn write_text(&self, value: &str, out: &mut Vec<u8>) {
        let value = if self.is_terminal { text::safe(value) } else { value.into() };
        let is_formula = self.escape_formulas
            && (value.starts_with(['\t', '\r', '\n']) || value.trim_start().starts_with(['=', '+', '-', '@']));
        if !is_formula && !value.is_empty() && !value.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r')) {
            return out.extend_from_slice(value.as_bytes());
        }
        out.extend_from_slice(if is_formula { b"\"'" } else { b"\"" });
        out.extend_from_slice(value.replace('"', "\"\"").as_bytes());
        out.push(b'"');
    }
}

impl Printer for Csv {
    fn push(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        self.write_header(out);
        let options = FormatOptions::new().with_null("NULL");
        let mut columns = Vec::new();
        for column in batch.columns() {
            let formatter = ArrayFormatter::try_new(column, &options)?;
            columns.push((column.logical_nulls(), Timestamps::new(column), column.data_type().is_numeric(), formatter));
        }
        let mut value = String::new();
        for row in 0..batch.num_rows() {
            for (index, (nulls, timestamps, is_number, formatter)) in columns.iter_mut().enumerate() {
                out.extend((index > 0).then_some(b','));
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    continue;
                }
                if let Some(timestamps) = timestamps {
                    timestamps.write(row, out);
                    continue;
                }
                value.clear();
                formatter.value(row).write(&mut value)?;
                if *is_number { out.extend_from_slice(value.as_bytes()) } else { self.write_text(&value, out) }
            }
            out.push(b'\n');
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Result<()> {
        self.write_header(out);
        Ok(())
    }
}
