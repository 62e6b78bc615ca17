//! Holds rows until the watermark has passed them, and releases them in event-time order.
//!
//! Rows wait in sorted runs. Sorted input extends one run and leaves it as slices, with no row copied.

mod chunk;
mod ids;
mod merge;
#[cfg(test)]
mod tests;

use std::path::Path;

use arrow::array::{ArrayRef, AsArray, UInt64Array};
use arrow::datatypes::{SchemaRef, UInt64Type};

use self::chunk::{Chunk, Parking, Run};
use self::ids::SavedIds;
use self::merge::Order;
use super::{Advance, Operator, OperatorSpec, Output, Size, drop_late};
use crate::delta::{BATCH_ROWS, Delta, batch_of};
use crate::error::{Error, Result};
use crate::state::{Purpose, Restored, Saver, SortKey};
use crate::time::{Time, Unit};

const TABLE: &str = "waiting";
/// How many runs of about one size are merged into one.
const FAN_IN: usize = 16;

/// Sorts an input that only grows by (`time`, `then_by`, arrival), after leaving out its late rows.
///
/// It takes one watermark, the bound of `time`, and releases the rows that are strictly before it. So rows of equal
/// time come out in one step, and the same bound holds for the output, in which no row is late.
#[derive(Debug, Clone)]
pub struct ReorderSpec {
    /// Of both input and output.
    pub schema: SchemaRef,
    /// A timestamp column.
    pub time: usize,
    pub then_by: Vec<SortKey>,
    /// Rows whose time is NULL come out last, when the input ends, rather than not at all.
    pub keep_timeless: bool,
}

impl OperatorSpec for ReorderSpec {
    fn name(&self) -> &'static str {
        "reorder"
    }

    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn shard_keys(&self, _: usize) -> Vec<usize> {
        Vec::new()
    }

    fn sorts_by(&self) -> Option<usize> {
        Some(self.time)
    }

    fn create(&self, _: &[Time]) -> Result<Box<dyn Operator>> {
        Ok(Box::new(Reorder {
            spec: self.clone(),
            order: Order { then_by: self.then_by.clone(), keep_timeless: self.keep_timeless },
            runs: Vec::new(),
            arrived: 0,
            ids: SavedIds::default(),
        }))
    }
}

struct Reorder {
    spec: ReorderSpec,
    order: Order,
    /// None is empty.
    runs: Vec<Run>,
    /// The number that the next row to arrive gets.
    arrived: u64,
    ids: SavedIds,
}

impl Reorder {
    fn hold(&mut self, chunk: Chunk) -> Result<()> {
        if !self.spec.keep_timeless && chunk.timed().is_some_and(|timed| timed.null_count() == chunk.len()) {
            return Ok(());
        }
        let chunk = self.order.sort(chunk)?;
        // Among rows of one time only arrival is known to rise, and restored rows do not even come in that order.
        let newest = self.order.then_by.is_empty() && chunk.first_arrival >= self.arrived;
        let follows =
            |run: &&mut Run| run.last_time() < chunk.times[0] || (newest && run.last_time() == chunk.times[0]);
        match self.runs.iter_mut().rev().find(follows) {
            Some(run) => run.push(chunk),
            None => {
                let mut run = Run::default();
                run.push(chunk)?;
                self.runs.push(run);
                self.merge_crowded_tiers()
            }
        }
    }

    /// Keeps the number of runs logarithmic in the number of rows.
    fn merge_crowded_tiers(&mut self) -> Result<()> {
        let tier = |run: &Run| run.rows().ilog(FAN_IN);
        let is_crowded = |runs: &[Run], level| runs.iter().filter(|run| tier(run) == level).count() >= FAN_IN;
        while let Some(level) = self.runs.iter().map(tier).find(|&level| is_crowded(&self.runs, level)) {
            let mut crowd: Vec<Run> = self.runs.extract_if(.., |run| tier(run) == level).collect();
            // What was too large for memory goes straight back to disk.
            let mut parking = crowd.iter().find_map(Run::folder).map(Parking::new).transpose()?;
            let mut merged = Run::default();
            while let Some(piece) = self.order.next_piece(&mut crowd, i64::MAX)? {
                match &mut parking {
                    Some(parking) => merged.push_parked(&piece, parking)?,
                    None => merged.push(piece)?,
                }
            }
            self.runs.push(merged);
        }
        Ok(())
    }
}

