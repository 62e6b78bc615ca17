//! Finds the keys that a watermark has closed: by a key column that is a clock, and all of them at the end.

use arrow::array::Array;

use crate::error::Result;
use crate::state::{KeyTable, Timers};
use crate::time::{END, Time, Unit, ticks};

#[derive(Debug, Default)]
pub struct Closing {
    /// The position of the clock among the key's columns.
    clock: Option<usize>,
    timers: Timers,
    /// Once the input has ended, the keys that have not been handed out yet.
    rest: Option<Vec<u32>>,
    unit: Option<Unit>,
}

impl Closing {
    pub fn new(clock: Option<usize>) -> Self {
        Self { clock, ..Self::default() }
    }

    /// Notes keys that are new in `keys`.
    pub fn watch(&mut self, keys: &KeyTable, fresh: impl Iterator<Item = u32>) -> Result<()> {
        let (Some(clock), None) = (self.clock, &self.rest) else { return Ok(()) };
        let fresh: Vec<u32> = fresh.collect();
        if !fresh.is_empty() {
            let column = keys.read_column(clock, &fresh)?;
            self.unit = Some(Unit::of(column.data_type()));
            let timed = ticks(&column);
            for (row, &key) in fresh.iter().enumerate().filter(|(row, _)| column.is_valid(*row)) {
                self.timers.set(timed[row], key);
            }
        }
        Ok(())
    }

    /// Up to `most` closed keys, or none when all have been handed out. A key that is not removed may come again.
    pub fn due(&mut self, keys: &KeyTable, watermark: Time, most: usize) -> Result<Vec<u32>> {
        if watermark == END {
            self.timers = Timers::default();
            let rest = self.rest.get_or_insert_with(|| keys.slots.iter().collect());
            let live = std::iter::from_fn(|| rest.pop()).filter(|&key| keys.slots.is_live(key));
            return Ok(live.take(most).collect());
        }
        let (Some(clock), Some(unit)) = (self.clock, self.unit) else { return Ok(Vec::new()) };
        let bound = unit.ceil(watermark);
        loop {
            let mut due: Vec<u32> = self.timers.due(bound, most).into_iter().map(|(_, key)| key).collect();
            if due.is_empty() {
                return Ok(due);
            }
            // A timer outlives its key, whose slot may hold a later one by now.
            due.retain(|&key| keys.slots.is_live(key));
            due.sort_unstable();
            due.dedup();
            let column = keys.read_column(clock, &due)?;
            let timed = ticks(&column);
            let closed = (0..due.len()).filter(|&row| column.is_valid(row) && timed[row] < bound);
            let closed: Vec<u32> = closed.map(|row| due[row]).collect();
            if !closed.is_empty() {
                return Ok(closed);
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.timers.bytes() + self.rest.as_ref().map_or(0, |rest| 4 * rest.capacity())
    }
}
