//! A table of groups: finds them, accumulates into them, reports their changes, and closes them in time order.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::Int64Type;

use super::{Aggregation, Bank, Emitted, Keys, Saved, Shown};
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::{Emit, Size};
use crate::state::{Cell, Interned, Restored, Saver, Timers, prefetch};

const TABLE: &str = "groups";

/// It emits the keys, and then the results.
pub struct Groups {
    pub keys: Keys,
    pub bank: Bank,
    /// Only where changes are emitted.
    shown: Option<Shown>,
    /// Each group's number of rows, where a group vanishes with its last.
    sizes: Option<Vec<i64>>,
    /// The groups that this step has touched and that have not been reported yet.
    touched: Vec<u32>,
    is_touched: Vec<bool>,
    /// The key column by which groups close.
    clock: Option<usize>,
    timers: Timers,
    /// The groups that are closing, and how many of them have been emitted.
    closing: Vec<u32>,
    emitted: usize,
}

impl Groups {
    pub fn new(aggregation: &Aggregation, keys: Keys, changing: bool, clock: Option<usize>) -> Result<Self> {
        let results = aggregation.result_types();
        Ok(Self {
            bank: Bank::new(aggregation, changing)?,
            shown: (aggregation.emit == Emit::Changes).then(|| Shown::new(&results)).transpose()?,
            sizes: (changing && keys.width() > 0).then(Vec::new),
            keys,
            touched: Vec::new(),
            is_touched: Vec::new(),
            clock,
            timers: Timers::default(),
            closing: Vec::new(),
            emitted: 0,
        })
    }

    fn welcome(&mut self, interned: &Interned) {
        let end = self.keys.slots.end();
        self.bank.grow(end);
        self.shown.iter_mut().for_each(|shown| shown.grow(end));
        self.sizes.iter_mut().for_each(|sizes| sizes.resize(end, 0));
        self.is_touched.resize(end, false);
        if let Some(clock) = self.clock {
            for slot in interned.fresh_slots() {
                self.timers.set(if let Cell::Word(time) = self.keys.cell(slot, clock) { time } else { i64::MAX }, slot);
            }
        }
    }