impl Operator for Reorder {
    fn step(&mut self, _: usize, delta: Delta, output: &mut Output) -> Result<Option<Delta>> {
        if delta.weights.as_ref().is_some_and(|weights| weights.iter().any(|&weight| weight < 0)) {
            return Err(Error::internal("rows that wait for the watermark cannot be withdrawn"));
        }
        // Sorting leaves out the rows without a time, which saves copying the others twice.
        let delta = drop_late(&delta.unit_weights()?, self.spec.time, 0, true, &mut output.dropped)?;
        for start in (0..delta.len()).step_by(BATCH_ROWS) {
            let rows = BATCH_ROWS.min(delta.len() - start);
            self.hold(Chunk::numbered(delta.batch.slice(start, rows), self.spec.time, self.arrived))?;
            self.arrived += rows as u64;
        }
        Ok(None)
    }

    fn advance(&mut self, watermarks: &[Time], output: &mut Output) -> Result<Advance> {
        let bound = Unit::of(self.spec.schema.field(self.spec.time).data_type()).ceil(watermarks[0]);
        while let Some(piece) = self.order.next_piece(&mut self.runs, bound)? {
            self.ids.release(&piece);
            output.push(piece.batch);
            if output.is_full() {
                return Ok(Advance::More);
            }
        }
        self.runs.iter_mut().try_for_each(Run::settle)?;
        Ok(Advance::DONE)
    }

    fn save(&mut self, saver: &mut Saver<'_>) -> Result<()> {
        if !matches!(saver.purpose, Purpose::Inspect) && !self.ids.released.is_empty() {
            saver.target.remove(TABLE, std::mem::take(&mut self.ids.released))?;
        }
        let mut from = 0;
        if let Purpose::Snapshot(next_id) = saver.purpose {
            let oldest = self.runs.iter().map(Run::first_arrival).min().unwrap_or(self.arrived);
            from = self.ids.assign(oldest..self.arrived, next_id);
        }
        let names = || self.spec.schema.fields().iter().map(|field| field.name().clone()).chain(["_arrival".into()]);
        for chunk in self.runs.iter().flat_map(|run| run.arrived_from(from)) {
            let chunk = chunk?;
            let ids = chunk.arrivals.iter().map(|&arrival| self.ids.id(arrival)).collect();
            let arrivals: ArrayRef = std::sync::Arc::new(UInt64Array::new(chunk.arrivals, None));
            saver.write_rows(TABLE, names().zip(chunk.batch.columns().iter().cloned().chain([arrivals])), ids)?;
        }
        Ok(())
    }

    fn restore(&mut self, _: &str, Restored { mut columns, ids }: Restored) -> Result<()> {
        let arrivals = columns.pop().and_then(|last| last.as_primitive_opt::<UInt64Type>().cloned());
        let arrivals = arrivals.ok_or_else(|| Error::storage("the saved waiting rows lack their order of arrival"))?;
        let Some(last) = arrow::compute::max(&arrivals) else { return Ok(()) };
        self.arrived = self.arrived.max(last + 1);
        self.ids.adopt(arrivals.values(), &ids);
        let batch = batch_of(&self.spec.schema, columns, arrivals.len())?;
        self.hold(Chunk::new(batch, self.spec.time, arrivals.values().clone()))
    }

    fn size(&self) -> Size {
        let bytes = self.runs.iter().map(Run::bytes).sum::<usize>() + self.ids.bytes();
        Size { keys: 0, rows: self.runs.iter().map(Run::rows).sum(), bytes }
    }

    fn spill(&mut self, folder: &Path) -> Result<()> {
        if self.runs.iter().any(Run::is_in_memory) {
            let mut parking = Parking::new(folder)?;
            self.runs.iter_mut().try_for_each(|run| run.park(&mut parking))?;
        }
        Ok(())
    }
}
