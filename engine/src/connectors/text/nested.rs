//! JSON objects and arrays as struct and list columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, NullBufferBuilder, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{FieldRef, Fields};

use super::cells::{Cell, Flaw, Kind, trim};
use super::convert::Converter;
use super::json::{self, Fault, Keys};
use super::{Problem, Settings, shown};

/// Copies the JSON in each cell to one buffer, in which `read` is given its row and start and returns its end.
fn unpack(
    block: &[u8],
    settings: &Settings,
    cells: &[Cell],
    flaws: &mut Vec<Flaw>,
    mut read: impl FnMut(&[u8], usize, usize) -> Result<usize, Fault>,
) -> (Vec<u8>, Option<NullBuffer>) {
    let (mut inner, mut nulls) = (vec![], NullBufferBuilder::new(cells.len()));
    for (row, cell) in cells.iter().enumerate() {
        let value = cell.value(block);
        let (value, start) = (trim(&value), inner.len());
        if cell.kind == Kind::Missing || settings.is_null(value) {
            nulls.append_null();
            continue;
        }
        inner.extend(value);
        let problem = match read(&inner, row, start) {
            Ok(end) => (end < inner.len()).then(|| Problem::new(format!("{} is not one JSON value", shown(value)))),
            Err(fault) => Some(fault.problem(&inner)),
        };
        nulls.append(problem.is_none());
        flaws.extend(problem.map(|problem| Flaw { row, problem: problem.hint("declare the column as TEXT") }));
    }
    (inner, nulls.finish())
}

pub fn structs(outer: &Converter, cells: &[Cell], fields: &Fields, flaws: &mut Vec<Flaw>) -> ArrayRef {
    let mut keys = Keys::known(fields.iter().map(|field| field.name()));
    let mut columns = vec![vec![]; fields.len()];
    let read = |bytes: &[u8], row, at| keys.read(bytes, at, row, &mut columns);
    let (block, nulls) = unpack(outer.block, outer.settings, cells, flaws, read);
    let inner = Converter { block: &block, valid: str::from_utf8(&block).unwrap_or_default(), ..*outer };
    let child = |(field, mut column): (&FieldRef, Vec<Cell>)| {
        column.resize(cells.len(), Cell::default());
        let known = flaws.len();
        let child = inner.column(&column, field.data_type(), flaws);
        flaws[known..].iter_mut().for_each(|flaw| flaw.problem.reason.insert_str(0, &format!("in {}, ", field.name())));
        child
    };
    let children = fields.iter().zip(columns).map(child).collect();
    let array = StructArray::try_new_with_length(fields.clone(), children, nulls, cells.len());
    Arc::new(array.expect("the children are nullable and of the fields' types"))
}

pub fn lists(outer: &Converter, cells: &[Cell], item: &FieldRef, flaws: &mut Vec<Flaw>) -> ArrayRef {
    let (mut items, mut lengths) = (vec![], vec![0; cells.len()]);
    let read = |bytes: &[u8], row: usize, at| {
        json::items(bytes, at, 1, |cell| {
            items.push(cell);
            lengths[row] += 1;
        })
    };
    let (block, nulls) = unpack(outer.block, outer.settings, cells, flaws, read);
    let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
    let known = flaws.len();
    let values = Converter { block: &block, valid: str::from_utf8(&block).unwrap_or_default(), ..*outer }.column(
        &items,
        item.data_type(),
        flaws,
    );
    for flaw in &mut flaws[known..] {
        flaw.row = offsets.partition_point(|&offset| offset as usize <= flaw.row) - 1;
    }
    Arc::new(ListArray::new(item.clone(), offsets, values, nulls))
}