    /// The groups with these keys, which count as changed.
    pub fn open(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Interned> {
        let mut interned = self.keys.intern(keys, if keys.is_empty() { rows.min(1) } else { rows })?;
        self.welcome(&interned);
        self.keys.slots.touch_all(&interned.slots);
        if self.shown.is_some() || self.sizes.is_some() {
            interned.slots.iter().for_each(|&slot| prefetch(&self.is_touched, slot as usize));
            let is_first = |slot: &u32| !std::mem::replace(&mut self.is_touched[*slot as usize], true);
            self.touched.extend(interned.slots.iter().copied().filter(is_first));
        }
        if let [only] = interned.slots[..] {
            interned.slots.resize(rows, only);
        }
        Ok(interned)
    }

    pub fn update(&mut self, keys: &[ArrayRef], delta: &Delta) -> Result<Interned> {
        let interned = self.open(keys, delta.len())?;
        self.bank.update(&interned.slots, delta)?;
        if let Some(sizes) = &mut self.sizes {
            interned.slots.iter().enumerate().for_each(|(row, &slot)| sizes[slot as usize] += delta.weight(row));
        }
        Ok(interned)
    }

    /// The next piece of a step's output: its changes, and then the groups whose clock is before `bound`, which are
    /// freed. A bound of `i64::MAX` closes all. Call it until it gives nothing.
    pub fn next(&mut self, bound: i64) -> Result<Option<Emitted>> {
        self.changes()?.map_or_else(|| self.close(bound), |changes| Ok(Some(changes)))
    }

    fn changes(&mut self) -> Result<Option<Emitted>> {
        while !self.touched.is_empty() {
            let mut slots = self.touched.split_off(self.touched.len().saturating_sub(BATCH_ROWS));
            slots.iter().for_each(|&slot| self.is_touched[slot as usize] = false);
            let exists = |slot: u32| self.sizes.as_ref().is_none_or(|sizes| sizes[slot as usize] > 0);
            let mut changes = None;
            if let Some(shown) = &mut self.shown {
                let values = self.bank.read(&slots)?;
                changes =
                    Some(shown.replace(&slots, &values, |row| exists(slots[row]), |slots| self.keys.read(slots))?);
            }
            // An empty group with a timer waits for it, since timers cannot be cancelled.
            if self.sizes.is_some() && self.clock.is_none() {
                slots.retain(|&slot| !exists(slot));
                self.free(&slots)?;
            }
            if changes.is_some() {
                return Ok(changes);
            }
        }
        Ok(None)
    }

    fn close(&mut self, bound: i64) -> Result<Option<Emitted>> {
        if self.closing.is_empty() {
            if bound == i64::MAX {
                (self.closing, self.timers) = (self.keys.slots.iter().collect(), Timers::default());
            } else {
                self.closing.extend(self.timers.due(bound, usize::MAX).iter().map(|&(_, slot)| slot));
            }
        }
        if self.shown.is_none() && self.emitted < self.closing.len() {
            let piece = self.closing[self.emitted..self.closing.len().min(self.emitted + BATCH_ROWS)].to_vec();
            self.emitted += piece.len();
            return self.results(piece).map(Some);
        }
        let closed = std::mem::take(&mut self.closing);
        self.emitted = 0;
        if bound == i64::MAX && !closed.is_empty() {
            self.keys.clear();
            self.shown.iter_mut().for_each(Shown::forget_all);
            self.sizes.iter_mut().for_each(Vec::clear);
            self.bank.clear_all(closed)?;
        } else {
            self.free(&closed)?;
        }
        Ok(None)
    }

    /// Frees groups that have no clock, and gives their rows unless those are out already.
    pub fn finish(&mut self, slots: Vec<u32>) -> Result<Option<Emitted>> {
        let results = self.shown.is_none().then(|| self.results(slots.clone())).transpose()?;
        self.free(&slots)?;
        Ok(results)
    }

    fn results(&mut self, mut slots: Vec<u32>) -> Result<Emitted> {
        if let Some(sizes) = &self.sizes {
            slots.retain(|&slot| sizes[slot as usize] > 0);
        }
        let mut columns = self.keys.read(&slots)?;
        columns.extend(self.bank.read(&slots)?);
        Ok(Emitted { columns, rows: slots.len(), weights: Vec::new() })
    }

    fn free(&mut self, slots: &[u32]) -> Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        self.keys.remove_all(slots);
        self.shown.iter_mut().for_each(|shown| shown.forget(slots));
        self.sizes.iter_mut().for_each(|sizes| slots.iter().for_each(|&slot| sizes[slot as usize] = 0));
        self.bank.clear(slots.iter().copied())
    }

    pub fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(TABLE, &mut self.keys.slots)? {
            let mut columns = self.keys.save(&piece.slots)?;
            columns.extend(self.bank.save(&piece.slots)?);
            if let Some(sizes) = &self.sizes {
                let sizes = Int64Array::from_iter_values(piece.slots.iter().map(|&slot| sizes[slot as usize]));
                columns.push(("rows".to_string(), Arc::new(sizes)));
            }
            if let Some(shown) = &self.shown {
                columns.extend(shown.save(&piece.slots)?);
            }
            saver.write(piece, columns)?;
        }
        self.bank.save_values(saver, |slots| self.keys.save(slots))
    }

    /// Gives the groups whose own rows these were.
    pub fn restore(&mut self, table: &str, rows: &Restored) -> Result<Vec<u32>> {
        let saved = &mut Saved(&rows.columns);
        let interned = self.keys.restore(saved, rows.ids.len())?;
        self.welcome(&interned);
        let slots = interned.slots;
        if self.bank.restore_values(table, &slots, saved, &rows.ids)? {
            return Ok(Vec::new());
        }
        self.keys.slots.adopt(&slots, &rows.ids);
        self.bank.restore(&slots, saved)?;
        if let Some(sizes) = &mut self.sizes {
            slots
                .iter()
                .zip(saved.primitive::<Int64Type>()?.values())
                .for_each(|(&slot, &size)| sizes[slot as usize] = size);
        }
        self.shown.iter_mut().try_for_each(|shown| shown.restore(&slots, saved))?;
        Ok(slots)
    }

    pub fn size(&self) -> Size {
        let own = self.is_touched.capacity() + 4 * self.touched.capacity() + self.timers.bytes();
        let optional =
            self.shown.as_ref().map_or(0, Shown::bytes) + self.sizes.as_ref().map_or(0, |sizes| 8 * sizes.capacity());
        let bytes = self.keys.bytes() + self.bank.bytes() + own + optional;
        Size { keys: self.keys.len(), rows: self.keys.len() + self.bank.values(), bytes }
    }
}
