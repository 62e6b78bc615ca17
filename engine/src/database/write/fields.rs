//! Rows that arrive as JSON objects, a field to a column.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringViewArray, UInt64Array};
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::Field;
use arrow::json::ReaderBuilder;
use serde_json::{Map, Value};

use super::exactly;
use crate::database::catalog::Writable;
use crate::delta::batch_of;
use crate::error::{Error, Result};

impl Writable {
    pub fn by_field(&self, rows: &[Map<String, Value>]) -> Result<RecordBatch> {
        let fields = self.layout.stored.fields();
        let mut cells: Vec<Vec<Option<&Value>>> = vec![vec![None; rows.len()]; fields.len()];
        for (row, object) in rows.iter().enumerate() {
            for (place, (name, value)) in object.iter().enumerate() {
                let is_in_place = fields.get(place).is_some_and(|field| field.name() == name);
                cells[if is_in_place { place } else { self.position(name)? }][row] = Some(value);
            }
        }
        let column = |(index, cells): (usize, &Vec<Option<&Value>>)| {
            let given =
                column(&cells.iter().map(|cell| cell.unwrap_or(&Value::Null)).collect::<Vec<_>>(), &fields[index])?;
            if self.defaults[index].is_none() || cells.iter().all(Option::is_some) {
                return Ok(given);
            }
            let is_given: Vec<bool> = cells.iter().map(Option::is_some).collect();
            Ok(zip(&BooleanArray::from(is_given), &given, &self.default_of(index, rows.len())?)?)
        };
        batch_of(&self.layout.stored, cells.iter().enumerate().map(column).collect::<Result<_>>()?, rows.len())
    }
}

fn column(cells: &[&Value], field: &Field) -> Result<ArrayRef> {
    fn all<T, A: FromIterator<Option<T>> + arrow::array::Array + 'static>(
        cells: &[&Value],
        value: fn(&Value) -> Option<T>,
    ) -> Option<ArrayRef> {
        let cell = |cell: &&Value| if cell.is_null() { Some(None) } else { value(cell).map(Some) };
        cells.iter().map(cell).collect::<Option<A>>().map(|column| Arc::new(column) as ArrayRef)
    }
    if cells.iter().all(|cell| cell.is_null()) {
        return Ok(arrow::array::new_null_array(field.data_type(), cells.len()));
    }
    if field.data_type().is_nested() {
        let mut decoder = ReaderBuilder::new_with_field(field.clone()).build_decoder()?;
        let decoded = decoder.serialize(cells).and_then(|()| decoder.flush());
        let decoded = decoded.map_err(|error| Error::from(error).context(format!("column {}", field.name())))?;
        return decoded.map(|rows| rows.column(0).clone()).ok_or_else(|| Error::internal("no rows were decoded"));
    }
    let text = |cell: &Value| Some(cell.as_str().map_or_else(|| cell.to_string(), String::from));
    let typed = all::<_, Int64Array>(cells, Value::as_i64)
        .or_else(|| all::<_, UInt64Array>(cells, Value::as_u64))
        .or_else(|| all::<_, Float64Array>(cells, Value::as_f64))
        .or_else(|| all::<_, BooleanArray>(cells, Value::as_bool))
        .or_else(|| all::<_, StringViewArray>(cells, text));
    exactly(&typed.ok_or_else(|| Error::internal("a value has no text"))?, field)
}
