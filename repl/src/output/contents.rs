//! The rows that a result holds now, in order, as its changes are applied.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use tailrace::arrow::array::{ArrayRef, AsArray, RecordBatch};
use tailrace::arrow::compute::{SortOptions, cast};
use tailrace::arrow::datatypes::{DataType, FieldRef};
use tailrace::arrow::row::{OwnedRow, RowConverter, SortField};

use super::{Result, Shape};

/// The most distinct rows remembered. Past it, rows are counted but cannot be shown.
const CAPACITY: usize = 100_000;

/// A column to sort by, counted without `_op`.
#[derive(Debug, Clone, Copy)]
pub struct SortKey {
    pub column: usize,
    pub options: SortOptions,
}

/// Which end of the order is remembered when there are too many rows.
#[derive(Clone, Copy)]
pub enum Keep {
    First,
    Last,
}

pub struct Contents {
    pub fields: Vec<FieldRef>,
    is_changes: bool,
    order: Vec<SortKey>,
    keep: Keep,
    /// Encodes the sort keys, then every column.
    converter: RowConverter,
    copies: BTreeMap<OwnedRow, usize>,
    /// How many rows the result has, remembered or not.
    pub total: u64,
}

impl Contents {
    pub fn new(shape: &Shape, order: Vec<SortKey>, keep: Keep) -> Result<Self> {
        let fields = shape.schema.fields()[usize::from(shape.is_changes)..].to_vec();
        let keys =
            order.iter().map(|key| SortField::new_with_options(fields[key.column].data_type().clone(), key.options));
        let converter = RowConverter::new(
            keys.chain(fields.iter().map(|field| SortField::new(field.data_type().clone()))).collect(),
        )?;
        Ok(Self { fields, is_changes: shape.is_changes, order, keep, converter, copies: BTreeMap::new(), total: 0 })
    }

    pub fn apply(&mut self, batch: &RecordBatch) -> Result<()> {
        let ops = self.is_changes.then(|| cast(batch.column(0), &DataType::Utf8)).transpose()?;
        let values = &batch.columns()[usize::from(self.is_changes)..];
        let columns: Vec<_> = self.order.iter().map(|key| &values[key.column]).chain(values).cloned().collect();
        for (index, row) in self.converter.convert_columns(&columns)?.iter().enumerate() {
            let row = row.owned();
            if ops.as_ref().is_some_and(|ops| ops.as_string::<i32>().value(index) == "-") {
                self.total = self.total.saturating_sub(1);
                if let Some(copies @ 2..) = self.copies.remove(&row) {
                    self.copies.insert(row, copies - 1);
                }
                continue;
            }
            self.total += 1;
            *self.copies.entry(row).or_default() += 1;
            if self.copies.len() > CAPACITY {
                match self.keep {
                    Keep::First => self.copies.pop_last(),
                    Keep::Last => self.copies.pop_first(),
                };
            }
        }
        Ok(())
    }

    /// The first `count` rows remembered, as columns.
    pub fn first(&self, count: usize) -> Result<Vec<ArrayRef>> {
        self.columns(self.rows().take(count))
    }

    /// The last `count` rows remembered, as columns.
    pub fn last(&self, count: usize) -> Result<Vec<ArrayRef>> {
        self.columns(self.rows().rev().take(count).collect::<Vec<_>>().into_iter().rev())
    }

    /// Whether every row of the result is remembered.
    pub fn is_whole(&self) -> bool {
        self.copies.values().sum::<usize>() as u64 == self.total
    }

    fn rows(&self) -> impl DoubleEndedIterator<Item = &OwnedRow> {
        self.copies.iter().flat_map(|(row, &copies)| repeat_n(row, copies))
    }

    fn columns<'a>(&self, rows: impl Iterator<Item = &'a OwnedRow>) -> Result<Vec<ArrayRef>> {
        Ok(self.converter.convert_rows(rows.map(OwnedRow::row))?.split_off(self.order.len()))
    }
}
