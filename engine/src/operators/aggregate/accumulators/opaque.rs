//! Any aggregate over rows that are never withdrawn, by one of its own accumulators a group.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_empty_array};
use arrow::compute::take_arrays;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Accumulator as Single;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::{Accumulator, Edit, Named, Rows, Saved};
use crate::error::Result;

pub struct Opaque {
    function: Arc<AggregateFunctionExpr>,
    /// Each with its size when it was last measured.
    groups: Vec<Option<(Box<dyn Single>, usize)>>,
    empty_state: Vec<ScalarValue>,
    bytes: usize,
}

pub fn column_of(values: Vec<ScalarValue>, data_type: &DataType) -> Result<ArrayRef> {
    Ok(if values.is_empty() { new_empty_array(data_type) } else { ScalarValue::iter_to_array(values)? })
}

fn arrays_of(state: &[ScalarValue]) -> Result<Vec<ArrayRef>> {
    state.iter().map(|value| Ok(value.to_array()?)).collect()
}

impl Opaque {
    pub fn new(function: Arc<AggregateFunctionExpr>) -> Result<Self> {
        Ok(Self { empty_state: function.create_accumulator()?.state()?, function, groups: Vec::new(), bytes: 0 })
    }

    fn change(
        &mut self,
        slot: u32,
        change: impl FnOnce(&mut dyn Single) -> datafusion::error::Result<()>,
    ) -> Result<()> {
        let (single, size) = match &mut self.groups[slot as usize] {
            Some(group) => group,
            empty => empty.insert((self.function.create_accumulator()?, 0)),
        };
        change(single.as_mut())?;
        let old = std::mem::replace(size, single.size());
        self.bytes = self.bytes + *size - old;
        Ok(())
    }

    fn take(&mut self, slot: u32) -> Option<Box<dyn Single>> {
        let (single, size) = self.groups[slot as usize].take()?;
        self.bytes -= size;
        Some(single)
    }

    /// Asking for its state may use an accumulator up, so another is built from that state.
    fn state(&mut self, slot: u32) -> Result<Option<Vec<ScalarValue>>> {
        let Some(mut single) = self.take(slot) else { return Ok(None) };
        let state = single.state()?;
        let arrays = arrays_of(&state)?;
        self.change(slot, |single| single.merge_batch(&arrays))?;
        Ok(Some(state))
    }
}

impl Accumulator for Opaque {
    fn grow(&mut self, end: usize) {
        self.groups.resize_with(end, || None);
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<()> {
        let mut sorted = Vec::with_capacity(rows.slots.len());
        rows.each(|row, slot, weight| sorted.extend((0..weight).map(|_| (slot as u64) << 32 | row as u64)));
        sorted.sort_unstable();
        let picks = UInt32Array::from_iter_values(sorted.iter().map(|&pair| pair as u32));
        let (columns, mut offset) = (take_arrays(&rows.columns, &picks, None)?, 0);
        for group in sorted.chunk_by(|left, right| left >> 32 == right >> 32) {
            let values: Vec<_> = columns.iter().map(|column| column.slice(offset, group.len())).collect();
            self.change((group[0] >> 32) as u32, |single| single.update_batch(&values))?;
            offset += group.len();
        }
        Ok(())
    }

    fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        for &edit in edits {
            match edit {
                Edit::Clear(slot) => drop(self.take(slot)),
                Edit::Merge { into, from } => {
                    if let Some(state) = self.state(from)? {
                        let arrays = arrays_of(&state)?;
                        self.change(into, |single| single.merge_batch(&arrays))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, slots: &[u32]) -> Result<ArrayRef> {
        let results = slots.iter().map(|&slot| match &mut self.groups[slot as usize] {
            Some((single, _)) => single.evaluate(),
            None => self.function.create_accumulator()?.evaluate(),
        });
        column_of(results.collect::<Result<_, _>>()?, self.function.field().data_type())
    }

    fn save(&mut self, slots: &[u32]) -> Result<Named> {
        let mut parts = vec![Vec::with_capacity(slots.len()); self.empty_state.len()];
        let used =
            arrow::array::BooleanArray::from_iter(slots.iter().map(|&slot| Some(self.groups[slot as usize].is_some())));
        for &slot in slots {
            let state = self.state(slot)?.unwrap_or_else(|| self.empty_state.clone());
            parts.iter_mut().zip(state).for_each(|(part, value)| part.push(value));
        }
        let mut saved: Named = vec![("used".to_string(), Arc::new(used))];
        for (index, (part, empty)) in parts.into_iter().zip(&self.empty_state).enumerate() {
            saved.push((format!("state_{index}"), column_of(part, &empty.data_type())?));
        }
        Ok(saved)
    }

    fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()> {
        let (used, columns) = (saved.flags()?, saved.columns(self.empty_state.len())?);
        for row in used.set_indices() {
            let state: Vec<_> = columns.iter().map(|column| column.slice(row, 1)).collect();
            self.change(slots[row], |single| single.merge_batch(&state))?;
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.bytes + 24 * self.groups.capacity()
    }
}
