//! Aggregates by windows of a number of rows.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{BooleanArray, Int64Array};
use arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::Column;

use super::assign::Assigned;
use super::store::Store;
use crate::delta::{BATCH_ROWS, Delta};
use crate::error::Result;
use crate::operators::aggregate::{AggregateCall, Aggregation, Emitted, Keys, Saved};
use crate::operators::held::Held;
use crate::operators::{Advance, Operator, OperatorSpec, Output, Size};
use crate::state::{Restored, Saver};
use crate::time::{END, Time, Unit, ticks};

const TABLE: &str = "counts";

/// Emits the keys, `window_start`, `window_end` and the calls' results. The input only grows and comes from a
/// reorder: each key's rows are sorted by event time, and none is late or without a time.
///
/// It takes one watermark: the bound of that input's event time. The lesser of it and what is held bounds both
/// `window_start` and `window_end`.
#[derive(Debug, Clone)]
pub struct RowWindows {
    pub aggregation: Aggregation,
    /// The event time's column.
    pub time: usize,
    pub size: u64,
    pub advance: u64,
}

impl OperatorSpec for RowWindows {
    fn name(&self) -> &'static str {
        "rows_aggregate"
    }

    fn schema(&self) -> SchemaRef {
        self.aggregation.schema(Some(self.time))
    }

    fn shard_keys(&self, _input: usize) -> Vec<usize> {
        self.aggregation.keys.clone()
    }

    fn create(&self, _watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        // A window's bounds are two more aggregates.
        let (mut aggregation, time) = (self.aggregation.clone(), self.aggregation.input.field(self.time));
        for bound in [max_udaf(), min_udaf()] {
            let builder = AggregateExprBuilder::new(bound, vec![Arc::new(Column::new(time.name(), self.time))]);
            let function = Arc::new(builder.schema(aggregation.input.clone()).alias(time.name()).build()?);
            aggregation
                .calls
                .insert(0, AggregateCall { function, arguments: vec![self.time], filter: None, order: Vec::new() });
        }
        Ok(Box::new(RowsShard {
            size: self.size as i64,
            advance: self.advance as i64,
            key_columns: aggregation.keys.clone(),
            schema: self.schema(),
            unit: Unit::of(time.data_type()),
            keys: Keys::new(&aggregation, &[])?,
            counts: Vec::new(),
            store: Store::new(&aggregation, self.size > self.advance, None)?,
            complete: VecDeque::new(),
            resting: Vec::new(),
            held: Held::default(),
            ended: false,
        }))
    }
}

/// Each key numbers its rows and its windows from 0.
struct RowsShard {
    size: i64,
    advance: i64,
    key_columns: Vec<usize>,
    schema: SchemaRef,
    unit: Unit,
    keys: Keys,
    counts: Vec<i64>,
    store: Store,
    /// Keys, each with a window that will get no more rows.
    complete: VecDeque<(u32, i64)>,
    /// Keys that may have nothing to remember, since their next row starts a window and is in no other.
    resting: Vec<u32>,
    /// The time of the first row of everything in the store.
    held: Held,
    ended: bool,
}

impl RowsShard {
    fn first_window(&self, row: i64) -> i64 {
        if row < self.size { 0 } else { (row - self.size) / self.advance + 1 }
    }

    fn hold(&mut self, slots: &[u32]) -> Result<()> {
        let starts = ticks(&self.store.read_call(0, slots)?);
        slots.iter().zip(&starts).for_each(|(&slot, &start)| self.held.set(slot, start));
        Ok(())
    }

    fn emit(&self, mut rows: Emitted, output: &mut Output) -> Result<()> {
        rows.columns.remove(self.key_columns.len());
        output.push(rows.into_delta(&self.schema)?);
        Ok(())
    }

    /// Completes the short windows at the end of the input.
    fn end(&mut self) {
        for key in self.keys.slots.iter() {
            let count = std::mem::take(&mut self.counts[key as usize]);
            self.complete.extend((self.first_window(count)..=(count - 1) / self.advance).map(|window| (key, window)));
            self.resting.push(key);
        }
    }
}

impl Operator for RowsShard {
    fn step(&mut self, _input: usize, mut delta: Delta, _output: &mut Output) -> Result<Option<Delta>> {
        delta = delta.unit_weights()?;
        let keys = self.keys.intern(&delta.columns(&self.key_columns), delta.len())?;
        self.counts.resize(self.keys.slots.end(), 0);
        keys.fresh_slots().for_each(|key| self.counts[key as usize] = 0);
        self.keys.slots.touch_all(&keys.slots);
        let (mut first, mut last, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for &key in &keys.slots {
            let row = self.counts[key as usize];
            self.counts[key as usize] += 1;
            let (earliest, latest) = (self.first_window(row), row / self.advance);
            taken.push(earliest <= latest);
            if earliest <= latest {
                first.push(earliest);
                last.push(latest);
                if row + 1 == earliest * self.advance + self.size {
                    self.complete.push_back((key, earliest));
                }
            }
            if self.size <= self.advance && row + 1 == (latest + 1) * self.advance {
                self.resting.push(key);
            }
        }
        if first.len() < delta.len() {
            delta = delta.filter(&BooleanArray::from(taken))?;
        }
        let fresh = self.store.add(Assigned { delta, first, last })?;
        self.hold(&fresh.iter().flat_map(|interned| interned.fresh_slots()).collect::<Vec<_>>())?;
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        if watermarks[0] == END && !std::mem::replace(&mut self.ended, true) {
            self.end();
        }
        loop {
            if output.is_full() {
                return Ok(Advance::More);
            } else if let Some(changes) = self.store.next(i64::MIN)? {
                self.emit(changes, output)?;
            } else if self.complete.is_empty() {
                break;
            } else {
                let (keys, windows): (Vec<_>, Vec<_>) =
                    self.complete.drain(..self.complete.len().min(BATCH_ROWS)).unzip();
                let finished = self.store.finish(self.keys.read(&keys)?, windows)?;
                finished.into_iter().try_for_each(|rows| self.emit(rows, output))?;
            }
        }
        for key in std::mem::take(&mut self.resting) {
            if self.keys.slots.is_live(key) && self.counts[key as usize] % self.advance == 0 {
                self.keys.remove(key);
            }
        }
        Ok(Advance::Done { held: self.held.earliest(self.store.slots()).map_or(END, |ticks| self.unit.time(ticks)) })
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces(TABLE, &mut self.keys.slots)? {
            let mut columns = self.keys.save(&piece.slots)?;
            let counts = Int64Array::from_iter_values(piece.slots.iter().map(|&key| self.counts[key as usize]));
            columns.push(("rows".to_string(), Arc::new(counts)));
            saver.write(piece, columns)?;
        }
        self.store.save(saver)
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        if table != TABLE {
            let slots = self.store.restore(table, &rows)?;
            return self.hold(&slots);
        }
        let saved = &mut Saved(&rows.columns);
        let keys = self.keys.restore(saved, rows.ids.len())?.slots;
        self.keys.slots.adopt(&keys, &rows.ids);
        self.counts.resize(self.keys.slots.end(), 0);
        keys.iter()
            .zip(saved.primitive::<Int64Type>()?.values())
            .for_each(|(&key, &count)| self.counts[key as usize] = count);
        Ok(())
    }

    fn size(&self) -> Size {
        let Size { rows, bytes, .. } = self.store.size();
        let own = self.keys.bytes() + 8 * self.counts.capacity() + 16 * self.complete.capacity() + self.held.bytes();
        Size { keys: self.keys.len(), rows, bytes: bytes + own }
    }
}
