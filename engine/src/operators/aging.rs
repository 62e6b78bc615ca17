//! A filter against `now()` in a view: rows appear and are withdrawn as the clock moves.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::SchemaRef;

use super::{Advance, Operator, OperatorSpec, Output, Size};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::Result;
use crate::state::{Restored, RowSet, Saver, Timers};
use crate::time::{Time, Unit, ticks};

/// One comparison: a row is shown from, or until just before, the time in `column` plus `offset`.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub column: usize,
    pub offset: Time,
    pub is_start: bool,
}

/// It takes one watermark, the clock.
#[derive(Debug, Clone)]
pub struct AgingSpec {
    pub schema: SchemaRef,
    pub limits: Vec<Limit>,
}

/// The clock counts in nanoseconds, which reach the year 2262.
fn clock(time: Time) -> i64 {
    time.clamp(i64::MIN.into(), (i64::MAX - 1).into()) as i64
}

impl AgingSpec {
    /// When each row is shown.
    fn lives(&self, columns: &[ArrayRef], rows: usize) -> Vec<std::ops::Range<i64>> {
        let mut lives = vec![i64::MIN..i64::MAX; rows];
        for limit in &self.limits {
            let column = &columns[limit.column];
            let nanos = Unit::of(column.data_type()).nanos();
            for (row, (life, &tick)) in lives.iter_mut().zip(&ticks(column)).enumerate() {
                let time = clock(Time::from(tick) * nanos + limit.offset);
                match (column.is_valid(row), limit.is_start) {
                    (false, _) => life.end = i64::MIN,
                    (true, true) => life.start = life.start.max(time),
                    (true, false) => life.end = life.end.min(time),
                }
            }
        }
        lives
    }
}

impl OperatorSpec for AgingSpec {
    fn name(&self) -> &'static str {
        "aging"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        self.limits.iter().take(1).map(|limit| limit.column).collect()
    }

    fn create(&self, watermarks: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Aging {
            rows: RowSet::new(self.schema.fields().iter().map(|field| field.data_type()))?,
            entries: Vec::new(),
            timers: Timers::default(),
            arrived: Vec::new(),
            now: clock(watermarks[0]),
            spec: self.clone(),
        }))
    }
}

#[derive(Debug, Clone, Default)]
struct Entry {
    copies: i64,
    life: std::ops::Range<i64>,
    shown: bool,
}

struct Aging {
    spec: AgingSpec,
    rows: RowSet,
    entries: Vec<Entry>,
    timers: Timers,
    /// This step's rows, which wait for the clock's reading.
    arrived: Vec<Delta>,
    now: i64,
}

impl Aging {
    /// Counts rows in, and gives their slots.
    fn keep(&mut self, columns: &[ArrayRef], copies: &[i64]) -> Result<Vec<u32>> {
        let (interned, lives) = (self.rows.intern(columns, copies.len())?, self.spec.lives(columns, copies.len()));
        self.entries.resize(self.rows.rows.slots.end(), Entry::default());
        for &row in &interned.fresh_rows {
            let (slot, life) = (interned.slots[row as usize], lives[row as usize].clone());
            let shown = life.contains(&self.now);
            self.timers.set(if shown { life.end } else { life.start }, slot);
            self.entries[slot as usize] = Entry { copies: 0, life, shown };
        }
        interned.slots.iter().zip(copies).for_each(|(&slot, copies)| self.entries[slot as usize].copies += copies);
        self.rows.rows.slots.touch_all(&interned.slots);
        Ok(interned.slots)
    }

    fn admit(&mut self, delta: &Delta, output: &mut Output) -> Result<()> {
        let lives = self.spec.lives(delta.batch.columns(), delta.len());
        output.push(delta.filter(&lives.iter().map(|life| life.contains(&self.now)).collect())?);
        let lasting = delta.filter(&lives.iter().map(|life| life.end > self.now.max(life.start)).collect())?;
        let copies: Vec<i64> = (0..lasting.len()).map(|row| lasting.weight(row)).collect();
        for slot in self.keep(lasting.batch.columns(), &copies)? {
            if self.entries[slot as usize].copies == 0 {
                self.rows.remove(slot);
            }
        }
        Ok(())
    }

    fn turn(&mut self, due: &[(i64, u32)], output: &mut Output) -> Result<()> {
        let (mut turned, mut weights) = (Vec::new(), Vec::new());
        for &(_, slot) in due {
            let entry = &mut self.entries[slot as usize];
            if entry.copies != 0 && entry.shown != entry.life.contains(&self.now) {
                entry.shown = !entry.shown;
                turned.push(slot);
                weights.push(if entry.shown { entry.copies } else { -entry.copies });
                if entry.shown {
                    self.timers.set(entry.life.end, slot);
                }
            }
        }
        output
            .push(Delta::weighted(batch_of(&self.spec.schema, self.rows.rows.read(&turned)?, turned.len())?, weights));
        for &(_, slot) in due {
            if self.entries[slot as usize].life.end <= self.now {
                self.entries[slot as usize].copies = 0;
                self.rows.remove(slot);
            }
        }
        Ok(())
    }
}

impl Operator for Aging {
    fn step(&mut self, _: usize, delta: Delta, _: &mut Output) -> Result<Option<Delta>> {
        self.arrived.push(Delta { watermarks: None, ..delta });
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        // At the end of its input a view keeps what it shows.
        self.now = if watermarks[0] == crate::time::END { self.now } else { clock(watermarks[0]) };
        while let due @ [_, ..] = &self.timers.due(self.now + 1, BATCH_ROWS)[..] {
            self.turn(due, output)?;
            if output.is_full() {
                return Ok(Advance::More);
            }
        }
        std::mem::take(&mut self.arrived).iter().try_for_each(|delta| self.admit(delta, output))?;
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        for piece in saver.pieces("rows", &mut self.rows.rows.slots)? {
            let copies =
                Int64Array::from_iter_values(piece.slots.iter().map(|&slot| self.entries[slot as usize].copies));
            let names = self.spec.schema.fields().iter().map(|field| field.name().clone());
            let mut columns: Vec<_> = names.zip(self.rows.rows.read(&piece.slots)?).collect();
            columns.insert(0, ("_time".into(), columns[self.spec.limits[0].column].1.clone()));
            columns.push(("_copies".into(), Arc::new(copies)));
            saver.write(piece, columns)?;
        }
        Ok(())
    }

    fn restore(&mut self, _: &str, saved: Restored) -> Result<()> {
        let (columns, copies) = saved.columns[1..].split_at(self.spec.schema.fields().len());
        let slots = self.keep(columns, &ticks(&copies[0]))?;
        self.rows.rows.slots.adopt(&slots, &saved.ids);
        Ok(())
    }

    fn size(&self) -> Size {
        let bytes = self.rows.bytes() + self.timers.bytes() + size_of::<Entry>() * self.entries.capacity();
        Size { keys: 0, rows: self.rows.rows.len(), bytes }
    }
}
