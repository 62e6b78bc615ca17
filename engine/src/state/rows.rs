//! Whole rows kept by slot, copied out of their batches so that they hold no more memory than they need.

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash, Hasher};

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;

use super::index::Index;
use super::{ABSENT, Cell, Cells, Column, Interned, Slots};
use crate::error::Result;

/// A column to order by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SortKey {
    pub column: usize,
    pub options: SortOptions,
}

impl SortKey {
    /// Ascending, NULLs last.
    pub fn ascending(column: usize) -> Self {
        Self { column, options: SortOptions { descending: false, nulls_first: false } }
    }

    #[inline]
    pub fn compare(&self, left: Cell<'_>, right: Cell<'_>) -> Ordering {
        let (ordering, reversed) = match (left, right) {
            (Cell::Word(left), Cell::Word(right)) => (left.cmp(&right), self.options.descending),
            (Cell::Null, _) | (_, Cell::Null) => (left.cmp(&right), !self.options.nulls_first),
            _ => (left.cmp(&right), self.options.descending),
        };
        if reversed { ordering.reverse() } else { ordering }
    }

    /// A word that never falls along this order. Different values may share one.
    #[inline]
    pub fn lead(&self, cell: Cell<'_>) -> i64 {
        let word = match cell {
            Cell::Null => return if self.options.nulls_first { i64::MIN } else { i64::MAX },
            Cell::Word(word) => word,
            Cell::Wide(wide) => wide.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            Cell::Bytes(bytes) => {
                i64::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))) ^ i64::MIN
            }
        };
        if self.options.descending { !word } else { word }
    }

    pub fn leads(&self, cells: &Cells, rows: usize) -> Vec<i64> {
        match cells.words() {
            Some(words) if cells.nulls.is_none() => words.iter().map(|&word| self.lead(Cell::Word(word))).collect(),
            _ => (0..rows).map(|row| self.lead(cells.get(row))).collect(),
        }
    }
}

#[derive(Debug)]
pub struct RowStore {
    pub columns: Vec<Column>,
    pub slots: Slots,
}

impl RowStore {
    pub fn new<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<Self> {
        Ok(Self { columns: types.into_iter().map(Column::new).collect::<Result<_>>()?, slots: Slots::default() })
    }

    /// Keeps `rows` rows, and gives their slots.
    pub fn insert(&mut self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let slots = self.slots.allocate_many(rows);
        self.columns.iter_mut().zip(columns).try_for_each(|(column, array)| column.write(&slots, array))?;
        Ok(slots)
    }

    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Vec<Cells>> {
        self.columns.iter().zip(columns).map(|(column, array)| column.encode(array)).collect()
    }

    /// Keeps one row of [encoded](Self::encode) columns.
    pub fn insert_row(&mut self, cells: &[Cells], row: usize) -> u32 {
        let slot = self.slots.allocate();
        self.columns.iter_mut().zip(cells).for_each(|(column, cells)| column.put(slot, cells.get(row)));
        slot
    }

    #[inline]
    pub fn remove(&mut self, slot: u32) {
        self.columns.iter_mut().for_each(|column| column.release(slot));
        self.slots.free(slot);
    }

    pub fn remove_all(&mut self, slots: &[u32]) {
        self.columns.iter_mut().for_each(|column| column.release_all(slots));
        self.slots.free_all(slots);
    }

    pub fn clear(&mut self) {
        self.columns.iter_mut().for_each(Column::clear_all);
        self.slots.clear();
    }

    /// The rows in `slots`; [`ABSENT`] gives a row of NULLs.
    pub fn read(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        self.columns.iter().map(|column| column.read(slots)).collect()
    }

    #[inline]
    pub fn compare(&self, left: u32, right: u32, order: &[SortKey]) -> Ordering {
        let by = |key: &SortKey| key.compare(self.columns[key.column].get(left), self.columns[key.column].get(right));
        order.iter().map(by).find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// Compares a kept row with one of encoded columns.
    #[inline]
    pub fn compare_with(&self, slot: u32, cells: &[Cells], row: usize, order: &[SortKey]) -> Ordering {
        let by = |key: &SortKey| key.compare(self.columns[key.column].get(slot), cells[key.column].get(row));
        order.iter().map(by).find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.slots.bytes() + self.columns.iter().map(Column::bytes).sum::<usize>()
    }
}

/// Distinct rows, found by their values: what a withdrawal needs. Callers keep their counts by slot.
#[derive(Debug)]
pub struct RowSet {
    /// Read and save through this, but add and remove through the set.
    pub rows: RowStore,
    index: Index,
    tags: Vec<u32>,
    hasher: foldhash::fast::RandomState,
}

/// Rows whose index entries are fetched together.
const BLOCK: usize = 128;

impl RowSet {
    pub fn new<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<Self> {
        Ok(Self { rows: RowStore::new(types)?, index: Index::default(), tags: Vec::new(), hasher: Default::default() })
    }

    /// The tags of the block of rows that begins at `first`.
    fn tags(&self, cells: &[Cells], first: usize, rows: usize) -> Vec<u32> {
        let tag = |row: usize| {
            let mut hasher = self.hasher.build_hasher();
            cells.iter().for_each(|cells| cells.get(row).hash(&mut hasher));
            let tag = self.index.tag(&[hasher.finish()]);
            self.index.prefetch(tag);
            tag
        };
        (first..rows.min(first + BLOCK)).map(tag).collect()
    }

    #[inline]
    fn probe(&self, cells: &[Cells], row: usize, tag: u32) -> Result<u32, usize> {
        let pairs = || self.rows.columns.iter().zip(cells);
        self.index.probe(tag, |slot| pairs().all(|(column, cells)| column.get(slot) == cells.get(row)))
    }

    /// The slot of each of `rows` rows, adding those that are new.
    pub fn intern(&mut self, columns: &[ArrayRef], rows: usize) -> Result<Interned> {
        let cells = self.rows.encode(columns)?;
        let mut interned = Interned { slots: Vec::with_capacity(rows), fresh_rows: Vec::new() };
        for first in (0..rows).step_by(BLOCK) {
            self.index.reserve(self.rows.len() + BLOCK.min(rows - first));
            for (row, tag) in (first..).zip(self.tags(&cells, first, rows)) {
                interned.slots.push(self.probe(&cells, row, tag).unwrap_or_else(|vacancy| {
                    let slot = self.rows.insert_row(&cells, row);
                    self.tags.resize(self.rows.slots.end(), 0);
                    self.tags[slot as usize] = tag;
                    self.index.fill(vacancy, tag, slot);
                    interned.fresh_rows.push(row as u32);
                    slot
                }));
            }
        }
        Ok(interned)
    }

    /// The slot of each of `rows` rows, or [`ABSENT`].
    pub fn find(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let cells = self.rows.encode(columns)?;
        let tagged = (0..rows).step_by(BLOCK).flat_map(|first| (first..).zip(self.tags(&cells, first, rows)));
        Ok(tagged.map(|(row, tag)| self.probe(&cells, row, tag).unwrap_or(ABSENT)).collect())
    }

    /// Does nothing for a slot that is not in use.
    pub fn remove(&mut self, slot: u32) {
        if self.rows.slots.is_live(slot) {
            self.index.remove(self.tags[slot as usize], slot);
            self.rows.remove(slot);
        }
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        (self.index, self.tags) = Default::default();
    }

    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.index.bytes() + 4 * self.tags.capacity()
    }
}
