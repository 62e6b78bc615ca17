//! `CALL`: runs a registered stateful operator over the rows of each partition key, in the order that they come.

mod alarms;
mod lives;
mod produced;
mod saving;
mod silences;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use tailrace_udfs::Rows;
use tailrace_udfs::host::{BoundCall, Instance};

use self::alarms::Alarms;
use self::lives::Lives;
use self::produced::Produced;
use self::silences::Silences;
use super::{Advance, Operator, OperatorSpec, Output, Size};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::state::{KeyTable, Restored, Saver};
use crate::time::{END, Time, Unit, ticks};

/// With `ORDER BY`, or where the call [needs order](BoundCall::needs_order), a reorder must come before it.
///
/// With a `ttl` or an operator that [holds rows](BoundCall::holds_rows) it takes one watermark, the bound of `time`.
/// Held rows are reported through [`Advance::Done`]; otherwise the input's bounds hold for the output.
#[derive(Debug, Clone)]
pub struct CallSpec {
    pub input: SchemaRef,
    pub call: Arc<BoundCall>,
    /// `PARTITION BY`.
    pub keys: Vec<usize>,
    /// One column for each of [`BoundCall::inputs`], of its type.
    pub arguments: Vec<usize>,
    /// The event time: required with a `ttl`, and where the call [needs it](BoundCall::needs_event_time).
    pub time: Option<usize>,
    pub ttl: Option<Time>,
    /// The input's columns that the output begins with.
    pub passed: Vec<usize>,
    /// Those of [`BoundCall::columns`] that follow them.
    pub needed: Vec<usize>,
    /// The input may withdraw rows, which are told apart by all of their columns. Not for a call that holds rows.
    pub changing: bool,
}

impl CallSpec {
    fn types<'a>(&'a self, columns: &'a [usize]) -> impl Iterator<Item = &'a DataType> {
        columns.iter().map(|&column| self.input.field(column).data_type())
    }

    fn names<'a>(&'a self, columns: &'a [usize]) -> impl Iterator<Item = String> {
        columns.iter().map(|&column| self.input.field(column).name().clone())
    }

    /// What the columns of a held row are saved as.
    fn held_names(&self) -> impl Iterator<Item = String> {
        self.names(&self.passed).map(|name| format!("held_{name}"))
    }
}

impl OperatorSpec for CallSpec {
    fn name(&self) -> &'static str {
        "call"
    }

    fn schema(&self) -> SchemaRef {
        let passed = self.passed.iter().map(|&column| self.input.field(column).clone());
        let own = self.needed.iter().map(|&column| self.call.columns()[column].clone());
        Arc::new(Schema::new(passed.chain(own).collect::<Vec<Field>>()))
    }

    /// Timers of different keys fire in one order of time, which shards could not keep between them.
    fn shard_keys(&self, _: usize) -> Vec<usize> {
        if self.call.holds_rows() { Vec::new() } else { self.keys.clone() }
    }

    fn keeps_order(&self) -> bool {
        !self.shard_keys(0).is_empty()
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        let name = &self.call.signature().name;
        if self.changing && self.call.holds_rows() {
            return Err(Error::sql(format!("{name} holds rows back, so it cannot run over an input that changes")));
        }
        if self.time.is_none() && (self.ttl.is_some() || self.call.needs_event_time()) {
            return Err(Error::internal(format!("{name} was planned without its event time")));
        }
        if let (Some(silence), Some(time), None) = (self.call.silence(), self.time, self.ttl) {
            return Ok(Box::new(Silences::new(self, time, silence, self.schema())?));
        }
        let unit = Unit::of(self.time.map_or(&DataType::Null, |time| self.input.field(time).data_type()));
        let ttl = self.ttl.map(|ttl| unit.floor(ttl));
        Ok(Box::new(Call {
            schema: self.schema(),
            unit,
            keys: KeyTable::new(self.types(&self.keys))?,
            instance: self.call.instance(&self.needed)?,
            lives: ttl.map(Lives::new),
            alarms: self.call.holds_rows().then(|| Alarms::new(self, ttl)).transpose()?,
            produced: self.changing.then(|| Produced::new(self)).transpose()?,
            outdated: Vec::new(),
            spec: self.clone(),
        }))
    }
}

