//! A running operator, wrapped so that its panics and broken promises become errors.

use std::mem::take;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::catching;
use crate::{Binding, CallState, Emitter, Rows, Timer};

/// In [`Output::rows`], an output row that a timer gave.
pub const FROM_TIMER: u32 = u32::MAX;

/// What an operator gave for a batch of rows or timers.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// The needed columns.
    pub columns: Vec<ArrayRef>,
    /// For each output row, the input row behind it or [`FROM_TIMER`]. `None` if the operator is one for one.
    pub rows: Option<Vec<u32>>,
    /// The timer behind each [`FROM_TIMER`], in order.
    pub timers: Vec<Timer>,
}

/// One shard's state and timers. After an error it must not be used again.
pub struct Instance {
    name: String,
    binding: Binding,
    needed: Vec<usize>,
    state: Box<dyn CallState>,
    emitter: Emitter,
    slots: usize,
}

impl Instance {
    pub(super) fn new(name: &str, binding: &Binding, needed: &[usize]) -> Result<Self> {
        let mask: Vec<bool> = (0..binding.column_types.len()).map(|column| needed.contains(&column)).collect();
        let state = catching(name, || Ok((binding.make_state)(&mask)))?;
        let (name, binding, needed) = (name.into(), binding.clone(), needed.to_vec());
        Ok(Self { name, binding, needed, state, emitter: Emitter::default(), slots: 0 })
    }

    /// Makes room for the slots below `slots`. Call it before passing any of them.
    pub fn grow(&mut self, slots: usize) -> Result<()> {
        if slots <= self.slots {
            return Ok(());
        }
        self.slots = slots;
        if self.binding.timers {
            self.emitter.timers.resize(slots, None);
        }
        guarded(&self.name, || {
            self.state.grow(slots);
            Ok(())
        })
    }

    /// Processes rows. If the operator holds rows, `numbers` gives each the number that its [`Timer::row`] will have.
    pub fn process(&mut self, rows: &Rows<'_>, numbers: &[u64]) -> Result<Output> {
        numbers.clone_into(&mut self.emitter.numbers);
        let columns = guarded(&self.name, || self.state.process(rows, &mut self.emitter))?;
        self.output(&columns, rows.slots.len())
    }

    /// Fires timers, at most one for each slot, and so clears them unless the operator repeats them.
    pub fn fire(&mut self, timers: &[Timer]) -> Result<Output> {
        timers.iter().for_each(|timer| self.cancel_timer(timer.slot));
        let columns = guarded(&self.name, || self.state.fire(timers, &mut self.emitter))?;
        self.output(&columns, 0)
    }

    /// Asks for a slot's timer to be brought into the cache.
    #[inline]
    pub fn prefetch_timer(&self, slot: u32) {
        self.emitter.prefetch(slot);
    }

    /// A slot's pending timer. Timers are not part of [`save`](Self::save).
    #[inline]
    pub fn timer(&self, slot: u32) -> Option<Timer> {
        self.emitter.timers.get(slot as usize).copied().flatten()
    }

    /// Puts back a timer that was pending when its slot was saved.
    pub fn restore_timer(&mut self, timer: Timer) {
        if let Some(pending) = self.emitter.timers.get_mut(timer.slot as usize) {
            *pending = Some(timer);
        }
    }

    /// Removes a slot's timer, if it has one.
    #[inline]
    pub fn cancel_timer(&mut self, slot: u32) {
        if let Some(pending) = self.emitter.timers.get_mut(slot as usize) {
            *pending = None;
        }
    }

    /// Makes slots fresh, without timers.
    pub fn reset(&mut self, slots: &[u32]) -> Result<()> {
        if self.binding.timers {
            slots.iter().for_each(|&slot| self.cancel_timer(slot));
        }
        guarded(&self.name, || {
            self.state.reset(slots);
            Ok(())
        })
    }

    /// The state columns of these slots.
    pub fn save(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        let columns = guarded(&self.name, || self.state.save(slots))?;
        self.check_state(&columns, slots.len())?;
        Ok(columns)
    }

    /// Fills fresh slots from state columns.
    pub fn load(&mut self, slots: &[u32], columns: &[ArrayRef]) -> Result<()> {
        self.check_state(columns, slots.len())?;
        guarded(&self.name, || self.state.load(slots, columns))
    }

    /// The memory held.
    pub fn bytes(&self) -> usize {
        let state = catching(&self.name, || Ok(self.state.bytes())).unwrap_or(0);
        state + self.emitter.timers.capacity() * size_of::<Option<Timer>>()
    }

    fn output(&mut self, columns: &[ArrayRef], input_rows: usize) -> Result<Output> {
        let (name, types) = (&self.name, &self.binding.column_types);
        let (rows, timers) = (take(&mut self.emitter.rows), take(&mut self.emitter.fired));
        if !self.binding.emits && !rows.is_empty() {
            return exec_err!("the operator {name} emits rows, so it must declare `Binding::emits`");
        }
        let own = || rows.iter().filter(|&&row| row != FROM_TIMER);
        if !own().is_sorted() || own().next_back().is_some_and(|&last| last as usize >= input_rows) {
            return exec_err!("the operator {name} must emit rows of its batch, in their order");
        }
        if columns.len() != types.len() {
            return exec_err!("the operator {name} gave {} columns but declares {}", columns.len(), types.len());
        }
        let length = if self.binding.emits { rows.len() } else { input_rows };
        let needed = self.needed.iter().map(|&index| {
            self.check_column("column", &columns[index], &types[index], length)?;
            Ok(columns[index].clone())
        });
        Ok(Output { columns: needed.collect::<Result<_>>()?, rows: self.binding.emits.then_some(rows), timers })
    }

    fn check_state(&self, columns: &[ArrayRef], length: usize) -> Result<()> {
        let (name, fields) = (&self.name, &self.binding.state);
        if columns.len() != fields.len() {
            return exec_err!("the operator {name} has {} state columns but declares {}", columns.len(), fields.len());
        }
        let mut pairs = columns.iter().zip(fields);
        pairs.try_for_each(|(column, field)| self.check_column("state column", column, field.data_type(), length))
    }

    fn check_column(&self, what: &str, column: &ArrayRef, data_type: &DataType, length: usize) -> Result<()> {
        if column.data_type() == data_type && column.len() == length {
            return Ok(());
        }
        let (name, rows, actual) = (&self.name, column.len(), column.data_type());
        exec_err!("the operator {name} has a {what} of {rows} × {actual} where {length} × {data_type} is expected")
    }
}

/// Runs an operator's own code; its error or panic comes back with its name.
pub(super) fn guarded<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catching(name, || work().map_err(|error| exec_datafusion_err!("the operator {name} failed: {}", error.message())))
}
