//! `min`, `max`, `first_value` and `last_value` over rows that are never withdrawn: one row a group.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::DataType;

use super::fold::{Fold, States, nullable};
use super::{Accumulator, Edit, Named, Rows, Saved};
use crate::error::Result;
use crate::state::{Cell, Codec, Column, SortKey};

/// The least or the greatest of values that compare as 64-bit words.
pub struct WordExtreme<const GREATEST: bool>(pub Codec);

impl<const GREATEST: bool> WordExtreme<GREATEST> {
    #[inline(always)]
    fn offer(best: &mut Option<i64>, word: i64) {
        let old = best.unwrap_or(word);
        *best = Some(if GREATEST { old.max(word) } else { old.min(word) });
    }
}

impl<const GREATEST: bool> Fold for WordExtreme<GREATEST> {
    type State = Option<i64>;

    fn update(&self, states: &mut [Option<i64>], rows: &Rows<'_>) -> Result<()> {
        let cells = self.0.encode(&rows.columns[0])?;
        let words = cells.words().unwrap_or_default();
        rows.each(|row, slot, _| Self::offer(&mut states[slot], words[row]));
        Ok(())
    }

    fn merge(into: &mut Option<i64>, from: &Option<i64>) -> Result<()> {
        from.iter().for_each(|&word| Self::offer(into, word));
        Ok(())
    }

    fn read<'a>(&self, states: impl States<'a, Option<i64>>) -> Result<ArrayRef> {
        self.0.decode_words(nullable(states, |&best| best))
    }

    fn save<'a>(&self, states: impl States<'a, Option<i64>>) -> Result<Named> {
        Ok(vec![("value".to_string(), self.read(states)?)])
    }

    fn restore(&self, saved: &mut Saved<'_>) -> Result<Vec<Option<i64>>> {
        let column = saved.column()?;
        let cells = self.0.encode(column)?;
        Ok((0..column.len()).map(|row| if let Cell::Word(word) = cells.get(row) { Some(word) } else { None }).collect())
    }
}

/// Compares two rows, given the cells of both in a column.
#[inline]
pub fn compare<'a>(order: &[SortKey], cells: impl Fn(usize) -> (Cell<'a>, Cell<'a>)) -> Ordering {
    let by = |key: &SortKey| {
        let (left, right) = cells(key.column);
        key.compare(left, right)
    };
    order.iter().map(by).find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
}

/// Keeps the first row in an order. The result is its first column.
pub struct FirstRow {
    columns: Vec<Column>,
    order: Vec<SortKey>,
    found: Vec<bool>,
}

impl FirstRow {
    pub fn new(types: &[&DataType], order: Vec<SortKey>) -> Result<Self> {
        Ok(Self { columns: types.iter().copied().map(Column::new).collect::<Result<_>>()?, order, found: Vec::new() })
    }
}

impl Accumulator for FirstRow {
    fn grow(&mut self, end: usize) {
        self.found.resize(end, false);
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<()> {
        let cells = self.columns.iter().zip(&rows.columns).map(|(column, array)| column.encode(array));
        let cells = cells.collect::<Result<Vec<_>>>()?;
        rows.each(|row, slot, _| {
            let pair = |column: usize| (cells[column].get(row), self.columns[column].get(slot as u32));
            if !self.found[slot] || compare(&self.order, pair).is_lt() {
                self.found[slot] = true;
                self.columns.iter_mut().zip(&cells).for_each(|(column, cells)| column.put(slot as u32, cells.get(row)));
            }
        });
        Ok(())
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        for &edit in edits {
            match edit {
                Edit::Clear(slot) => {
                    self.found[slot as usize] = false;
                    self.columns.iter_mut().for_each(|column| column.clear(slot));
                }
                Edit::Merge { into, from } => {
                    let pair = |column: usize| (self.columns[column].get(from), self.columns[column].get(into));
                    if self.found[from as usize] && (!self.found[into as usize] || compare(&self.order, pair).is_lt()) {
                        self.found[into as usize] = true;
                        self.columns.iter_mut().for_each(|column| column.copy(from, into));
                    }
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, slots: &[u32]) -> Result<ArrayRef> {
        self.columns[0].read(slots)
    }

    fn save(&mut self, slots: &[u32]) -> Result<Named> {
        let found = BooleanArray::from(slots.iter().map(|&slot| self.found[slot as usize]).collect::<Vec<_>>());
        let mut saved: Named = vec![("found".to_string(), Arc::new(found))];
        for (index, column) in self.columns.iter().enumerate() {
            saved.push((format!("value_{index}"), column.read(slots)?));
        }
        Ok(saved)
    }

    fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()> {
        slots.iter().zip(saved.flags()?).for_each(|(&slot, found)| self.found[slot as usize] = found);
        self.columns.iter_mut().try_for_each(|column| column.write(slots, saved.column()?))
    }

    fn bytes(&self) -> usize {
        self.found.capacity() + self.columns.iter().map(Column::bytes).sum::<usize>()
    }
}
