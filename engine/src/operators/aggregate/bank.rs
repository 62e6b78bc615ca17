//! The accumulators of all of a query's aggregates, driven together.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{FieldRef, Int64Type};

use super::Aggregation;
use super::accumulators::{Accumulator, Chosen, Edit, Named, Rows, Saved, choose};
use crate::delta::Delta;
use crate::error::Result;
use crate::state::Saver;

/// The start of the names of the tables of kept values.
const VALUES: &str = "values_";

struct Member {
    chosen: Chosen,
    filter: Option<usize>,
    function: String,
    result: FieldRef,
}

/// The owner hands out the slots, and may use any beyond its own as scratch if it clears them again.
pub struct Bank {
    members: Vec<Member>,
    end: usize,
}

impl Bank {
    pub fn new(aggregation: &Aggregation, changing: bool) -> Result<Self> {
        let mut members = Vec::new();
        for call in &aggregation.calls {
            let (function, result) = (call.function.fun().name().to_string(), call.function.field());
            members.push(Member {
                chosen: choose(call, &aggregation.input, changing)?,
                filter: call.filter,
                function,
                result,
            });
        }
        Ok(Self { members, end: 0 })
    }

    pub fn values(&self) -> usize {
        self.members.iter().map(|member| member.chosen.accumulator.values()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.members.iter().map(|member| member.chosen.accumulator.bytes()).sum()
    }

    /// Makes the slots before `end` usable.
    pub fn grow(&mut self, end: usize) {
        if end > self.end {
            self.end = end;
            self.members.iter_mut().for_each(|member| member.chosen.accumulator.grow(end));
        }
    }

    /// Adds each row of `delta` to its slot.
    pub fn update(&mut self, slots: &[u32], delta: &Delta) -> Result<()> {
        for Member { chosen, filter, function, .. } in &mut self.members {
            let mut masks: Vec<_> =
                chosen.required.iter().map(|&column| delta.batch.column(column).logical_nulls()).collect();
            if let Some(filter) = filter.map(|column| delta.batch.column(column)) {
                masks.extend([
                    filter.logical_nulls(),
                    filter.as_boolean_opt().map(|flags| flags.values().clone().into()),
                ]);
            }
            let mask = masks.into_iter().fold(None, |all, mask| NullBuffer::union(all.as_ref(), mask.as_ref()));
            let mask = mask.filter(|mask| mask.null_count() > 0).map(NullBuffer::into_inner);
            let rows = Rows { slots, weights: delta.weights.as_deref(), mask, columns: delta.columns(&chosen.columns) };
            chosen.accumulator.update(&rows).map_err(|error| error.context(function))?;
        }
        Ok(())
    }

    pub fn edit(&mut self, edits: &[Edit]) -> Result<()> {
        self.members.iter_mut().try_for_each(|member| member.chosen.accumulator.edit(edits))
    }

    pub(super) fn accumulators(&mut self) -> impl Iterator<Item = &mut Box<dyn Accumulator>> {
        self.members.iter_mut().map(|member| &mut member.chosen.accumulator)
    }

    pub fn clear(&mut self, slots: impl IntoIterator<Item = u32>) -> Result<()> {
        self.edit(&slots.into_iter().map(Edit::Clear).collect::<Vec<_>>())
    }

    /// Like [`clear`](Self::clear) for all the slots in use, but without visiting each kept value.
    pub fn clear_all(&mut self, slots: impl IntoIterator<Item = u32>) -> Result<()> {
        self.accumulators().filter_map(|accumulator| accumulator.bag()).for_each(|bag| bag.clear());
        self.clear(slots)
    }

    /// The results of one call.
    pub fn read_call(&mut self, call: usize, slots: &[u32]) -> Result<ArrayRef> {
        let Member { chosen, function, result, .. } = &mut self.members[call];
        let column = chosen.accumulator.read(slots).map_err(|error| error.context(function))?;
        Ok(if column.data_type() == result.data_type() { column } else { cast(&column, result.data_type())? })
    }

    pub fn read(&mut self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        (0..self.members.len()).map(|call| self.read_call(call, slots)).collect()
    }

    /// The columns to save in the groups' own rows.
    pub fn save(&mut self, slots: &[u32]) -> Result<Named> {
        let mut columns = Vec::new();
        for (call, Member { chosen, function, .. }) in self.members.iter_mut().enumerate() {
            let parts = chosen.accumulator.save(slots)?.into_iter();
            columns.extend(parts.map(|(part, column)| (format!("{function}_{call}_{part}"), column)));
        }
        Ok(columns)
    }

    pub fn restore(&mut self, slots: &[u32], saved: &mut Saved<'_>) -> Result<()> {
        self.members.iter_mut().try_for_each(|member| member.chosen.accumulator.restore(slots, saved))
    }

    /// Saves the kept values, each after the columns that `identify` its group for as long as the group lives.
    pub fn save_values(&mut self, saver: &mut Saver<'_>, identify: impl Fn(&[u32]) -> Result<Named>) -> Result<()> {
        for (call, member) in self.members.iter_mut().enumerate() {
            let Some(bag) = member.chosen.accumulator.bag() else { continue };
            for piece in saver.pieces(&format!("{VALUES}{call}"), bag.slots())? {
                let mut columns = identify(&bag.groups(&piece.slots))?;
                let counts = Int64Array::from_iter_values(piece.slots.iter().map(|&entry| bag.count(entry)));
                columns.push(("count".to_string(), Arc::new(counts)));
                columns.extend(
                    bag.read(&piece.slots)?.into_iter().zip(0..).map(|(column, at)| (format!("value_{at}"), column)),
                );
                saver.write(piece, columns)?;
            }
        }
        Ok(())
    }

    /// Takes back rows of `table`, and says so, if it is one of kept values. `slots` are the rows' groups.
    pub fn restore_values(&mut self, table: &str, slots: &[u32], saved: &mut Saved<'_>, ids: &[u64]) -> Result<bool> {
        let call = table.strip_prefix(VALUES).and_then(|call| call.parse::<usize>().ok());
        let Some(Member { chosen, .. }) = call.and_then(|call| self.members.get_mut(call)) else { return Ok(false) };
        let weights = Some(&saved.primitive::<Int64Type>()?.values()[..]);
        let columns = saved.columns(chosen.columns.len())?.to_vec();
        chosen.accumulator.update(&Rows { slots, weights, mask: None, columns })?;
        chosen.accumulator.bag().into_iter().for_each(|bag| bag.adopt(ids));
        Ok(true)
    }
}
