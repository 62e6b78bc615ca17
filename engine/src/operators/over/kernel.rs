//! What computes one window function, a run of one partition's rows at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};

use super::frame::{Part, Span};
use crate::error::Result;
use crate::operators::kept::{restored_integers, saved_integers};
use crate::state::{Cell, Restored, RowStore, entry};

/// Consecutive rows of a partition, which follow those of its last run.
pub struct Run<'a> {
    pub part: Part<'a>,
    /// The position of the first.
    pub first: i64,
    /// Each row's frame.
    pub spans: &'a [Span],
    /// Where the frame of the row before them ended.
    pub reached: i64,
}

/// A function's state is by key. Where its frames start unbounded, that state is saved. Otherwise it only speeds
/// things up, and is made again from the kept rows.
pub trait Kernel: Send {
    /// Notes a value for each row.
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()>;

    /// The values noted since the last call. The rows of their frames are still in `store`.
    fn finish(&mut self, store: &RowStore) -> Result<ArrayRef>;

    /// Asks for the state of `key` to be brought into the cache.
    fn prefetch(&self, _key: u32) {}

    /// Likewise for what it keeps by row.
    fn prefetch_rows(&self, _slots: &[u32]) {}

    /// Begins a new partition under `key`.
    fn reset(&mut self, _key: u32) {}

    /// Learns that the rows before `position` are about to go.
    fn forget(&mut self, _part: &Part<'_>, _position: i64) -> Result<()> {
        Ok(())
    }

    fn save(&mut self, _keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        Ok(Vec::new())
    }

    /// Takes the columns that it saved off the front of `rows`.
    fn restore(&mut self, _keys: &[u32], _rows: &mut Restored) -> Result<()> {
        Ok(())
    }

    fn bytes(&self) -> usize {
        0
    }
}

/// An aggregate's argument and `FILTER`, as columns of the store.
#[derive(Debug, Clone, Copy)]
pub struct Argument {
    /// `None` for `count(*)`.
    pub column: Option<usize>,
    pub filter: Option<usize>,
}

impl Argument {
    #[inline]
    pub fn passes(&self, store: &RowStore, slot: u32) -> bool {
        self.filter.is_none_or(|filter| store.columns[filter].get(slot) == Cell::Word(1))
    }

    /// NULL where the filter leaves the row out.
    #[inline]
    pub fn get<'a>(&self, store: &'a RowStore, slot: u32) -> Cell<'a> {
        match self.column {
            _ if !self.passes(store, slot) => Cell::Null,
            Some(column) => store.columns[column].get(slot),
            None => Cell::Word(1),
        }
    }
}

/// `row_number` and `rank`, which are where the frame of the row or of its peers starts, and `dense_rank`.
#[derive(Default)]
pub struct Numbering {
    /// For `dense_rank`, by key.
    groups: Option<Vec<i64>>,
    values: Vec<u64>,
}

impl Numbering {
    pub fn new(dense: bool) -> Self {
        Self { groups: dense.then(Vec::new), values: Vec::new() }
    }
}

impl Kernel for Numbering {
    fn evaluate(&mut self, run: &Run<'_>) -> Result<()> {
        let Some(groups) = self.groups.as_mut().map(|groups| entry(groups, run.part.key)) else {
            self.values.extend(run.spans.iter().map(|span| span.from as u64 + 1));
            return Ok(());
        };
        for (span, position) in run.spans.iter().zip(run.first..) {
            *groups += i64::from(span.from == position);
            self.values.push(*groups as u64);
        }
        Ok(())
    }

    fn finish(&mut self, _: &RowStore) -> Result<ArrayRef> {
        Ok(Arc::new(UInt64Array::from(std::mem::take(&mut self.values))))
    }

    fn reset(&mut self, key: u32) {
        self.groups.iter_mut().for_each(|groups| *entry(groups, key) = 0);
    }

    fn save(&mut self, keys: &[u32]) -> Result<Vec<(String, ArrayRef)>> {
        Ok(self.groups.iter().map(|groups| saved_integers("rank", keys, |key| groups[key])).collect())
    }

    fn restore(&mut self, keys: &[u32], rows: &mut Restored) -> Result<()> {
        if let Some(groups) = &mut self.groups {
            keys.iter().zip(&restored_integers(rows)?).for_each(|(&key, &rank)| *entry(groups, key) = rank);
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.groups.as_ref().map_or(0, |groups| 8 * groups.capacity())
    }
}
