//! Turns a chunk of a source into the scan's columns and event times, less the rows that are bad or out of range.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat, filter};
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;

use super::bad_rows::{sift, unusable};
use crate::connectors::{BadRow, Chunk, Origin};
use crate::delta::{Delta, batch_of};
use crate::error::{Error, Result};
use crate::plan::ScanSpec;
use crate::runtime::saved::{Instant, SavedPartition};
use crate::time::{START, Time, Unit, describe, instant, ticks};

/// The part of a scan's work that does not depend on earlier rows, and so can run on any thread.
pub struct Evaluator {
    schema: SchemaRef,
    columns: Vec<Arc<dyn PhysicalExpr>>,
    /// The event time, and the column that is the same if there is one.
    time: Option<(Arc<dyn PhysicalExpr>, Option<usize>)>,
    range: Option<(Time, Time)>,
    skips: bool,
}

pub struct Rows {
    pub delta: Delta,
    pub times: Option<ArrayRef>,
    pub origin: Origin,
    pub bad: Vec<BadRow>,
}

impl Evaluator {
    pub fn new(spec: &ScanSpec, schema: SchemaRef, range: Option<(Time, Time)>, skips: bool) -> Self {
        let time = spec.event_time.as_ref().map(|time| time.expression.clone());
        let time = time.map(|time| (time.clone(), spec.columns.iter().position(|column| **column == *time)));
        Self { schema, columns: spec.columns.clone(), time, range, skips }
    }

    /// Whether there is more to it than picking columns.
    pub fn computes(&self) -> bool {
        let mut expressions = self.columns.iter().chain(self.time.iter().map(|(time, _)| time));
        self.range.is_some() || expressions.any(|expression| !expression.is::<Column>())
    }

    pub fn evaluate(&self, Chunk { batch, mut origin, mut bad }: Chunk) -> Result<Rows> {
        let sifted = sift(&batch.clone().into(), self.skips, &mut |rows| self.columns_of(&rows.batch))?;
        if !sifted.failed.is_empty() {
            bad.extend(sifted.failed.iter().map(|(row, error)| unusable(&batch, &origin, *row, error)));
            let is_good = |row: &usize| sifted.failed.binary_search_by_key(row, |(row, _)| *row).is_err();
            origin.numbers = Some((0..batch.num_rows()).filter(is_good).map(|row| origin.number(row)).collect());
        }
        if sifted.good.is_empty() || !(self.skips || bad.is_empty()) {
            return Ok(Rows { delta: RecordBatch::new_empty(self.schema.clone()).into(), times: None, origin, bad });
        }
        let (deltas, times): (Vec<Delta>, Vec<Option<ArrayRef>>) = sifted.good.into_iter().unzip();
        let times: Vec<&dyn Array> = times.iter().flatten().map(AsRef::as_ref).collect();
        let times = (!times.is_empty()).then(|| concat(&times)).transpose()?;
        let mut rows = Rows { delta: Delta::concat(&deltas)?, times, origin, bad };
        if let (Some((from, to)), Some(times)) = (self.range, &rows.times) {
            let unit = Unit::of(times.data_type());
            let (range, values) = (unit.ceil(from)..unit.ceil(to), ticks(times));
            let within = BooleanBuffer::collect_bool(values.len(), |row| range.contains(&values[row]));
            rows.keep(times.nulls().map_or_else(|| within.clone(), |nulls| &within & nulls.inner()))?;
        }
        Ok(rows)
    }

    fn columns_of(&self, batch: &RecordBatch) -> Result<(Delta, Option<ArrayRef>)> {
        let value = |expression: &Arc<dyn PhysicalExpr>| expression.evaluate(batch)?.into_array(batch.num_rows());
        let columns = self.columns.iter().map(value).collect::<Result<Vec<_>, _>>()?;
        let times =
            self.time.as_ref().map(|(time, same)| same.map_or_else(|| value(time), |at| Ok(columns[at].clone())));
        let batch =
            batch_of(&self.schema, columns, batch.num_rows()).map_err(|error| Error::internal(error.message()))?;
        Ok((batch.into(), times.transpose()?))
    }
}

impl Rows {
    fn keep(&mut self, kept: BooleanBuffer) -> Result<()> {
        if kept.count_set_bits() < self.delta.len() {
            self.origin.numbers = Some(kept.set_indices().map(|row| self.origin.number(row)).collect());
            let kept = BooleanArray::new(kept, None);
            self.delta = self.delta.filter(&kept)?;
            self.times = self.times.as_ref().map(|times| filter(times, &kept)).transpose()?;
        }
        Ok(())
    }

    /// Keeps the rows before the cutover of a backfill, or else all others: those without an event time too.
    pub fn keep_one_side(&mut self, cutover: Time, is_history: bool) -> Result<()> {
        let Some(times) = &self.times else { return Ok(()) };
        let (cutover, values) = (Unit::of(times.data_type()).ceil(cutover), ticks(times));
        let before = BooleanBuffer::collect_bool(values.len(), |row| values[row] < cutover);
        let before = times.nulls().map_or_else(|| before.clone(), |nulls| &before & nulls.inner());
        self.keep(if is_history { before } else { !&before })
    }

    /// Makes bad rows of those more than `most` ahead of both the greatest accepted time and the row before.
    pub fn limit_jumps(&mut self, most: Time, partition: &mut SavedPartition) -> Result<()> {
        let Some(times) = &self.times else { return Ok(()) };
        let (unit, values, nulls) = (Unit::of(times.data_type()), ticks(times), times.nulls());
        let (mut greatest, mut previous) =
            (partition.watermark.greatest(), partition.previous.map_or(START, |at| at.0));
        let kept = BooleanBuffer::collect_bool(values.len(), |row| {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                return true;
            }
            let time = Time::from(values[row]) * unit.nanos();
            let latest = greatest.max(std::mem::replace(&mut previous, time));
            let is_accepted = latest == START || time - latest <= most;
            if is_accepted {
                greatest = greatest.max(time);
            } else {
                let (ahead, most) = (describe(time - latest), describe(most));
                let cause = format!("{} is {ahead} ahead of the rows before it, and max_jump is {most}", instant(time));
                self.bad.push(unusable(&self.delta.batch, &self.origin, row, &Error::data(cause)));
            }
            is_accepted
        });
        partition.previous = Some(Instant(previous));
        self.keep(kept)
    }
}