/// A key has a slot in `keys`, and its state one in `instance`. They are the same unless there is a TTL.
struct Call {
    spec: CallSpec,
    schema: SchemaRef,
    unit: Unit,
    keys: KeyTable,
    instance: Instance,
    lives: Option<Lives>,
    alarms: Option<Alarms>,
    produced: Option<Produced>,
    /// Saved rows of an older state version, by table, that the next snapshot replaces.
    outdated: Vec<(String, Vec<u64>)>,
}

/// The operator's columns, and the input row behind each of their rows; `None` if they go one for one.
type Appended = (Vec<ArrayRef>, Option<Vec<u32>>);

/// The slot of each row's key, noted as changed.
fn slots_of(table: &mut KeyTable, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
    let slots = match keys.is_empty() {
        true => table.intern(keys, rows.min(1))?.slots.repeat(rows),
        false => table.intern(keys, rows)?.slots,
    };
    table.slots.touch_all(&slots);
    Ok(slots)
}

impl Call {
    /// Finds each row's state, and has `work` process the rows.
    fn with_rows<T>(&mut self, delta: &Delta, work: impl FnOnce(&mut Self, &Rows<'_>) -> Result<T>) -> Result<T> {
        let keys = delta.columns(&self.spec.keys);
        let mut slots = slots_of(&mut self.keys, &keys, delta.len())?;
        let times = match self.spec.time.map(|time| delta.batch.column(time)) {
            Some(column) => Int64Array::new(ticks(column), column.nulls().cloned()),
            None => Int64Array::new_null(0),
        };
        let mut ended = Vec::new();
        if let Some(lives) = &mut self.lives {
            ended = lives.enter(&mut slots, &times, delta.watermark_ticks(self.unit).as_deref());
        }
        self.grow()?;
        let arguments = delta.columns(&self.spec.arguments);
        let result = work(self, &Rows::new(&slots, &arguments, &keys, &times))?;
        self.release(&ended)?;
        Ok(result)
    }

    fn grow(&mut self) -> Result<()> {
        let states = self.lives.as_ref().map_or(self.keys.slots.end(), Lives::states);
        if let Some(alarms) = &mut self.alarms {
            alarms.grow(states);
        }
        Ok(self.instance.grow(states)?)
    }

    /// Frees the states of lives that have ended.
    fn release(&mut self, states: &[u32]) -> Result<()> {
        if let Some(lives) = self.lives.as_mut().filter(|_| !states.is_empty()) {
            self.instance.reset(states)?;
            lives.release(states);
        }
        Ok(())
    }

    fn append(&mut self, delta: &Delta) -> Result<Appended> {
        self.with_rows(delta, |call, rows| {
            let output = call.instance.process(rows, &[])?;
            Ok((output.columns, output.rows))
        })
    }

    fn step_with_alarms(&mut self, delta: &Delta, output: &mut Output) -> Result<()> {
        self.with_rows(delta, |call, rows| {
            let Some(alarms) = &mut call.alarms else { return Ok(()) };
            let rung = alarms.process(&mut call.instance, rows, &delta.columns(&call.spec.passed))?;
            call.pass_on(rung, output)
        })
    }

    /// Emits what timers gave, and notes the keys that they changed.
    fn pass_on(&mut self, rung: alarms::Rung, output: &mut Output) -> Result<()> {
        let (mut states, batch) = rung.finish(&self.schema)?;
        for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
            output.push(batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start)));
        }
        match &self.lives {
            Some(lives) => states.iter().for_each(|&state| self.keys.slots.touch(lives.key_of(state))),
            // With no state but its timer, a key has nothing left to remember.
            None if self.spec.call.state_fields().is_empty() => {
                states.sort_unstable();
                states.dedup();
                states.retain(|&state| self.instance.timer(state).is_none());
                self.keys.remove_all(&states);
                self.instance.reset(&states)?;
            }
            None => self.keys.slots.touch_all(&states),
        }
        Ok(())
    }

    fn push(&self, delta: Delta, sources: Option<Vec<u32>>, output: &mut Output) {
        if self.spec.keeps_order() {
            let sources = sources.unwrap_or_else(|| (0..delta.len() as u32).collect());
            output.push_following(delta, sources);
        } else {
            output.push(delta);
        }
    }

    /// The passed columns of the rows `sources`, and then the operator's `own`.
    fn joined(&self, delta: &Delta, sources: Option<&[u32]>, own: Vec<ArrayRef>) -> Result<Delta> {
        let mut passed = Delta { batch: delta.batch.project(&self.spec.passed)?, ..delta.clone() };
        if let Some(sources) = sources {
            passed = passed.take(&UInt32Array::from(sources.to_vec()))?;
        }
        let columns = passed.batch.columns().iter().cloned().chain(own).collect();
        Ok(Delta { batch: batch_of(&self.schema, columns, passed.len())?, ..passed })
    }

    fn step_changing(&mut self, delta: &Delta, output: &mut Output) -> Result<()> {
        let copies = |row: usize| std::iter::repeat_n(row as u32, delta.weight(row).max(0) as usize);
        let inserted = delta.take(&(0..delta.len()).flat_map(copies).collect())?;
        let appended = self.append(&inserted)?;
        let Some(produced) = &mut self.produced else { return Ok(()) };
        let changes = produced.apply(delta, appended)?;
        let joined = self.joined(delta, Some(&changes.sources), changes.columns)?;
        self.push(Delta::weighted(joined.batch, changes.weights), Some(changes.sources), output);
        Ok(())
    }
}

