//! What was last emitted for each group, so that exactly that can be withdrawn.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt32Array};
use arrow::compute::{interleave, take};
use arrow::datatypes::{DataType, SchemaRef};

use super::accumulators::{Named, Saved};
use crate::delta::{Delta, batch_of};
use crate::error::Result;
use crate::state::{Column, prefetch};

/// Output rows.
pub struct Emitted {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
    /// Empty if every row is added.
    pub weights: Vec<i64>,
}

impl Emitted {
    pub fn into_delta(self, schema: &SchemaRef) -> Result<Delta> {
        Ok(Delta::weighted(batch_of(schema, self.columns, self.rows)?, self.weights))
    }
}

pub struct Shown {
    columns: Vec<Column>,
    present: Vec<bool>,
}

impl Shown {
    pub fn new<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<Self> {
        Ok(Self { columns: types.into_iter().map(Column::new).collect::<Result<_>>()?, present: Vec::new() })
    }

    pub fn grow(&mut self, end: usize) {
        self.present.resize(end.max(self.present.len()), false);
    }

    pub fn has(&self, slot: u32) -> bool {
        self.present[slot as usize]
    }

    /// Shows `values` for those of `slots` that still exist, and gives the changes: a withdrawal just before its
    /// addition, each after the columns that `keys` gives for its slot.
    pub fn replace(
        &mut self,
        slots: &[u32],
        values: &[ArrayRef],
        exists: impl Fn(usize) -> bool,
        keys: impl FnOnce(&[u32]) -> Result<Vec<ArrayRef>>,
    ) -> Result<Emitted> {
        self.columns.iter().for_each(|column| column.prefetch(slots));
        slots.iter().for_each(|&slot| prefetch(&self.present, slot as usize));
        let cells = self.columns.iter().zip(values).map(|(column, array)| column.encode(array));
        let cells = cells.collect::<Result<Vec<_>>>()?;
        let (mut owners, mut picks, mut withdrawn, mut added) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut added_rows = Vec::new();
        for (row, &slot) in slots.iter().enumerate() {
            let exists = exists(row);
            let existed = std::mem::replace(&mut self.present[slot as usize], exists);
            if existed && exists && self.columns.iter().zip(&cells).all(|(old, new)| old.get(slot) == new.get(row)) {
                continue;
            }
            if existed {
                owners.push(slot);
                picks.push((0, withdrawn.len()));
                withdrawn.push(slot);
            }
            if exists {
                owners.push(slot);
                picks.push((1, added.len()));
                added.push(slot);
                added_rows.push(row as u32);
            }
        }
        let mut columns = keys(&owners)?;
        let added_rows = UInt32Array::from(added_rows);
        for (column, values) in self.columns.iter_mut().zip(values) {
            let old = column.read(&withdrawn)?;
            match added.len() == slots.len() {
                true => column.write(&added, values)?,
                false => column.write(&added, &take(values, &added_rows, None)?)?,
            }
            // Read back, so that what is added now is to the bit what is withdrawn later.
            let new = column.read(&added)?;
            columns.push(if withdrawn.is_empty() { new } else { interleave(&[&old, &new], &picks)? });
        }
        let weights = picks.iter().map(|&(side, _)| 2 * side as i64 - 1).collect();
        Ok(Emitted { columns, rows: owners.len(), weights })
    }

    /// Forgets rows that stay in the output for good.
    pub fn forget(&mut self, slots: &[u32]) {
        for &slot in slots {
            self.present[slot as usize] = false;
            self.columns.iter_mut().for_each(|column| column.clear(slot));
        }
    }

    pub fn forget_all(&mut self) {
        self.present.fill(false);
        self.columns.iter_mut().for_each(Column::clear_all);
    }

    pub fn save(&self, slots: &[u32]) -> Result<Named> {
        let present = BooleanArray::from(slots.iter().map(|&slot| self.has(slot)).collect::<Vec<_>>());
        let mut saved: Named = vec![("shown".to_string(), Arc::new(present))];
        for (index, column) in self.columns.iter().enumerate() {
            saved.push((format!("shown_{index}"), column.read(slots)?));
        }
        Ok(saved)
    }

    pub fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()> {
        slots.iter().zip(saved.flags()?).for_each(|(&slot, present)| self.present[slot as usize] = present);
        self.columns.iter_mut().try_for_each(|column| column.write(slots, saved.column()?))
    }

    pub fn bytes(&self) -> usize {
        self.present.capacity() + self.columns.iter().map(Column::bytes).sum::<usize>()
    }
}