impl Operator for Call {
    fn step(&mut self, _: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        if delta.is_empty() {
            return Ok(None);
        }
        if self.produced.is_some() {
            self.step_changing(&delta, output)?;
        } else if self.alarms.is_some() {
            self.step_with_alarms(&delta, output)?;
        } else {
            let (own, sources) = self.append(&delta)?;
            self.push(self.joined(&delta, sources.as_deref(), own)?, sources, output);
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let Some(&watermark) = watermarks.first() else { return Ok(Advance::DONE) };
        if let Some(alarms) = &mut self.alarms {
            let rung = alarms.advance(&mut self.instance, self.unit.ceil(watermark))?;
            self.pass_on(rung, output)?;
        }
        if let Some(lives) = &mut self.lives {
            // An unordered row is judged by its own `_watermark`, which is rounded down to the unit of its time.
            let bound = if self.alarms.is_some() { self.unit.ceil(watermark) } else { self.unit.floor(watermark) };
            let (keys, states) = lives.expire(bound);
            if !keys.is_empty() {
                self.keys.remove_all(&keys);
                self.release(&states)?;
            }
        }
        let held = self.alarms.as_mut().and_then(|alarms| alarms.earliest_held(&self.instance));
        Ok(Advance::Done { held: held.map_or(END, |held| self.unit.time(held)) })
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        self.save_states(saver)?;
        self.produced.as_mut().map_or(Ok(()), |produced| produced.save(&self.spec, saver))
    }

    fn restore(&mut self, table: &str, rows: Restored) -> Result<()> {
        match &mut self.produced {
            Some(produced) if table == produced::TABLE => produced.restore(&self.spec, rows),
            _ => self.restore_states(table, rows),
        }
    }

    fn size(&self) -> Size {
        let optional = [
            self.lives.as_ref().map(Lives::bytes),
            self.alarms.as_ref().map(Alarms::bytes),
            self.produced.as_ref().map(Produced::bytes),
        ];
        Size {
            keys: self.keys.len(),
            rows: self.keys.len() + self.produced.as_ref().map_or(0, Produced::len),
            bytes: self.keys.bytes() + self.instance.bytes() + optional.into_iter().flatten().sum::<usize>(),
        }
    }
}
